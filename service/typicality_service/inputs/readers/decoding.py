"""Decompress and decode a text file into a UTF-8 scratch copy."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
import webencodings

from typicality.errors import InputError
from typicality_service.inputs.errors import translate_read_errors
from typicality_service.inputs.scratch import make_scratch_path

if TYPE_CHECKING:  # importing limits loads SciPy
    from typicality_service.limits import Limits

CHUNK_BYTES = 2**20
COMPRESSION_BY_SUFFIX = {"gz": "gzip", "zst": "zstd"}
MAX_STRAY_RETURN_FRACTION = 0.1  # of lines
# A line of spaces, or the byte-order mark at the start of a concatenated file.
INVISIBLE_LINE_START = re.compile("\n( +(?=\n)|\ufeff)")


def copy_as_utf8(
    path: Path,
    format: str,
    encoding: str | None,
    limits: Limits,
    scratch_directory: Path,
    *,
    allow_empty: bool = False,
) -> Path:
    """Return a new, uncompressed UTF-8 copy of `path` with LF line endings.

    A byte-order mark overrides `encoding`, which defaults to UTF-8.
    """
    copy_path = make_scratch_path(scratch_directory, f".{format.partition('.')[0]}")
    iter_chunks = partial(_iter_decoded_chunks, path, format, encoding or "utf-8", limits)
    with translate_read_errors("the file"):
        has_returns = _write_chunks(copy_path, iter_chunks(), return_replacement="\n")
        if has_returns and _are_returns_inside_cells(iter_chunks()):
            _write_chunks(copy_path, iter_chunks(), return_replacement=" ")
    if not allow_empty and not copy_path.stat().st_size:
        raise InputError("the file is empty")
    return copy_path


def _write_chunks(path: Path, chunks: Iterable[str], *, return_replacement: str) -> bool:
    """Write `chunks` with each carriage return replaced, and return whether there was any."""
    has_returns = False
    with path.open("w", encoding="utf-8", newline="") as file:
        for chunk in chunks:
            has_returns |= "\r" in chunk
            file.write(INVISIBLE_LINE_START.sub("\n", chunk.replace("\r", return_replacement)))
    return has_returns


def _iter_decoded_chunks(path: Path, format: str, encoding: str, limits: Limits) -> Iterator[str]:
    """Yield the text of `path`, with CRLF converted to LF."""
    newline_decoder = io.IncrementalNewlineDecoder(None, translate=False)
    character_count = 0
    with pa.input_stream(path, COMPRESSION_BY_SUFFIX.get(format.rpartition(".")[2])) as stream:
        try:
            byte_chunks = iter(partial(stream.read, CHUNK_BYTES), b"")
            fallback_encoding = webencodings.Encoding(encoding, codecs.lookup(encoding))
            chunks, _ = webencodings.iter_decode(byte_chunks, fallback_encoding, "strict")
            for chunk in chunks:
                character_count += len(chunk)
                limits.check_limit("unpacked_bytes", character_count)
                yield newline_decoder.decode(chunk.removeprefix("\ufeff")).replace("\r\n", "\n")
            yield newline_decoder.decode("", final=True)  # a trailing CR is buffered in case LF follows
        except UnicodeError as error:
            raise InputError(
                f'cannot decode the file as {encoding} ({error}); pass encoding=, such as "cp1252"'
            ) from error


def _are_returns_inside_cells(chunks: Iterable[str]) -> bool:
    """Return whether carriage returns occur only within a few interior lines.

    Python's `csv` module does not quote a cell that contains one.
    """
    endings = "".join(re.sub(r"[^\r\n]+", "", chunk) for chunk in chunks)
    is_rare = endings.count("\r\n") < MAX_STRAY_RETURN_FRACTION * endings.count("\n")
    return endings[0] == endings[-1] == "\n" and is_rare
