"""Thumbnails of image arrays, for the web page's previews."""

from collections.abc import Sequence

import numpy as np

from typicality.core.arrays import ChunkedArray
from typicality.core.types import Array

MAX_PREVIEW_BYTES = 2**28  # for all rows together
MAX_THUMBNAIL_SIDE = 32
CHANNEL_COUNTS = (1, 3, 4)
MIN_BLANK_LEVEL = 224  # an image with no darker value looks white


def is_image_shape(row_shape: Sequence[int]) -> bool:
    """Return whether `row_shape` is (h, w), (c, h, w) or (h, w, c), with c in `CHANNEL_COUNTS`."""
    if len(row_shape) == 3:
        return row_shape[0] in CHANNEL_COUNTS or row_shape[2] in CHANNEL_COUNTS
    return len(row_shape) == 2


def compute_thumbnails(rows: ChunkedArray) -> Array:
    """Subsample each image, so that the uint8 result fits in `MAX_PREVIEW_BYTES`."""
    side = min(MAX_THUMBNAIL_SIDE, (MAX_PREVIEW_BYTES / 3 / len(rows)) ** 0.5)
    thumbnails = []
    for chunk in rows.get_chunk_slices():
        images = to_channels_last(rows.read(chunk).reshape(-1, *rows.shape[1:]))
        stride = int(np.ceil(max(images.shape[1:3]) / side))
        images = images[:, ::stride, ::stride]
        has_alpha = images.shape[3] == 4
        thumbnails.append(np.stack([*map(composite_alpha, images)]) if has_alpha else to_uint8(images))
    return np.concatenate(thumbnails)


def to_channels_last(images: Array) -> Array:
    """Convert images of shape (n, h, w), (n, c, h, w) or (n, h, w, c) to (n, h, w, c)."""
    if images.ndim == 3:
        return images[..., None]
    return images if images.shape[3] in CHANNEL_COUNTS else np.moveaxis(images, 1, 3)


def composite_alpha(image: Array) -> Array:
    """Convert an (h, w, 4) image to uint8 RGB over white, or over black if it would then look blank."""
    colors, alpha = image[..., :3], image[..., 3:].astype(np.float32)
    if image.dtype == np.uint8:
        alpha /= 255
    else:
        alpha = (alpha / np.maximum(alpha.max(), 1e-30)).clip(0)
        is_constant = colors.min() == colors.max()  # such as a mask, which min-max scaling would make black
        colors = np.full(colors.shape, 255 * (colors.max() > 0)) if is_constant else to_uint8(colors[None])[0]
    composited = colors * alpha + 255 * (1 - alpha)
    if composited.min() >= MIN_BLANK_LEVEL:
        composited = colors * alpha
    return np.asarray(composited + 0.5).astype(np.uint8)


def to_uint8(images: Array) -> Array:
    """Convert images of any other dtype to uint8, by min-max scaling each image to [0, 255]."""
    if images.dtype == np.uint8:
        return images
    dtype = np.result_type(images.dtype, np.float32)
    values = images.reshape(len(images), -1).astype(dtype) / 2  # halved, so that max - min cannot overflow
    values[~np.isfinite(values)] = np.nan  # no data, which becomes 0
    values = np.nan_to_num(values - np.fmin.reduce(values, axis=1, keepdims=True), copy=False)
    values /= np.maximum(values.max(axis=1, keepdims=True), 1e-30)
    return np.asarray(values * 255 + 0.5).astype(np.uint8).reshape(images.shape)
