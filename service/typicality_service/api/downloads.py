"""Responses that are files: a table as CSV or Parquet, or a computed array as .npy."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

from fastapi import Response
from fastapi.responses import StreamingResponse

from typicality.core.arrays import CHUNK_BYTES, iter_npy_bytes
from typicality.core.types import Array
from typicality.index.export import WRITERS
from typicality_service.store.store import Store

TableFormat = Literal["csv", "parquet"]
MEDIA_TYPES = {"csv": "text/csv", "parquet": "application/vnd.apache.parquet"}
TABLE_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"content": {media_type: {} for media_type in MEDIA_TYPES.values()}}
}


def make_table_response(store: Store, columns: dict[str, Array], stem: str, format: TableFormat) -> Response:
    with store.object_store.temporary_path() as path, store.object_store.translate_storage_errors():
        file = path.open("w+b")  # the open file stays readable after the path is deleted
        WRITERS[format](columns, file)
        file.seek(0)

    def iter_chunks() -> Iterator[bytes]:
        with file:
            yield from iter(partial(file.read, CHUNK_BYTES), b"")

    headers = {"Content-Disposition": f'attachment; filename="{stem}.{format}"'}
    return StreamingResponse(iter_chunks(), headers=headers, media_type=MEDIA_TYPES[format])


def make_npy_response(array: Array) -> Response:
    content = b"".join(iter_npy_bytes(array.dtype, array.shape, [array]))
    return Response(content, media_type="application/octet-stream")
