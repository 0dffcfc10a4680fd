"""Read and edit the UTF-8 scratch copy of the input file."""

import mmap
import re
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path

from typicality.errors import TooLargeError
from typicality_service.inputs.readers.database import MAX_LINE_BYTES

# The head ends when it reaches both minimums of any (row count, character count) pair.
HEAD_SIZE_THRESHOLDS = ((50, 2**14), (6, 2**18), (0, 2**20))
# A comma-separated line that ends in semicolons or tabs, from a spreadsheet that expected those delimiters.
PADDED_LINE = re.compile(r"(?!-?[\d.]+,\d+[;\t])(?=.*,\S)[^;\t]+[;\t]+")


def read_head(path: Path, skip_lines: int) -> tuple[str, bool]:
    """Return the lines after `skip_lines` that are used for detection, and whether the file continues."""
    lines: list[str] = []
    row_count = 0
    character_count = 0
    quote_count = 0
    with path.open(encoding="utf-8") as file:
        for _ in islice(file, skip_lines):
            pass
        for line in iter(partial(file.readline, MAX_LINE_BYTES + 1), ""):
            if len(line) > MAX_LINE_BYTES:
                raise TooLargeError(
                    f"a line of the table is longer than the limit of {MAX_LINE_BYTES:,} bytes"
                )
            lines.append(line)
            quote_count += line.count('"')
            if not line.isspace():
                character_count += len(line)
                if quote_count % 2 == 0:  # otherwise the row continues inside a quoted cell
                    row_count += 1
            if len(lines) > 2 and any(
                row_count >= min_rows and character_count >= min_characters
                for min_rows, min_characters in HEAD_SIZE_THRESHOLDS
            ):
                break
        return "".join(lines), bool(file.read(1))


def strip_trailing_padding(path: Path, skip_lines: int) -> Path:
    """Return `path`, or a copy without the semicolons or tabs that end every comma-separated line."""
    head, _ = read_head(path, skip_lines)
    lines = [line for line in head.split("\n") if line]
    # If the header has no padding, a final semicolon may be part of the last cell, unless that is a number.
    follows_numbers = all(re.search(r",-?[\d.]+;$", line) for line in lines[1:])
    checked_lines = lines[1:] if follows_numbers else lines
    if len(lines) < 3 or not all(map(PADDED_LINE.fullmatch, checked_lines)):
        return path
    return rewrite_lines(path, ".unpadded", lambda line: line.rstrip(";\t\n") + "\n")


def mask_leading_lines(path: Path, line_count: int) -> int:
    """Overwrite the first `line_count` lines with `#` in place, and return their length in bytes.

    DuckDB interprets quotes in the lines that it skips. Deleting them would shift its errors' line numbers.
    """
    with path.open("r+b") as file:
        masked_lines = re.sub(rb"[^\n]", b"#", b"".join(islice(file, line_count)))
        file.seek(0)
        return file.write(masked_lines)


def rewrite_lines(path: Path, suffix: str, transform: Callable[[str], str]) -> Path:
    """Return a copy of `path` with `transform` applied to each line. An existing `suffix` copy is reused."""
    copy_path = path.with_suffix(suffix)
    if not copy_path.exists():
        with (
            path.open(encoding="utf-8") as source,
            copy_path.open("w", encoding="utf-8", newline="") as target,
        ):
            target.writelines(map(transform, source))
    return copy_path


def map_file(path: Path) -> mmap.mmap:
    """Return a read-only memory map of `path`."""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
