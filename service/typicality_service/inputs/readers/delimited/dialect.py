"""A dialect (delimiter, quote and escape), and parsing of the head under one."""

import csv
import importlib.util
import io
import re
import sys
from functools import cache
from types import ModuleType
from typing import NamedTuple

from typicality_service.inputs.readers.delimited.rows import Row

# The delimiter of single-column files. It also replaces a multi-character delimiter in the head.
UNIT_SEPARATOR = "\x1f"
# Unicode noncharacters that replace an escaped backslash, delimiter and newline during parsing.
PLACEHOLDERS = "\ufdd0\ufdd1\ufdd2"
ALIGNED_CELL = re.compile(r'(?:"[^"]*"|\S)+')


class Dialect(NamedTuple):
    """How cells are separated and quoted.

    Attributes:
        delimiter: The cell separator.
        quote: The quote character, or "" for no quoting.
        escape: The character that escapes `quote`. A backslash with no `quote` escapes delimiters and
            newlines, as in database exports.
        is_aligned: Whether any run of whitespace separates cells, as in NumPy and MATLAB output.
    """

    delimiter: str
    quote: str
    escape: str
    is_aligned: bool = False

    @property
    def placeholders(self) -> dict[str, str]:
        """Map each placeholder to the escaped character that it replaces. Empty if the dialect quotes."""
        if self.quote or not self.escape:
            return {}
        return dict(zip(PLACEHOLDERS, ("\\", self.delimiter, "\n"), strict=True))

    def normalize_text(self, text: str) -> str:
        """Replace escape sequences and collapse alignment in whole lines, for a standard CSV parser."""
        for placeholder, character in self.placeholders.items():
            text = text.replace("\\" + character, placeholder)
        if self.is_aligned:
            split_cells = ALIGNED_CELL.findall if '"' in text else str.split
            return "\n".join(" ".join(split_cells(line)) for line in text.split("\n"))
        return text.replace('\\"', '"') if self.placeholders else text


class ParsedHead(NamedTuple):
    """The rows of the head, and every dialect that yields them. Only later rows can distinguish those."""

    dialects: list[Dialect]
    rows: list[Row]

    @property
    def dialect(self) -> Dialect:
        """The preferred dialect."""
        return self.dialects[0]


def parse_rows(text: str, dialect: Dialect, *, is_truncated: bool) -> list[Row]:
    """Return the non-blank rows of `text`, or no rows if its quoting is invalid under `dialect`.

    If `is_truncated`, `text` may end inside a quoted cell, and that row is omitted.
    """
    text, delimiter = _normalize_delimiter(text, dialect)
    lines = io.StringIO(text).readlines()
    if dialect.quote and dialect.escape == "\\":  # the backslash escapes only the quote
        lines = [line.replace("\\" + dialect.quote, 2 * dialect.quote) for line in lines]
    private_csv = _load_private_csv_module()
    reader = private_csv.reader(
        lines,
        delimiter=delimiter,
        quotechar=dialect.quote or None,
        quoting=csv.QUOTE_MINIMAL if dialect.quote else csv.QUOTE_NONE,
        skipinitialspace=delimiter != " ",
        strict=True,
    )
    placeholder_table = str.maketrans(dialect.placeholders)
    rows: list[Row] = []
    start_line = 0
    try:
        for raw_cells in reader:
            cells = [cell.translate(placeholder_table).strip() for cell in raw_cells]
            if any(cells):
                rows.append(Row(cells, lines[start_line], start_line, reader.line_num))
            start_line = reader.line_num
    except private_csv.Error as error:
        return rows if is_truncated and "end of data" in str(error) else []
    return rows


def _normalize_delimiter(text: str, dialect: Dialect) -> tuple[str, str]:
    """Return `text` with a one-character delimiter and no spaces after closing quotes, and that delimiter."""
    text = dialect.normalize_text(text)
    if dialect.delimiter == " ":
        return text, " "
    delimiter = dialect.delimiter if len(dialect.delimiter) == 1 else UNIT_SEPARATOR
    text = text.replace(dialect.delimiter, delimiter)
    return re.sub(f'(?<=") +(?={re.escape(delimiter)}|\n)', "", text), delimiter


@cache
def _load_private_csv_module() -> ModuleType:
    """Return a second instance of the `csv` module's C extension, with no limit on field size.

    The limit is per-module state, so raising it on the shared instance would affect the whole process.
    """
    spec = importlib.util.find_spec("_csv")
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(sys.maxsize)
    return module
