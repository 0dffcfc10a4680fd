"""Index names: mutable references to immutable indexes."""

import re
import time
from typing import NotRequired, TypedDict

from typicality.core.validation import ID_PATTERN, check_name, check_reference
from typicality.errors import ConflictError, NotFoundError
from typicality.index import Index
from typicality_service.store.backends.base import ObjectStore
from typicality_service.store.keys import get_record_key


class NameRecord(TypedDict):
    """The stored record of one name.

    Attributes:
        index: The id of the index that the name refers to.
        data: The digest of that index's data.
        turn: The sequence number of the request that set the name.
    """

    name: str
    index: str
    data: str
    turn: NotRequired[int]


class NameStore:
    """The index names of one project."""

    def __init__(self, object_store: ObjectStore, prefix: str) -> None:
        self.object_store = object_store
        self.prefix = prefix

    def resolve_reference(self, reference: str) -> str:
        """Return the index id for `reference`, a name or an id. The index itself may not exist."""
        if re.fullmatch(ID_PATTERN, check_reference(reference)):
            return reference
        record: NameRecord | None = self.object_store.read_json(self._get_key(reference))
        if not record:
            raise NotFoundError(f"there is no index {reference!r}")
        return record["index"]

    def list_names(self) -> list[str]:
        """Return all names, including those whose record is corrupt."""
        return self.object_store.list_names(self.prefix)

    def get_name_targets(self) -> dict[str, str]:
        """Return the index id of each name whose record is valid."""
        records = map(self._read_record, self.list_names())
        return {record["name"]: record["index"] for record in records if record}

    def check_name_available(self, name: str, data_digest: str) -> None:
        """Raise ConflictError if `name` refers to an index of other data than `data_digest`."""
        record = self._read_record(name)
        if record and record["data"] != data_digest:
            raise ConflictError(f"the name {name!r} refers to other data; pass overwrite to reassign it")

    def next_sequence_number(self, name: str) -> int:
        """Return a sequence number for `name` that exceeds the stored one, even under clock skew."""
        return max(time.time_ns() // 1000, self._read_sequence_number(name) + 1)

    def set_name(self, index: Index, name: str, sequence_number: int, *, overwrite: bool) -> None:
        """Make `name` refer to `index`, unless a request with a higher sequence number has set it."""
        key = self._get_key(name)
        record = NameRecord(name=name, index=index.id, data=index.info["data"], turn=sequence_number)
        if not overwrite:
            if self.object_store.write_json(key, record, replace=False):
                return
            self.check_name_available(name, record["data"])
        if sequence_number >= self._read_sequence_number(name):
            self.object_store.write_json(key, record)

    def delete_names(self, *names: str) -> None:
        self.object_store.delete(*map(self._get_key, names))

    def _read_record(self, name: str) -> NameRecord | None:
        record: NameRecord | None = self.object_store.read_if_valid(self._get_key(name))
        return record

    def _read_sequence_number(self, name: str) -> int:
        record = self._read_record(name)
        return record.get("turn", 0) if record else 0

    def _get_key(self, name: str) -> str:
        return get_record_key(self.prefix, check_name(name))
