"""Encode the columns of a table as one feature matrix."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from typicality.core.arrays import CHUNK_VALUES
from typicality.core.types import Array
from typicality.errors import InputError
from typicality_service.inputs.cells import Column
from typicality_service.inputs.encoders.columns import FeatureBlock, encode_column
from typicality_service.inputs.encoders.context import EncoderContext
from typicality_service.inputs.errors import translate_read_errors
from typicality_service.inputs.scratch import allocate_array
from typicality_service.inputs.tables.spec import ColumnSpec

WEIGHTED_KINDS = ("text", "image", "vector")
SCALED_KINDS = ("number", "time")
# A block's variance is estimated on evenly spaced slices of rows.
VARIANCE_SLICE_COUNT = 16
VARIANCE_SLICE_ROWS = 256
MIN_ROWS_PER_READ = 4096


def encode_table(
    columns: Sequence[Column], specs: Sequence[ColumnSpec], context: EncoderContext
) -> tuple[list[ColumnSpec], Array, Array | None]:
    """Return the fitted specs, the feature matrix, and the mask of the features to leave unscaled, if any."""
    blocks = []
    for column, spec in zip(columns, specs, strict=True):
        with translate_read_errors(f"the column {spec.name!r} as a {spec.kind}"):
            blocks.append(encode_column(column, spec, context))
    if not any(block.width for block in blocks):
        raise InputError("the table has no column left that could be a feature")
    row_count = len(columns[0])
    if len(blocks) > 1:
        # A text, image or vector column gets as much variance as all other columns have once standardized.
        target_variance = max(1, sum(spec.kind not in WEIGHTED_KINDS for spec in specs))
        blocks = [_fit_weight(block, row_count, target_variance) for block in blocks]
    unscaled_mask = np.repeat(
        [block.spec.kind not in SCALED_KINDS for block in blocks], [block.width for block in blocks]
    )
    features = _concatenate_blocks(blocks, row_count, context)
    return [block.spec for block in blocks], features, unscaled_mask if unscaled_mask.any() else None


def _fit_weight(block: FeatureBlock, row_count: int, target_variance: float) -> FeatureBlock:
    if block.spec.kind not in WEIGHTED_KINDS or block.spec.weight is not None:
        return block
    stride = max(1, row_count // VARIANCE_SLICE_COUNT)
    slice_rows = min(stride, VARIANCE_SLICE_ROWS)
    sample = np.concatenate(
        [block.read(slice(start, start + slice_rows)) for start in range(0, row_count, stride)]
    )
    variance = float(sample.var(axis=0, dtype=float).sum())
    return block._replace(spec=replace(block.spec, weight=(target_variance / (variance or 1)) ** 0.5))


def _concatenate_blocks(blocks: Sequence[FeatureBlock], row_count: int, context: EncoderContext) -> Array:
    width = sum(block.width for block in blocks)
    # A single block keeps its dtype, so that pixels and one-hot features stay uint8.
    min_dtype = np.float32 if len(blocks) > 1 else np.uint8
    dtype = np.result_type(*(block.dtype for block in blocks), min_dtype)
    features = allocate_array((row_count, width), dtype, context.limits, context.scratch_directory)
    rows_per_read = max(MIN_ROWS_PER_READ, CHUNK_VALUES // width)
    for rows in context.stage_context.kernels.split_into_blocks(row_count, rows_per_read):
        start = 0
        for block in blocks:
            values = block.read(rows)
            if block.spec.weight is not None:
                values = values * block.spec.weight
            features[rows, start : start + block.width] = values
            start += block.width
    return features
