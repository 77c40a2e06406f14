"""The capacity limits of a replica, and the error that it returns for a rejected request."""

from dataclasses import dataclass

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from gestures.common.settings import Settings

MAX_DETAIL_CHARACTERS = 1000  # An error message may quote client input of any length.


class Limits(Settings):
    streams: PositiveInt = 64
    unstarted: PositiveInt = 256  # Sockets that have not yet sent `start`.
    requests: PositiveInt = 32  # Running or queued.
    audio_minutes: PositiveFloat = 120
    video_minutes: PositiveFloat = 10
    frames: PositiveInt = 216_000
    backlog_bytes: PositiveInt = 64 << 20  # The size of one stream's input queue.
    start_seconds: PositiveFloat = 10  # The timeout for a socket's first message.
    idle_seconds: PositiveFloat = 300  # The timeout for each later message.
    send_seconds: PositiveFloat = 30  # The timeout for a client to read one message.
    drain_seconds: NonNegativeFloat = 10  # The time that an utterance gets to end at shutdown.


@dataclass(frozen=True)
class ErrorResponse:
    """Returned instead of raised, because Serve would log an exception as a replica failure."""

    status: int
    detail: str


# No client receives this. 499 is the status that nginx and Ray record for a disconnect.
CLIENT_DISCONNECTED = ErrorResponse(499, "the client disconnected")
