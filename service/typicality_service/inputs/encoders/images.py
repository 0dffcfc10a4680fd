"""Encode images as a model's vectors, or as the pixels of their thumbnails."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import batched
from typing import Any

import numpy as np
from PIL import Image

from typicality.core.arrays import ChunkedArray
from typicality.core.types import Array
from typicality.errors import InputError
from typicality.request.read_options import FUNCTION_ENCODER
from typicality_service.inputs.encoders import pretrained
from typicality_service.inputs.encoders.context import EncoderContext
from typicality_service.inputs.encoders.decoding import DECODER_VERSION, IMAGE_FORMATS, decode_image
from typicality_service.inputs.encoders.decoding import ImageSource as ImageSource
from typicality_service.inputs.encoders.replicas import get_device_type
from typicality_service.inputs.encoders.row_cache import RowArrays, encode_with_cache
from typicality_service.inputs.encoders.selection import resolve_encoder
from typicality_service.inputs.errors import translate_read_errors
from typicality_service.inputs.tables.spec import ColumnSpec
from typicality_service.inputs.thumbnails import MAX_THUMBNAIL_SIDE, to_channels_last
from typicality_service.limits import IMAGE_ENCODER
from typicality_service.stage_cache import StageResult

BATCH_SIZES = {"cpu": 32, "cuda": 256}
BATCH_BYTES = 2**25  # of files; about two batches per core are in memory at once
# Up to this mean file size, decoding time is spent in Python, and threads would only contend for the GIL.
MAX_SERIAL_FILE_BYTES = 1500
MIN_DECODED_SIDE = 512  # for a model whose input size is not in the spec
SIZE_SAMPLE_COUNT = 15
# Images whose shorter side is at most MAX_SMALL_SIDE are enlarged to SMALL_INPUT_SIZE only.
MAX_SMALL_SIDE = 64
SMALL_INPUT_SIZE = 128
FULL_INPUT_SIZE = 224
MAX_LISTED_FILES = 1000

type SourceReader = Callable[[int], ImageSource]


def encode_image_array(
    rows: ChunkedArray, spec: ColumnSpec, context: EncoderContext
) -> tuple[ColumnSpec, Array]:
    if len(rows.shape) not in (3, 4):
        raise InputError("the new rows are not images, unlike the rows of the index")
    images = to_channels_last(rows.array)
    return encode_images(len(rows), lambda row: ImageSource(f"row {row}", images[row]), spec, context)


def encode_images(
    image_count: int, get_source: SourceReader, spec: ColumnSpec, context: EncoderContext
) -> tuple[ColumnSpec, Array]:
    """Return the fitted spec and one feature vector per image."""
    if spec.kind != "image":
        raise InputError("the new rows are images, unlike the rows of the index")
    is_fitted = spec.encoder is not None
    spec = resolve_encoder(spec, context)
    if not is_fitted:
        spec = _fit_sizes(spec, image_count, get_source)
    digests, byte_counts = zip(
        *(_hash_content(get_source(row).content) for row in range(image_count)), strict=True
    )
    is_serial = spec.encoder == "pixels" and sum(byte_counts) <= MAX_SERIAL_FILE_BYTES * image_count
    devices = context.get_devices(spec)
    batch_size = min(
        BATCH_SIZES[get_device_type(devices)], 1 + BATCH_BYTES * image_count // (1 + sum(byte_counts))
    )

    def encode_rows(get_source: SourceReader, rows: list[int]) -> Iterator[RowArrays]:
        batches = (
            [get_source(row).content for row in batch] for batch in batched(rows, batch_size, strict=False)
        )
        if spec.encoder == FUNCTION_ENCODER:
            return map(partial(_encode_batch, spec, context.call_function), batches)
        encode_batch = partial(_encode_batch, spec, partial(pretrained.embed_images, spec, devices))
        return (map if is_serial else context.get_batch_map(spec))(encode_batch, batches)

    def compute_stage(progress: Callable[[float], None]) -> StageResult:
        results = encode_with_cache(digests, partial(encode_rows, get_source), spec, context, progress)
        corrupt_rows = np.flatnonzero(results.pop("is_corrupt")).tolist()
        _check_corrupt_rows(corrupt_rows, image_count, get_source, context)
        start = 0
        for arrays in encode_rows(_make_placeholder, corrupt_rows):
            for name, array in results.items():
                array[corrupt_rows[start : start + len(arrays[name])]] = arrays[name]
            start += len(arrays["vectors"])
        thumbnails = results["preview"]
        blocks = context.stage_context.kernels.split_into_blocks(image_count, 1024)
        if all((thumbnails[block] == thumbnails[block, ..., :1]).all() for block in blocks):
            results["preview"] = thumbnails[..., :1]
        return results, {"corrupt_rows": corrupt_rows}

    stage = context.create_stage(spec, hashlib.sha256(b"".join(digests)).hexdigest(), compute_stage)
    corrupt_rows = stage.get_metadata().get("corrupt_rows", [])
    _check_corrupt_rows(corrupt_rows, image_count, get_source, context)  # the stage may have been cached
    offset = context.base_stages.row_count if context.base_stages else 0
    spec = replace(
        spec, corrupt_rows=(*(spec.corrupt_rows or ()), *(offset + row for row in corrupt_rows)) or None
    )
    if spec.encoder != "pixels":
        return spec, np.asarray(stage["vectors"])
    pixels: Array = stage["preview"]
    channel_count = spec.channels or int(pixels.shape[3])
    if channel_count != pixels.shape[3]:
        pixels = pixels.mean(axis=3, keepdims=True).astype(np.uint8).repeat(channel_count, axis=3)
    return replace(spec, channels=channel_count), pixels.reshape(image_count, -1)


def _fit_sizes(spec: ColumnSpec, image_count: int, get_source: SourceReader) -> ColumnSpec:
    """Set the thumbnails' shape from the first readable image, and `input_size` from a sample's median."""

    def iter_sizes(rows: range) -> Iterator[tuple[int, int]]:
        for row in rows:
            with suppress(InputError):
                yield _decode_or_raise(get_source(row).content, 2 * MAX_SMALL_SIDE, DECODER_VERSION).size

    width, height = next(iter_sizes(range(image_count)), (1, 1))
    shape = (height, width) if max(height, width) <= MAX_THUMBNAIL_SIDE else (MAX_THUMBNAIL_SIDE,) * 2
    spec = replace(spec, shape=shape, decoder=DECODER_VERSION)
    if spec.encoder != IMAGE_ENCODER:
        return spec
    sides = [min(size) for size in iter_sizes(range(0, image_count, -(-image_count // SIZE_SAMPLE_COUNT)))]
    is_small = np.median(sides or [min(height, width)]) <= MAX_SMALL_SIDE
    return replace(spec, input_size=SMALL_INPUT_SIZE if is_small else FULL_INPUT_SIZE)


def _hash_content(content: bytes | Array) -> tuple[bytes, int]:
    """Return the digest of a file or of an array, and the number of bytes that it covers."""
    if not isinstance(content, bytes):
        content = f"{content.dtype.str}{content.shape}".encode() + content.tobytes()
    return hashlib.sha256(content).digest(), len(content)


def _decode_or_raise(content: bytes | Array, min_side: int, version: int | None) -> Image.Image:
    with translate_read_errors("an image"):
        return decode_image(content, min_side, version)


def _encode_batch(
    spec: ColumnSpec,
    embed: Callable[[list[Any]], Array],
    contents: list[bytes | Array],
) -> RowArrays:
    """Return the RGB thumbnails, the vectors, and the mask of corrupt files, which are encoded as black."""
    assert spec.shape is not None
    height, width = spec.shape
    has_model = spec.encoder != "pixels"
    min_side = spec.input_size or (MIN_DECODED_SIDE if has_model else MAX_THUMBNAIL_SIDE)
    thumbnails = np.empty((len(contents), height, width, 3), np.uint8)
    is_corrupt = np.zeros(len(contents), bool)
    images: list[Any] = []
    for index, content in enumerate(contents):
        try:
            image = _decode_or_raise(content, min_side, spec.decoder)
        except InputError:
            image = Image.new("L", (width, height))
            is_corrupt[index] = True
        resized = (
            image if image.size == (width, height) else image.resize((width, height), Image.Resampling.BOX)
        )
        thumbnails[index] = np.frombuffer(resized.tobytes(), np.uint8).reshape(height, width, -1)
        if has_model:
            if spec.input_size is None:  # a batch of full-size photographs would take gigabytes
                image.thumbnail((2 * MIN_DECODED_SIDE, 2 * MIN_DECODED_SIDE))
            image = image.convert("RGB")
            images.append(pretrained.prepare_image(spec, image) if spec.revision else image)
    vectors = embed(images) if has_model else np.empty((len(contents), 0), np.float32)
    return {"preview": thumbnails, "vectors": vectors, "is_corrupt": is_corrupt}


def _make_placeholder(row: int) -> ImageSource:
    """Return gray noise, which is far from real images and is no duplicate of another row's."""
    shape = (MAX_THUMBNAIL_SIDE, MAX_THUMBNAIL_SIDE, 1)
    return ImageSource("", np.random.default_rng(row).integers(256, size=shape, dtype=np.uint8))


def _check_corrupt_rows(
    rows: list[int], image_count: int, get_source: SourceReader, context: EncoderContext
) -> None:
    if not rows or (context.options.skip_corrupt and len(rows) < image_count):
        return
    names = ", ".join(get_source(row).name for row in rows[:MAX_LISTED_FILES])
    if len(rows) > MAX_LISTED_FILES:
        names += f" and {len(rows) - MAX_LISTED_FILES:,} more"
    advice = "; repair them, or pass skip_corrupt=True" if len(rows) < image_count else ""
    raise InputError(
        f"cannot read {len(rows):,} of the {image_count:,} images, which are corrupt, too large, or in none "
        f"of the formats {', '.join(IMAGE_FORMATS)}: {names}{advice}"
    )
