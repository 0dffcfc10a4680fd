"""Read WebDataset shards: tar files in which adjacent members with the same key are one sample."""

import io
import json
import posixpath
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from typicality.errors import InputError
from typicality.request.formats import IMAGE_SUFFIXES
from typicality.request.read_options import ReadOptions
from typicality_service.inputs.errors import translate_read_errors
from typicality_service.inputs.readers.archive import iter_tar_members
from typicality_service.inputs.readers.json import read_json
from typicality_service.inputs.scratch import make_scratch_path
from typicality_service.limits import Limits

KEY_COLUMN = "__key__"
# The default label column is the first of these that the shards have.
LABEL_COLUMNS = ("cls", "cls2", "class", "label", "json.cls", "json.class", "json.label", "json.labels")
TEXT_EXTENSIONS = ("txt", "text", "transcript", "caption", "cls", "cls2", "class", "label", "index", "id")
JSON_EXTENSIONS = ("json", "jsn")
PEEKED_MEMBER_COUNT = 32


def is_webdataset(path: Path, *, has_key_columns: bool) -> bool:
    """Whether a tar file holds samples rather than a directory, judging by its first members.

    Images with annotation files in subdirectories are a directory, unless the request names a column.
    """
    samples: dict[str, set[str]] = {}
    with translate_read_errors("the tar file"), tarfile.open(path) as archive:
        for member in islice((member for member in archive if member.isfile()), PEEKED_MEMBER_COUNT):
            if parts := _split_member_name(member.name):
                samples.setdefault(parts[0], set()).add(_get_column_name(parts[1]))
    if sum(len(names) > 1 for names in samples.values()) < min(2, len(samples) or 1):
        return False
    has_labels = any(not names.isdisjoint(LABEL_COLUMNS) for names in samples.values())
    return has_labels or has_key_columns or not any("/" in key for key in samples)


def read_webdataset(paths: Sequence[Path], limits: Limits, scratch_directory: Path) -> pa.Table:
    """Return one row per sample, and one column per extension. Images of any format are named `image`."""
    records_path = make_scratch_path(scratch_directory, ".jsonl")
    columns: dict[str, _ScratchColumn | None] = {}  # None if the column's values are in the JSON records
    keys: list[str] = []
    total_bytes = 0
    with records_path.open("w", encoding="ascii", newline="") as records_file:
        for path in paths:
            with translate_read_errors(f"the shard {path.name}" if len(paths) > 1 else "the shard"):
                for key, members in _iter_samples(path, limits):
                    total_bytes += sum(map(len, members.values()))
                    limits.check_limit("unpacked_bytes", total_bytes)
                    limits.check_limit("rows", len(keys) + 1)
                    record = _store_sample(len(keys), key, members, columns, scratch_directory)
                    print(json.dumps(record), file=records_file)
                    keys.append(key)
    if not keys:
        raise InputError("the shards have no samples")
    table = read_json([records_path], ReadOptions(), limits, scratch_directory)
    table = table.set_column(0, KEY_COLUMN, pa.array(keys, pa.large_string()))
    for name, column in columns.items():
        if isinstance(column, _VectorColumn):
            table = table.set_column(table.column_names.index(name), name, column.to_array(len(keys)))
        elif column:
            table = table.append_column(name, column.to_array(len(keys)))
    return table


def _store_sample(
    row: int,
    key: str,
    members: dict[str, bytes],
    columns: dict[str, _ScratchColumn | None],
    scratch_directory: Path,
) -> dict[str, Any]:
    """Add the binary and vector members to `columns`, and return the JSON record of the others."""
    record: dict[str, Any] = {KEY_COLUMN: 0}
    for name, content in members.items():
        with translate_read_errors(f"the member {key}.{name}"):
            value = _decode_member(name, content)
            if name not in columns:
                columns[name] = _create_column(value, scratch_directory)
            if column := columns[name]:
                column.set_cell(row, value)
        if column is None:
            record[name] = value.tolist() if isinstance(value, np.ndarray) else value
        elif isinstance(column, _VectorColumn):
            record[name] = None  # reserves the column's position
    return record


class _ScratchColumn:
    """Binary cells that are appended to a scratch file, so that the column may exceed memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.sizes: dict[int, int] = {}

    def set_cell(self, row: int, content: Any) -> None:
        with self.path.open("ab") as file:
            self.sizes[row] = file.write(content)

    def to_array(self, row_count: int) -> pa.Array:
        sizes = np.full(row_count, -1, np.int64)
        sizes[list(self.sizes)] = list(self.sizes.values())
        offsets = np.concatenate([[0], np.cumsum(sizes.clip(min=0))])
        buffers = [pa.py_buffer(np.packbits(sizes >= 0, bitorder="little")), pa.py_buffer(offsets)]
        content = pa.memory_map(str(self.path)).read_buffer() if offsets[-1] else pa.py_buffer(b"")
        return pa.Array.from_buffers(pa.large_binary(), row_count, [*buffers, content])


class _VectorColumn(_ScratchColumn):
    """Vectors of floats, which would take several times longer to write and parse as JSON."""

    def set_cell(self, row: int, content: Any) -> None:
        if content.ndim != 1 or content.dtype.kind not in "iuf":
            raise ValueError(  # the caller adds the member's name
                f"expected a vector of floats as in earlier samples, not {content.dtype} of "
                f"shape {content.shape}"
            )
        super().set_cell(row, content.astype(np.float64).tobytes())

    def to_array(self, row_count: int) -> pa.Array:
        cells = super().to_array(row_count)
        _, offsets, content = cells.buffers()
        values = np.frombuffer(content, np.float64)
        starts = np.frombuffer(offsets, np.int64) // values.itemsize
        return pa.LargeListArray.from_arrays(starts, values, mask=cells.is_null())


def _create_column(first_value: Any, scratch_directory: Path) -> _ScratchColumn | None:
    if isinstance(first_value, bytes):
        return _ScratchColumn(make_scratch_path(scratch_directory))
    if isinstance(first_value, np.ndarray) and first_value.ndim == 1 and first_value.dtype.kind == "f":
        return _VectorColumn(make_scratch_path(scratch_directory))
    return None


def _iter_samples(path: Path, limits: Limits) -> Iterator[tuple[str, dict[str, bytes]]]:
    sample_key = None
    sample: dict[str, bytes] = {}
    finished_keys: set[str] = set()
    with closing(iter_tar_members(path)) as members:
        for member in members:
            if (parts := _split_member_name(member.name)) is None:
                continue
            key, name = parts[0], _get_column_name(parts[1])
            if key != sample_key:
                if key in finished_keys:
                    raise InputError(
                        f"the files of the sample {key!r} are not adjacent in the shard; create it with "
                        "tar --sort=name"
                    )
                if sample_key is not None:
                    yield sample_key, sample
                sample_key, sample = key, {}
                finished_keys.add(key)
            name = parts[1] if name in sample else name  # a second image, such as a mask
            if name in sample:
                raise InputError(f"the shard has two members named {member.name!r}")
            limits.check_limit("unpacked_bytes", member.byte_count)
            sample[name] = member.content.read()
    if sample_key is not None:
        yield sample_key, sample


def _split_member_name(member_name: str) -> tuple[str, str] | None:
    """Return the key, and the extension from the first dot of the file name. A hidden file has neither."""
    directory, slash, file_name = posixpath.normpath(member_name).rpartition("/")
    stem, _, extension = file_name.partition(".")
    return (directory + slash + stem, extension.lower()) if stem and extension else None


def _get_column_name(extension: str) -> str:
    prefix, dot, suffix = extension.rpartition(".")
    return f"{prefix}{dot}image" if f".{suffix}" in IMAGE_SUFFIXES else extension


def _decode_member(name: str, content: bytes) -> Any:
    extension = name.rpartition(".")[2]
    if extension == "npy":
        return np.load(io.BytesIO(content), allow_pickle=False)
    if extension in JSON_EXTENSIONS:
        return json.loads(content)
    return content.decode() if extension in TEXT_EXTENSIONS else content
