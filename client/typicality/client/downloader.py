"""Download indexes through the cache, and fall back to it while the service is unavailable."""

import io
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from typicality.client.cache import IndexCache
from typicality.client.transport import Transport
from typicality.core.hashing import digest_json
from typicality.core.types import Array
from typicality.errors import CorruptError, ServiceError
from typicality.index import Index
from typicality.request.backend import IndexRecord

# What an index is cached under: its name, its id, or the body of the request that built it.
type CacheAlias = str | dict[str, Any]


class Downloader:
    """`cache_scope` identifies the service and the project, since the same name may exist in others."""

    def __init__(self, transport: Transport, cache: IndexCache, cache_scope: str) -> None:
        self.transport = transport
        self.cache = cache
        self.cache_scope = cache_scope

    def is_cached(self, alias: CacheAlias) -> bool:
        return self.cache.lookup_path(self._make_cache_key(alias)) is not None

    def get_or_download(self, record: IndexRecord, aliases: list[CacheAlias]) -> Index:
        """Return the index that `record` describes, and cache it under its id and `aliases`."""
        index_id = record["id"]

        def download_index() -> Index:
            arrays = {
                name: self.download_array(f"/indexes/{index_id}/arrays/{name}") for name in record["arrays"]
            }
            index = Index(index_id, arrays, record["info"])
            if index.digest != record["digest"]:
                raise CorruptError(
                    f"the download of index {index_id} is corrupt: its arrays do not match its digest"
                )
            return index

        index_key = digest_json([index_id, record["digest"]])
        request_keys = [self._make_cache_key(alias) for alias in [*aliases, index_id]]
        return self.cache.get_or_download(index_key, request_keys, download_index)

    def load_cached_or_raise(self, alias: CacheAlias, error: ServiceError, note: str = "") -> Index:
        """Return the index cached under `alias` with a warning that ends in `note`, or raise `error`."""
        path = self.cache.lookup_path(self._make_cache_key(alias))
        if path is None:
            raise error
        message = f"{error}; using the cached copy that was last fetched{note}"
        warnings.warn(message, stacklevel=2, skip_file_prefixes=(str(Path(__file__).parent),))
        return Index.load(path)

    def download_array(self, path: str) -> Array:
        try:
            content = self.transport.send_request("GET", path).content
            return np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
        except ValueError as error:
            raise CorruptError(f"the download of {path} is corrupt: {error}") from error

    def _make_cache_key(self, alias: CacheAlias) -> str:
        return digest_json([self.cache_scope, alias])
