"""Transparency, integer depths, malformed metadata and corrupt files."""

import io
import struct
import zlib

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image, ImageOps

import typicality
from typicality_service.inputs.encoders.decoding import DECODER_VERSION, decode_image

RNG = np.random.default_rng(0)
PIXELS = RNG.integers(256, size=(24, 20, 3), dtype=np.uint8)
PIXELS[0, :2] = [[0], [255]]
MASK = RNG.random((24, 20)) < 0.3


def save_image(pixels, format="PNG", **options):
    buffer = io.BytesIO()
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(buffer, format, **options)
    return buffer.getvalue()


def decode_pixels(content, version=DECODER_VERSION):
    return np.asarray(decode_image(content, 512, version).convert("RGB"))


def make_png_chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def make_48_bit_png(pixels):
    header = struct.pack(">IIBBBBB", pixels.shape[1], len(pixels), 16, 2, 0, 0, 0)
    data = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    chunks = [(b"IHDR", header), (b"IDAT", data), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(make_png_chunk(*chunk) for chunk in chunks)


def test_partial_transparency_is_composited_over_white():
    rgba = np.dstack([PIXELS, RNG.integers(256, size=MASK.shape, dtype=np.uint8)])
    expected = Image.alpha_composite(Image.new("RGBA", (20, 24), "white"), Image.fromarray(rgba))
    for content in (save_image(rgba), save_image(rgba, "WEBP", lossless=True), rgba):
        np.testing.assert_allclose(decode_pixels(content).astype(int), expected.convert("RGB"), atol=1)


def test_alpha_channel_of_zeros_is_padding():
    rgba = np.dstack([PIXELS, np.zeros(MASK.shape, np.uint8)])
    for content in (rgba, save_image(rgba, "BMP"), save_image(rgba)):
        assert np.array_equal(decode_pixels(content), PIXELS)


@pytest.mark.parametrize("max_value", [4095, 65535])
def test_color_ppm_of_12_bits_keeps_its_contrast(max_value):
    content = b"P6 20 24 %d\n" % max_value + (16 * PIXELS.astype(np.uint16)).astype(">u2").tobytes()
    assert np.array_equal(decode_pixels(content), PIXELS)
    with pytest.raises(ValueError, match="buffer is smaller"):
        decode_pixels(content[:-1])


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_tiff_whose_zero_is_white_is_inverted(dtype):
    black_is_zero, white_is_zero = (struct.pack("<HHII", 262, 3, 1, value) for value in (1, 0))
    content = save_image(PIXELS[..., 0].astype(dtype), "TIFF").replace(black_is_zero, white_is_zero)
    assert np.array_equal(decode_pixels(content)[..., 0], 255 - PIXELS[..., 0])


def test_avif_is_decoded():
    gray = PIXELS[..., 0]
    np.testing.assert_allclose(decode_pixels(save_image(gray, "AVIF", quality=100))[..., 0], gray, atol=2)


@pytest.mark.parametrize("level", [0, 255])
def test_drawing_in_alpha_channel_stays_visible(level):
    gray, alpha = np.full(MASK.shape, level, np.uint8), np.uint8(255) * MASK
    rgba = np.dstack([gray, gray, gray, alpha])
    palette_image = Image.frombytes("P", (20, 24), MASK.tobytes())
    palette_image.putpalette([level] * 6)
    contents = [
        save_image(rgba),
        save_image(np.dstack([gray, alpha])),
        save_image(palette_image, transparency=0),
    ]
    for content in (*contents, rgba / 255):
        assert np.array_equal(decode_pixels(content)[..., 0], np.where(MASK, level, 255 - level))


def test_array_with_fourth_channel_of_zeros_keeps_its_colors():
    assert np.array_equal(decode_pixels(np.dstack([PIXELS, 0 * PIXELS[..., 0]])), PIXELS)


@pytest.mark.parametrize(
    ("dtype", "format", "gain", "offset"),
    [
        ("<u2", "PNG", 1, 0),
        ("<u2", "PNG", 16, 0),
        ("<u2", "PNG", 2, 30_000),
        (">u2", "TIFF", 4, 0),
        ("<i4", "TIFF", 8, -1000),
        ("<i4", "TIFF", 2**23, -(2**30)),
        ("<f4", "TIFF", 0.001, 5),
    ],
)
def test_gray_image_of_any_range_keeps_its_contrast(dtype, format, gain, offset):
    gray = PIXELS[..., 0]
    content = save_image((gray.astype(float) * gain + offset).astype(dtype), format)
    assert np.array_equal(decode_pixels(content)[..., 0], gray)


def test_12_bit_color_in_16_bit_png_keeps_its_contrast():
    assert np.array_equal(decode_pixels(make_48_bit_png(PIXELS.astype(np.uint16) * 16)), PIXELS)


def test_image_widened_to_16_bits_is_not_stretched():
    dim = PIXELS[..., 0] // 4 + 50
    assert np.array_equal(decode_pixels(save_image(dim.astype(np.uint16) * 257))[..., 0], dim)


def test_float_image_with_nan_keeps_its_other_pixels():
    values = PIXELS[..., 0].astype(np.float32)
    values[5, 5] = np.nan
    assert np.array_equal(decode_pixels(save_image(values, "TIFF"))[..., 0], np.nan_to_num(values))


def test_index_without_decoder_version_drops_alpha_and_low_byte():
    assert np.array_equal(decode_pixels(save_image(np.dstack([PIXELS, np.uint8(255) * MASK])), None), PIXELS)
    gray = PIXELS[..., 0]
    assert np.array_equal(decode_pixels(save_image(gray.astype(np.uint16) * 16), None)[..., 0], gray >> 4)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_orientation_is_applied_as_by_pillow(format):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        content = save_image(PIXELS, format, exif=exif)
        assert np.array_equal(
            decode_pixels(content), ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
        )


@pytest.mark.parametrize(
    "chunk",
    [
        make_png_chunk(b"eXIf", b"not exif"),
        make_png_chunk(b"iCCP", b"profile\0\7"),
        make_png_chunk(b"zTXt", b"note\0\0" + zlib.compress(b"a" * 2**21)),
        make_png_chunk(b"pHYs", b"\1"),
        make_png_chunk(b"tEXt", b"a\0b")[:-4] + b"\0\0\0\0",
    ],
    ids=["exif", "profile", "large text", "resolution", "checksum"],
)
def test_malformed_png_metadata_is_ignored(chunk):
    content = save_image(PIXELS)
    for position in (33, -12):  # after the header, and after the pixels
        assert np.array_equal(decode_pixels(content[:position] + chunk + content[position:]), PIXELS)


@pytest.mark.parametrize(
    ("marker", "data"),
    [
        (0xE0, b"JFIF"),
        (0xE1, b"Exif\0\0broken"),
        (0xE1, b"Exif\0\0II*\0\xff\xff\0\0"),
        (0xE2, b"ICC_PROFILE\0"),
    ],
)
def test_malformed_jpeg_metadata_is_ignored(marker, data):
    content = save_image(PIXELS, "JPEG")
    segment = struct.pack(">BBH", 0xFF, marker, len(data) + 2) + data
    assert np.array_equal(decode_pixels(content[:2] + segment + content[2:]), decode_pixels(content))


@pytest.fixture
def damaged_files():
    """Return 30 JPEG files, of which rows 0, 7, 11 and 25 are corrupt."""
    files = [save_image(RNG.integers(40, size=(16, 16), dtype=np.uint8) + 100, "JPEG") for _ in range(30)]
    files[0], files[7], files[11], files[25] = b"", b"", b"<html>404</html>", files[25][:-20]
    return files


def test_one_error_lists_every_corrupt_file(tmp_path, damaged_files):
    for row, content in enumerate(damaged_files):
        (tmp_path / f"{row:02}.jpg").write_bytes(content)
    with pytest.warns(UserWarning, match="4 images"):  # caches the stage, which must not hide the error
        typicality.build(tmp_path, encoder="pixels", embedding="none", skip_corrupt=True)
    for store in (None, tmp_path / ".store"):
        with pytest.raises(
            typicality.InputError, match=r"00\.jpg, 07\.jpg, 11\.jpg, 25\.jpg; .*skip_corrupt"
        ):
            typicality.build(tmp_path, encoder="pixels", store=store)
    for path in tmp_path.glob("*.jpg"):
        path.write_bytes(b"")
    with pytest.raises(typicality.InputError, match="30 of the 30"):
        typicality.build(tmp_path, encoder="pixels", skip_corrupt=True)


def test_skip_corrupt_keeps_row_numbers_and_other_rows_neighbours(damaged_files):
    options = {"encoder": "pixels", "embedding": "none"}
    with pytest.warns(UserWarning, match="placeholders"):
        index = typicality.build(pa.table({"image": damaged_files}), skip_corrupt=True, **options)
    assert index.info["input"]["fields"][0]["corrupt_rows"] == [0, 7, 11, 25]
    valid_rows = np.delete(np.arange(30), [0, 7, 11, 25])
    expected = typicality.build(pa.table({"image": [damaged_files[row] for row in valid_rows]}), **options)
    assert np.array_equal(index.neighbours[valid_rows, :5], valid_rows[expected.neighbours[:, :5]])
    assert sorted(index.least_typical(4)) == [0, 7, 11, 25]
    assert not index.near_duplicates()
    extended = typicality.extend(index, pa.table({"image": damaged_files[10:13]}), skip_corrupt=True)
    assert extended.info["input"]["fields"][0]["corrupt_rows"] == [0, 7, 11, 25, 31]
