"""The zarr store through which arrays are written to S3."""

import asyncio
from collections.abc import Callable
from typing import Any, NoReturn

from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, Store


class ZarrWriter(Store):
    """Has what `zarr.create_array` needs, given functions that read and write the object at a key.

    zarr's own `ObjectStore` would need one client for each prefix, and would bypass the retries.
    """

    supports_writes = True
    supports_deletes = False
    supports_listing = False

    def __init__(self, read: Callable[[str], bytes | None], write: Callable[[str, bytes], object]) -> None:
        super().__init__()
        self._read = read
        self._write = write

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        if byte_range is not None:
            self._reject_call()
        content = await asyncio.to_thread(self._read, key)
        return None if content is None else prototype.buffer.from_bytes(content)

    async def exists(self, key: str) -> bool:
        return await asyncio.to_thread(self._read, key) is not None

    async def set(self, key: str, value: Buffer) -> None:
        await asyncio.to_thread(lambda: self._write(key, value.to_bytes()))

    def _reject_call(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("ZarrWriter only reads and writes whole objects")

    get_partial_values = delete = list = list_prefix = list_dir = _reject_call
