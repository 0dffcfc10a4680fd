"""Write an index's per-row results as CSV or Parquet."""

import csv
import io
import os
from typing import IO, Any

import numpy as np

from typicality.core.filesystem import atomic_write
from typicality.core.strings import is_text
from typicality.core.types import Array
from typicality.errors import InputError

CHUNK_ROWS = 2**16
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n")


def export_columns(columns: dict[str, Array], path: str | os.PathLike[str]) -> None:
    suffix = os.fspath(path).lower().rpartition(".")[2]
    if suffix not in WRITERS:
        raise InputError(f"path must end in .csv or .parquet, not {path}")
    with atomic_write(path) as file:
        WRITERS[suffix](columns, file)


def write_csv(columns: dict[str, Array], file: IO[bytes]) -> None:
    """Write UTF-8 with a byte-order mark, which Excel needs to detect the encoding."""
    text = io.TextIOWrapper(file, "utf-8-sig", newline="")
    writer = csv.writer(text)
    writer.writerow(columns)
    for start in range(0, len(columns["row"]), CHUNK_ROWS):
        chunk = [_format_cells(column[start : start + CHUNK_ROWS]) for column in columns.values()]
        writer.writerows(zip(*chunk, strict=True))
    text.detach()


def write_parquet(columns: dict[str, Array], file: IO[bytes]) -> None:
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError as error:
        raise InputError("writing Parquet needs pyarrow: install it, or export to .csv") from error
    pq.write_table(pa.table(columns), file)


def _format_cells(column: Array) -> list[Any]:
    values: list[Any] = column.tolist()
    if is_text(column):
        return [_escape_formula(value) if isinstance(value, str) else value for value in values]
    if column.dtype == np.float32:
        return [f"{value:.8g}" for value in values]
    return values


def _escape_formula(text: str) -> str:
    """Prefix a quote if a spreadsheet would evaluate `text` as a formula."""
    return f"'{text}" if text.lstrip(" ").startswith(FORMULA_PREFIXES) else text


WRITERS = {"csv": write_csv, "parquet": write_parquet}
