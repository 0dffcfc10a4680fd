"""Serialization of a request's arrays, files and directories as uploads."""

import hashlib
import json
import tarfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from typicality.core.arrays import CHUNK_BYTES, ChunkedArray, iter_npy_bytes
from typicality.core.hashing import to_canonical_layout
from typicality.core.label_arrays import wrap_missing_floats
from typicality.core.multipart import MAX_PART_COUNT, PartManifest, compute_multipart_id
from typicality.core.strings import WIRE_DTYPE, pack_terminated
from typicality.core.types import Array
from typicality.errors import InputError, TooLargeError
from typicality.request.build_request import SOURCE_FIELDS, BuildRequest
from typicality.request.files import FILE_ORDER_MEMBER, FileList, list_directory, select_files
from typicality.request.formats import detect_format, is_zarr

# Enters the id of every larger upload. The web page uses the same value, so that their ids are equal.
PART_BYTES = 2**25


class Upload:
    """A content-addressed byte stream: an array as .npy, several files as .tar, or a file unchanged.

    Attributes:
        iter_chunks: Returns a new iterator over the bytes on each call.
        manifest: The format, the size and the digest of each part.
        is_multipart: Whether there is more than one part. A single part is sent in a single request.
        id: The id that the service will assign.
    """

    def __init__(self, source: ChunkedArray | Array | Path | FileList) -> None:
        self.iter_chunks: Callable[[], Iterator[bytes]]
        if not isinstance(source, Path | FileList):
            format = "npy"
            self.iter_chunks = partial(_iter_array_chunks, source)
        elif isinstance(source, FileList) or source.is_dir():
            format = "tar"
            self.iter_chunks = partial(_iter_tar_chunks, _list_members(source))
        else:
            format = detect_format(source)
            self.iter_chunks = partial(_iter_file_chunks, source)
        self.manifest = PartManifest(format=format, size=0, part_size=PART_BYTES, parts=[])
        for part in self.iter_parts():
            if len(self.manifest["parts"]) == MAX_PART_COUNT:
                raise TooLargeError(
                    f"an upload may have at most {MAX_PART_COUNT * PART_BYTES:,} bytes; "
                    "pass a file:// or s3:// URL that the service can read instead"
                )
            hasher = hashlib.sha256()
            for chunk in part:
                hasher.update(chunk)
                self.manifest["size"] += len(chunk)
            self.manifest["parts"].append(hasher.hexdigest())
        self.is_multipart = len(self.manifest["parts"]) > 1
        if self.is_multipart:
            self.id = compute_multipart_id(self.manifest)
        else:
            self.id = f"{self.manifest['parts'][0]}.{format}"

    def iter_parts(self) -> Iterator[list[bytes]]:
        """Yield the chunks of each part. An empty stream has one empty part."""
        return _split_into_parts(self.iter_chunks(), self.manifest["part_size"])


class EncodedRequest(NamedTuple):
    """The body of POST /builds, and the uploads that it refers to."""

    body: dict[str, Any]
    uploads: list[Upload]


def encode_request(request: BuildRequest) -> EncodedRequest:
    """Serialize `request`, with each array and path replaced by the id of its upload."""
    if request.encoder_function is not None:
        raise InputError("a service cannot call an encoder function: apply it first, and pass the vectors")
    sources = {name: getattr(request, name) for name in SOURCE_FIELDS}
    uploads = {name: Upload(value) for name, value in sources.items() if not isinstance(value, str | None)}
    upload_ids: dict[str, Any] = {name: upload.id for name, upload in uploads.items()}
    body = replace(request, **upload_ids).to_json()
    # The body is also the key of a cached index, which must stay valid when a new option is added.
    body["read"] = {name: value for name, value in body["read"].items() if value is not None}
    if request.params.task == "auto":
        del body["params"]["task"]
    for name in ("warnings", "label_field"):
        if not body[name]:
            del body[name]
    return EncodedRequest(body, list(uploads.values()))


def _split_into_parts(chunks: Iterable[bytes], part_size: int) -> Iterator[list[bytes]]:
    part: list[bytes] = []
    free_bytes = part_size
    for chunk in chunks:
        while len(chunk) > free_bytes:
            yield [*part, chunk[:free_bytes]]
            chunk = chunk[free_bytes:]
            part = []
            free_bytes = part_size
        part.append(chunk)
        free_bytes -= len(chunk)
    yield part


def _iter_array_chunks(source: ChunkedArray | Array) -> Iterator[bytes]:
    if isinstance(source, ChunkedArray):
        return iter_npy_bytes(source.dtype, source.shape, map(source.read, source.get_chunk_slices()))
    array = wrap_missing_floats(to_canonical_layout(source))
    if array.dtype == object:
        array = pack_terminated(array, "surrogatepass").view(WIRE_DTYPE)
    return iter_npy_bytes(array.dtype, array.shape, [array])


def _iter_file_chunks(path: str | Path) -> Iterator[bytes]:
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            yield from iter(partial(file.read, CHUNK_BYTES), b"")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def _list_members(source: Path | FileList) -> list[tuple[str, Path | bytes]]:
    """Return the name and the file or content of each member of the archive of `source`.

    Only the files that a reader uses are included, since others may be private. An image that is left out
    is an empty member, so that the service reports it.
    """
    files = list_directory(source) if isinstance(source, Path) else source
    if isinstance(source, Path) and is_zarr(source):
        return [(path, source / path) for path in sorted(files.paths)]
    selection = select_files(files)
    members: list[tuple[str, Path | bytes]] = [(path, files.root / path) for path in selection.paths]
    members += [(path, b"") for path in selection.skipped_images]
    if files.is_explicit:
        members.insert(0, (FILE_ORDER_MEMBER, json.dumps(files.paths).encode()))
    return members


def _iter_tar_chunks(members: list[tuple[str, Path | bytes]]) -> Iterator[bytes]:
    """Yield a tar archive without timestamps or owners, so that its hash is the same on every machine."""
    buffer = bytearray()
    for name, content in members:
        member = tarfile.TarInfo(f"data/{name}")
        if isinstance(content, bytes):
            member.size = len(content)
        elif content.exists():  # for a broken symbolic link, `_iter_file_chunks` raises the InputError
            member.size = content.stat().st_size
        chunks = [content] if isinstance(content, bytes) else _iter_file_chunks(content)
        for chunk in chain([member.tobuf()], chunks, [bytes(-member.size % tarfile.BLOCKSIZE)]):
            buffer += chunk
            if len(buffer) >= CHUNK_BYTES:
                yield bytes(buffer)
                buffer.clear()
    yield bytes(buffer) + bytes(2 * tarfile.BLOCKSIZE)  # two empty blocks end an archive
