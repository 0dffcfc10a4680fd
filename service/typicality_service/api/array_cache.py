"""An LRU cache of stored arrays, and .npy responses from it."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from cachetools import LRUCache
from fastapi import Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from typicality.core.arrays import iter_npy_bytes
from typicality.core.types import Array
from typicality.errors import NotFoundError
from typicality_service.store.array_store import ArrayStore, Manifest

CAPACITY_BYTES = 2**30
MAX_CHUNKS_PER_LOOP_ITERATION = 4
NPY_RESPONSES: dict[int | str, dict[str, Any]] = {200: {"content": {"application/octet-stream": {}}}, 304: {}}


class ArrayCache:
    """Caches arrays by digest, so that all clients of one index share one read of the store."""

    def __init__(self) -> None:
        self._arrays: LRUCache[str, Array] = LRUCache(CAPACITY_BYTES, lambda array: array.nbytes)
        self._pending_reads: dict[str, asyncio.Future[Array]] = {}
        # Bounds the work per event loop iteration, so that concurrent downloads do not delay other requests.
        self._send_semaphore = asyncio.Semaphore(MAX_CHUNKS_PER_LOOP_ITERATION)

    async def get_array(self, array_store: ArrayStore, manifest: Manifest, name: str) -> Array:
        digest = _get_digest(manifest, name)
        if digest in self._arrays:
            return self._arrays[digest]
        key = f"{manifest['group']}/{name}"
        if key not in self._pending_reads:
            read = asyncio.ensure_future(run_in_threadpool(array_store.read_array, manifest, name))
            read.add_done_callback(lambda _: self._pending_reads.pop(key))
            self._pending_reads[key] = read
        array = await asyncio.shield(self._pending_reads[key])
        if array.nbytes <= CAPACITY_BYTES:
            self._arrays[digest] = array
        return array

    async def make_response(
        self, request: Request, array_store: ArrayStore, manifest: Manifest, name: str
    ) -> Response:
        """Stream the array as a .npy file, or return 304 if If-None-Match contains its digest."""
        etag = f'"{_get_digest(manifest, name)}"'
        headers = {"ETag": etag, "Cache-Control": "private, no-cache"}
        if etag in request.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=headers)
        array = await self.get_array(array_store, manifest, name)
        chunks = iter_npy_bytes(array.dtype, array.shape, [array])
        npy_header = next(chunks)

        async def iter_body() -> AsyncIterator[bytes]:
            yield npy_header
            for chunk in chunks:
                async with self._send_semaphore:
                    await asyncio.sleep(0)
                yield chunk

        headers["Content-Length"] = str(len(npy_header) + array.nbytes)
        return StreamingResponse(iter_body(), headers=headers, media_type="application/octet-stream")


def _get_digest(manifest: Manifest, name: str) -> str:
    if name not in manifest["arrays"]:
        raise NotFoundError(f"there is no array {name!r}; available arrays: {', '.join(manifest['arrays'])}")
    return str(manifest["arrays"][name]["digest"])
