"""The arguments that every converter takes."""

from dataclasses import dataclass
from pathlib import Path

from typicality.request.build_request import BuildRequest
from typicality_service.inputs.encoders.context import EncoderContext
from typicality_service.inputs.inheritance import BaseSchema
from typicality_service.limits import Limits


@dataclass(frozen=True)
class ConverterContext:
    """A converter passes `limits` and `scratch_directory` to readers, and `encoder_context` to encoders."""

    request: BuildRequest
    base: BaseSchema
    limits: Limits
    scratch_directory: Path
    encoder_context: EncoderContext
