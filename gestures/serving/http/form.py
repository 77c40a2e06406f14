"""The multipart form of `POST /generate`, and the messages between the API and a replica."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from fastapi import HTTPException, Request, UploadFile
from pydantic import Field, model_validator
from starlette.datastructures import UploadFile as StarletteUploadFile

from gestures.common.settings import Settings
from gestures.pipeline.output import FORMATS

# The size limit of each file field. `MAX_UPLOAD_BYTES` limits the whole request.
UPLOAD_LIMITS_MIB = {"audio": 400, "transcript": 16, "start_pose": 64, "target": 256, "bone_map": 1}
_VALUE_LIMIT_MIB = 1  # For every other field.
MAX_TEXT_FIELD_BYTES = UPLOAD_LIMITS_MIB["transcript"] << 20


async def check_form_parts(request: Request) -> None:
    """Reject a repeated field, of which FastAPI would keep only the last, or an oversized one."""
    parts = (await request.form()).multi_items()
    for name, count in Counter(name for name, _ in parts).items():
        if count > 1:
            raise HTTPException(400, f"{name}: was sent {count} times; send each field once")
    for name, value in parts:
        limit_mib = UPLOAD_LIMITS_MIB.get(name, _VALUE_LIMIT_MIB)
        if _get_byte_count(value) > limit_mib << 20:
            raise HTTPException(413, f"{name}: is larger than the limit of {limit_mib} MiB")


def _get_byte_count(value: StarletteUploadFile | str) -> int:
    return len(value.encode(errors="replace")) if isinstance(value, str) else value.size or 0


class OptionFields(Settings):
    format: str = Field("bvh", description=", ".join(FORMATS))
    speaker: str | None = Field(None, description="The speaker style. Default: the model's first.")
    seed: int = 0
    fps: float | None = Field(None, description="Default: the model's frame rate.")
    smooth: bool | None = Field(None, description="Kalman smoothing. By default, as trained.")
    intensity: float = Field(1, description="Scales all movement about the rest pose.")
    joints: str | None = Field(None, description="Comma-separated joints or sets to animate.")
    in_place: bool = Field(False, description="Holds the hips and the legs still.")
    transcribe: bool = Field(False, description="Without a transcript, run Whisper.")
    transcript_format: str | None = Field(None, description="Format or time unit, as in csv:ms.")


class GenerateRequest(OptionFields):
    """Every input is uploaded content. No field is interpreted as a path or a URL."""

    audio: UploadFile = Field(description="A recording of speech.")
    transcript: UploadFile | str | None = Field(None, description="Its words, timed or not.")
    start_pose: UploadFile | None = Field(None, description="Motion to continue from.")
    target: UploadFile | None = Field(None, description="A GLB, VRM or BVH rig to retarget onto.")
    bone_map: UploadFile | str | None = Field(None, description="`bone: joint` lines for the rig.")

    @model_validator(mode="before")
    @classmethod
    def _drop_empty_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Browsers also submit the form fields that were left empty."""
        return {
            name: value
            for name, value in fields.items()
            if value != ""
            and not (isinstance(value, StarletteUploadFile) and not (value.filename or value.size))
        }

    def get_upload_sizes(self) -> dict[str, int]:
        uploads = {name: getattr(self, name) for name in UPLOAD_LIMITS_MIB}
        return {
            name: _get_byte_count(value) for name, value in uploads.items() if value is not None
        }

    async def to_job(self) -> GenerationJob:
        files = {}
        for name in self.get_upload_sizes():
            value = getattr(self, name)
            is_text = isinstance(value, str)
            files[name] = value.encode(errors="replace") if is_text else await value.read()
        return GenerationJob(
            OptionFields(**self.model_dump(include=set(OptionFields.model_fields))), files
        )


@dataclass(frozen=True)
class GenerationJob:
    options: OptionFields
    files: dict[str, bytes]


@dataclass(frozen=True)
class GenerationResponse:
    data: bytes
    format: str
    word_count: int  # The number of words that the model used.
    warnings: list[str]  # Warnings about the input.
