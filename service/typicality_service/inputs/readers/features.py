"""The feature types that Hugging Face `datasets` records in the metadata of an Arrow schema."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from typicality_service.inputs.errors import translate_read_errors

LIST_TYPES = ("List", "LargeList", "Sequence")


class Feature(NamedTuple):
    """The type of a column or of its list items, such as "Audio". A "ClassLabel" has `class_names`."""

    type_name: str
    class_names: list[str] | None = None


def read_features(schema: pa.Schema) -> dict[str, Feature]:
    """Return the declared types by column name, where a struct's fields are `struct.field`."""
    metadata = (schema.metadata or {}).get(b"huggingface", "{}")
    with translate_read_errors("the Hugging Face metadata"):
        features = json.loads(metadata).get("info", {}).get("features") or {}
        return dict(leaf for name, feature in features.items() for leaf in _iter_leaves(name, feature))


def find_feature(features: dict[str, Feature], name: str) -> Feature | None:
    """Return the type of the column `name`, or of the struct that it is a field of."""
    while name and name not in features:
        name = name.rpartition(".")[0]
    return features.get(name)


def _iter_leaves(name: str, feature: Any) -> Iterator[tuple[str, Feature]]:
    if isinstance(feature, list):
        yield from _iter_leaves(name, feature[0])
    elif not isinstance(type_name := feature.get("_type"), str):
        for field, child in feature.items():
            yield from _iter_leaves(f"{name}.{field}", child)
    elif type_name in LIST_TYPES:
        yield from _iter_leaves(name, feature["feature"])
    else:
        names = feature.get("names") if type_name == "ClassLabel" else None
        yield name, Feature(type_name, list(map(str, names)) if names else None)
