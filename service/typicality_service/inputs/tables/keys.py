"""Convert a table's label and id columns to arrays."""

import re
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from typicality.core.label_arrays import as_label_array
from typicality.core.labels import MAX_FLOAT_CLASSES, UNLABELLED, as_ids, encode_classes
from typicality.core.types import Array
from typicality_service.inputs.cells import Column, compute_match_fraction, nullify_missing, trim_whitespace
from typicality_service.inputs.errors import translate_read_errors
from typicality_service.inputs.tables.kinds import is_list_type

CODE_PATTERN = r"^-?\d+(\.\d+)?$"
NUMBER_ITEM = r"-?[0-9]+\.?[0-9]*(?:e[-+]?[0-9]+)?"
STRING_ITEM = "'[^']*'|\"[^\"]*\""
FEW_CODES = 20  # this many distinct codes need not repeat


def convert_label_column(column: Column, *, has_class_codes: bool) -> Array:
    """Return the result of `as_label_array`. With `has_class_codes`, -1 is missing and lists are label sets.

    Floats that are classes become integers, because a spreadsheet saves 1.0 as 1.
    """
    if pa.types.is_decimal(column.type):
        column = column.cast(pa.float64())
    is_plain = not column.null_count and not is_list_type(column.type)
    labels = as_label_array(column.to_numpy() if is_plain else column, as_sets=has_class_codes)
    if labels.dtype.kind == "f" and labels.ndim == 1 and encode_classes(labels) is not None:
        labels = labels.astype(np.int64)
    return (
        np.where(labels == -1, UNLABELLED, labels) if has_class_codes and labels.dtype == np.int64 else labels
    )


def are_class_codes(column: Column, *, is_quoted: bool, is_classification: bool) -> bool:
    """Whether a string column has numerals that name classes, such as `01` or `1.10`, and must stay text.

    `is_quoted` says that the file marks the cells as strings, and `is_classification` that the user does.
    """
    cells = nullify_missing(column).drop_null()
    codes = cells.unique()
    if not len(codes) or compute_match_fraction(codes, CODE_PATTERN) < 1:
        return False
    is_repeated = 2 * len(codes) <= len(cells)
    if not (is_classification or is_repeated or len(codes) <= FEW_CODES):
        return False
    if compute_match_fraction(codes, r"^-?0\d"):
        return True
    if not compute_match_fraction(codes, r"\."):
        return False
    # Without quotes, 1 and 1.0 are one number that two programs wrote.
    spellings = codes if is_quoted else pc.replace_substring_regex(codes, r"\.0$", "").unique()
    if len(codes.cast(pa.float64()).unique()) < len(spellings):
        return True
    has_fractions = compute_match_fraction(codes, r"\.\d*[1-9]") > 0
    return has_fractions and (
        is_classification or (is_quoted and is_repeated and len(codes) <= MAX_FLOAT_CLASSES)
    )


def parse_label_lists(column: Column) -> Column | None:
    """Parse strings such as `[0.1, 0.9]` or `['a', 'b']`, or return None unless every cell is such a list."""
    cells = nullify_missing(column)
    if cells.null_count == len(cells) or compute_match_fraction(cells, r"(?s)^\[.*\]$") < 1:
        return None
    for item_pattern in (NUMBER_ITEM, STRING_ITEM):
        if compute_match_fraction(cells, rf"^\[\s*(({item_pattern})[\s,]*)*\]$") == 1:
            rows = (cell and re.findall(item_pattern, cell) for cell in cells.to_pylist())
            return pa.chunked_array([pa.array([row and list(map(_parse_item, row)) for row in rows])])
    return None


def _parse_item(item: str) -> float | str:
    return item[1:-1] if item[0] in "'\"" else float(item)


def convert_id_column(column: Column, *, as_text: bool) -> Array:
    """Return the ids as strings if `as_text` or if an integer cast is lossy, as for "007"; else as int64."""
    with translate_read_errors("the ids"):
        column = trim_whitespace(column.cast(pa.large_string()))
    if not as_text:
        with suppress(pa.ArrowInvalid):
            integers = column.cast(pa.int64())
            if integers.cast(column.type).equals(column):
                column = integers
    return as_ids(column.to_numpy())
