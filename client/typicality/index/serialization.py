"""The file format of a saved index: an uncompressed .npz archive of its arrays and a JSON header."""

import errno
import json
import os
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from typicality.core.filesystem import atomic_write
from typicality.core.hashing import digest_arrays
from typicality.core.types import Array
from typicality.errors import CorruptError, InputError, NotFoundError
from typicality.index.info import IndexInfo

FILE_FORMAT = 1


class SavedIndex(NamedTuple):
    """The contents of an index file."""

    id: str
    digest: str
    info: IndexInfo
    arrays: dict[str, Array]


def write_index_file(path: str | os.PathLike[str], saved: SavedIndex) -> None:
    header = {"format": FILE_FORMAT, "id": saved.id, "digest": saved.digest, "info": saved.info}
    members: dict[str, Any] = {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)}
    with atomic_write(path) as file:
        np.savez(file, allow_pickle=False, **members | saved.arrays)


def read_index_file(path: str | os.PathLike[str]) -> SavedIndex:
    """Read an index file, and verify its arrays against its digest."""
    try:
        file = Path(path).expanduser().open("rb")
    except OSError as error:
        raise NotFoundError(f"cannot open the index {path}: {error.strerror}") from error
    try:
        with file, np.lib.npyio.NpzFile(file) as archive:
            arrays = dict(archive)
        header = json.loads(arrays.pop("header").tobytes())
        version = header["format"]
        if version == FILE_FORMAT:
            info = cast(IndexInfo, dict(header["info"]))
            saved = SavedIndex(header["id"], header["digest"], info, arrays)
    except MemoryError:
        raise
    except Exception as error:  # zipfile, zlib, numpy and json each raise their own exception types
        # zipfile wraps some I/O errors. EINVAL comes from a seek to a corrupt offset.
        for cause in (error, error.__context__):
            if isinstance(cause, OSError) and cause.errno not in (None, errno.EINVAL):
                raise InputError(f"cannot read the index {path}: {cause.strerror}") from error
        raise CorruptError(f"{path} is not a saved index, or is corrupt: {error}") from error
    if version != FILE_FORMAT:
        raise CorruptError(f"{path} has format {version}; upgrade typicality to read it")
    if digest_arrays(arrays) != saved.digest:
        raise CorruptError(f"{path} is corrupt: its arrays do not match their digest")
    return saved
