"""The name of the file that each index was built from, which the web page records and lists.

The name is an attribute of the index's zarr group. It is outside the manifest and the digest, and is deleted
with the index.
"""

from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query

from typicality.errors import CorruptError, NotFoundError
from typicality_service.api.dependencies import IndexManifest, ProjectStore
from typicality_service.store.array_store import Manifest
from typicality_service.store.store import Store

router = APIRouter(tags=["indexes"])
MAX_FILE_NAME_LENGTH = 255


@router.get("/file-names")
def list_file_names(store: ProjectStore) -> dict[str, str]:
    """Return the file name of each index that has one, by index id."""
    file_names = {}
    for index_id in store.object_store.list_names(store.indexes.prefix):
        with suppress(CorruptError, NotFoundError):
            key = _get_group_metadata_key(store, store.load_manifest(index_id))
            if metadata := store.object_store.read_json(key):
                file_names[index_id] = metadata.get("attributes", {}).get("file_name")
    return {index_id: name for index_id, name in file_names.items() if name}


@router.put("/indexes/{reference}/file-name", status_code=204)
def set_file_name(
    store: ProjectStore,
    manifest: IndexManifest,
    name: Annotated[str, Query(min_length=1, max_length=MAX_FILE_NAME_LENGTH)],
) -> None:
    """Record the name of the file that the index was built from."""
    metadata = {"zarr_format": 3, "node_type": "group", "attributes": {"file_name": name}}
    store.object_store.write_json(_get_group_metadata_key(store, manifest), metadata)


def _get_group_metadata_key(store: Store, manifest: Manifest) -> str:
    return f"{store.indexes.prefix}/{manifest['group']}/zarr.json"
