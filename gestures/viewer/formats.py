"""The preview formats, which are for viewing motion and cannot be read back."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from gestures.common.errors import InputError

if TYPE_CHECKING:
    from gestures.motion.clip import Motion
    from gestures.speech.audio.waveform import Audio

FORMATS = ("html", "mp4")


def encode_preview(
    motion: Motion,
    format: str,
    audio: Audio | None = None,
    words: Iterable[tuple[str, float, float]] = (),
    title: str = "",
) -> bytes:
    """Encode `motion` as a self-contained HTML page or an MP4 video.

    The preview has the duration of `motion`. `words` are (text, start, end) in seconds, and are
    shown as captions.
    """
    from gestures.viewer.scene import make_scene

    # Import lazily: each format has its own slow dependencies.
    if format.lower() == "html":
        from gestures.viewer.page import encode_page as encode_scene
    elif format.lower() == "mp4":
        from gestures.viewer.video import encode_video as encode_scene
    else:
        raise InputError(f"'{format}' is not a preview format; choose from {', '.join(FORMATS)}")
    return encode_scene(make_scene(motion, audio, words, title))
