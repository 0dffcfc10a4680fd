"""Decode an image file or array to 8-bit grayscale or RGB."""

import io
import sys
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps

from typicality.core.types import Array
from typicality_service.inputs.thumbnails import composite_alpha, to_uint8

IMAGE_FORMATS = ("JPEG", "PNG", "PPM", "BMP", "TIFF", "WEBP", "GIF", "AVIF")
DECODER_VERSION = 3  # an index without a version has dropped alpha, and kept the high byte of integers
UINT16_PER_UINT8 = 257  # 65535 / 255
WHITE_IS_ZERO = 0  # a TIFF's photometric interpretation
OPPOSITE_BYTE_ORDERS = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
JPEG_SIGNATURE = b"\xff\xd8"
JPEG_START_OF_SCAN = b"\xff\xda"
JPEG_METADATA_MARKERS = range(0xE0, 0xEE)  # APP0 to APP13; APP14 names the color transform
TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class ImageSource(NamedTuple):
    """An image's name for error messages, and its file contents or its pixels of shape (h, w, c)."""

    name: str
    content: bytes | Array


def decode_image(content: bytes | Array, min_side: int, version: int | None) -> Image.Image:
    """Return the upright image. A JPEG is decoded at the smallest scale whose sides are at least `min_side`.

    `version` is the `DECODER_VERSION` of the index. A corrupt file raises any of Pillow's exceptions.
    """
    if not isinstance(content, bytes):
        return _convert_pixels(content, version)
    try:
        return _decode_file(content, min_side, version)
    except Exception:  # Pillow parses most metadata on opening, and raises if it is malformed
        return _decode_file(_strip_metadata(content), min_side, version)


def _decode_file(content: bytes, min_side: int, version: int | None) -> Image.Image:
    image = _open_file(content)
    image.draft("RGB", (min_side, min_side))
    if version and image.format == "PPM" and (samples := _read_ppm_samples(content, image)) is not None:
        return _convert_pixels(samples, version)
    low_bytes = _read_low_bytes(content, image) if version else None
    image.load()
    decoded: Image.Image = image
    if low_bytes is not None:
        decoded = _convert_pixels(np.asarray(image, np.uint16) << 8 | low_bytes, version)
    elif image.mode.startswith(("F", "I")):
        pixels = np.asarray(image)[..., None]
        if not version and image.mode != "F":
            pixels = (pixels >> 8).astype(np.uint8)
        decoded = _convert_pixels(pixels, version)
        # Pillow inverts such a TIFF only up to 8 bits.
        if (
            version
            and getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == WHITE_IS_ZERO
        ):
            decoded = ImageOps.invert(decoded)
    elif image.has_transparency_data:
        decoded = _convert_pixels(np.asarray(image.convert("RGBA")), version)
    elif image.mode not in ("L", "RGB"):
        decoded = image.convert("RGB")
    if image.info:
        with suppress(Exception):  # unreadable metadata, or no rotation
            return decoded.transpose(TRANSPOSE_BY_ORIENTATION[image.getexif()[ExifTags.Base.Orientation]])
    return decoded


def _open_file(content: bytes) -> ImageFile.ImageFile:
    return Image.open(io.BytesIO(content), formats=IMAGE_FORMATS)


def _read_ppm_samples(content: bytes, image: ImageFile.ImageFile) -> Array | None:
    """Return the samples of a binary color PPM of over 8 bits, which Pillow would round to 8 bits."""
    [tile] = image.tile
    if (
        tile.codec_name != "ppm"
        or image.mode != "RGB"
        or not isinstance(tile.args, tuple)
        or tile.args[-1] < 256
    ):
        return None
    samples = np.frombuffer(content, ">u2", 3 * image.width * image.height, tile.offset)
    return samples.reshape(image.height, image.width, 3)


def _read_low_bytes(content: bytes, image: ImageFile.ImageFile) -> Array | None:
    """Pillow keeps the high byte of 16-bit color. Decoding in the opposite byte order gives the low byte."""
    tiles = []
    for tile in image.tile:
        raw_mode, *arguments = tile.args if isinstance(tile.args, tuple) and tile.args else [tile.args]
        mode, _, byte_order = str(raw_mode).partition(";16")
        if mode not in ("RGB", "RGBA") or byte_order not in OPPOSITE_BYTE_ORDERS:
            return None
        raw_mode = f"{mode};16{OPPOSITE_BYTE_ORDERS[byte_order]}"
        tiles.append(tile._replace(args=(raw_mode, *arguments) if arguments else raw_mode))
    if not tiles:
        return None
    swapped = _open_file(content)
    swapped.tile = tiles
    return np.asarray(swapped)


def _strip_metadata(content: bytes) -> bytes:
    """Remove the chunks of a PNG, or the segments of a JPEG, that its pixels do not depend on."""
    parts = []
    position = 0
    if content.startswith(PNG_SIGNATURE):
        parts, position = [PNG_SIGNATURE], len(PNG_SIGNATURE)
        while position < len(content):
            size = 12 + int.from_bytes(content[position : position + 4])
            if content[position + 4 : position + 8] in PNG_PIXEL_CHUNKS:
                parts.append(content[position : position + size])
            position += size
    elif content.startswith(JPEG_SIGNATURE):
        parts, position = [JPEG_SIGNATURE], len(JPEG_SIGNATURE)
        while (marker := content[position : position + 2]).startswith(
            b"\xff"
        ) and marker != JPEG_START_OF_SCAN:
            size = 2 + int.from_bytes(content[position + 2 : position + 4])
            if marker[-1] not in JPEG_METADATA_MARKERS:
                parts.append(content[position : position + size])
            position += size
    return b"".join([*parts, content[position:]])


def _convert_pixels(pixels: Array, version: int | None) -> Image.Image:
    """Convert an array of shape (h, w, c), where c is 1, 3 or 4."""
    if not pixels[..., 3:].any():  # a fourth channel of zeros is padding, not alpha
        pixels = pixels[..., :3]
    if not version:
        pixels = to_uint8(pixels[None])[0, ..., :3]
    elif pixels.dtype.name == "uint16" and not (pixels % UINT16_PER_UINT8).any():  # widened from 8 bits
        return _convert_pixels((pixels // UINT16_PER_UINT8).astype(np.uint8), version)
    elif pixels.shape[2] == 4:
        pixels = composite_alpha(pixels)
    else:
        pixels = to_uint8(pixels[None])[0]
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
