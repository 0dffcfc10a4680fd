"""Select the encoder of a text or image column."""

import importlib.util
from dataclasses import replace
from typing import Literal, NamedTuple

from typicality.errors import AccessError, InputError
from typicality.request.read_options import FUNCTION_ENCODER
from typicality_service.inputs.encoders.context import EncoderContext
from typicality_service.inputs.encoders.replicas import Devices, get_device_type
from typicality_service.inputs.encoders.revisions import DIRECTORY_PREFIX, check_revision, resolve_revision
from typicality_service.inputs.tables.spec import ColumnSpec
from typicality_service.kernels.cpu.quantized import has_avx2
from typicality_service.limits import IMAGE_ENCODER, TEXT_ENCODER


class EncoderFamily(NamedTuple):
    library: str
    default_model: str
    builtin_encoder: str  # needs neither the library nor a model


ENCODER_FAMILIES = {
    "text": EncoderFamily("sentence_transformers", TEXT_ENCODER, "tfidf"),
    "image": EncoderFamily("timm", IMAGE_ENCODER, "pixels"),
}


def resolve_encoder(spec: ColumnSpec, context: EncoderContext) -> ColumnSpec:
    """Return `spec` with `encoder` set, and with `revision` and `precision` set if the encoder is pretrained.

    The encoder is the first of: `spec.encoder`; the requested one, if it is for `spec.kind`; the default
    model, if its library is installed and the limits allow it; the built-in encoder.
    """
    requested_encoder, limits = context.options.encoder, context.limits
    if (spec.encoder or requested_encoder) == FUNCTION_ENCODER:
        if context.function is None:
            raise InputError("the rows are encoded by a Python function: pass that function as encoder=")
        return replace(spec, encoder=FUNCTION_ENCODER)
    family = ENCODER_FAMILIES[spec.kind]
    is_installed = importlib.util.find_spec(family.library) is not None
    if spec.encoder is not None:
        encoder = spec.encoder
    elif requested_encoder and _get_encoder_kind(requested_encoder) == spec.kind:
        encoder = requested_encoder
    elif is_installed and limits.allows_encoder(family.default_model):
        encoder = family.default_model
    else:
        encoder = family.builtin_encoder
    if encoder == family.builtin_encoder:
        return replace(spec, encoder=encoder)
    if not limits.allows_encoder(encoder):
        raise AccessError(f"the encoder {encoder} is not among those that TYPICALITY_ENCODERS allows")
    if not is_installed:
        raise InputError(
            f"the encoder {encoder} needs typicality to be installed with its [{spec.kind}] extra"
        )
    if spec.revision is None:
        revision = resolve_revision(encoder)
        # A base index that recorded no revision has no precision either, and keeps the weights' own.
        precision = None if spec.encoder else _choose_precision(encoder, revision, context.devices)
        return replace(spec, encoder=encoder, revision=revision, precision=precision)
    check_revision(encoder, spec.revision)
    if spec.precision == "int8" and spec.kind == "image" and not _has_runtime():
        raise InputError(
            f"the index's rows were encoded by {encoder} in int8, which needs onnxruntime and onnx"
        )
    return spec


def _choose_precision(encoder: str, revision: str, devices: Devices) -> Literal["int8", "float16"] | None:
    if get_device_type(devices) != "cpu":
        return "float16"
    # Only the default models are quantized, because their accuracy in int8 is measured.
    is_quantized = (encoder == TEXT_ENCODER and has_avx2()) or (encoder == IMAGE_ENCODER and _has_runtime())
    return "int8" if is_quantized and not revision.startswith(DIRECTORY_PREFIX) else None


def _has_runtime() -> bool:
    return all(map(importlib.util.find_spec, ("onnxruntime", "onnx")))


def _get_encoder_kind(encoder: str) -> str:
    return "image" if encoder == "pixels" or encoder.startswith("timm/") else "text"
