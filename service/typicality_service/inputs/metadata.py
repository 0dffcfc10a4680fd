"""The record of how an input was read, which an index stores as `info["input"]`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from typicality.index.info import InputInfo
from typicality.request.read_options import ReadOptions
from typicality_service.inputs.tables.spec import ColumnSpec

# Under version 1, which an index does not record, shards are in lexicographic order and splits are merged.
INPUT_VERSION = 2
LAYOUT_OPTIONS = ("encoding", "delimiter", "header", "skip", "footer")


@dataclass(frozen=True)
class ReadSettings:
    """The passed and inferred settings that new rows inherit. The field names are stored.

    Attributes:
        decimal: The decimal mark, if a subset of the rows could be ambiguous without it.
        date_formats: The strptime format of each date column that is not ISO 8601, by column name.
        labels: The name of the label column or array.
        has_class_codes: True if the labels are integers whose names the input declares.
        ids: The name of the id column or array.
        data: The name of the feature array, in a container of several arrays.
        delimiter: The delimiter of the file, if `decimal` is ",".
        layout: The options that were passed. Only those in `LAYOUT_OPTIONS` are stored.
    """

    decimal: Literal[".", ","] | None = None
    date_formats: Mapping[str, str] = field(default_factory=dict)
    labels: str | None = None
    has_class_codes: bool | None = None
    ids: str | None = None
    data: str | None = None
    delimiter: str | None = None
    layout: ReadOptions = field(default_factory=ReadOptions)

    def to_json(self) -> dict[str, Any]:
        """Return the stored form, which omits the fields that are None or empty."""
        return drop_empty(vars(self) | {"layout": get_layout_options(self.layout)})

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{**stored, "layout": ReadOptions(**stored.get("layout", {}))})


def describe_input(specs: Sequence[ColumnSpec] = (), settings: ReadSettings | None = None) -> InputInfo:
    """Serialize `specs` and `settings`."""
    info: InputInfo = {}
    if specs:
        info["fields"] = [spec.to_json() for spec in specs]
    if settings is not None:
        info["read"] = settings.to_json()
    info["encoders"] = sorted({spec.encoder for spec in specs if spec.encoder})
    return info


def parse_specs(info: InputInfo) -> list[ColumnSpec]:
    return [ColumnSpec.from_json(stored) for stored in info.get("fields", ())]


def get_layout_options(options: ReadOptions) -> dict[str, Any]:
    """Return the `LAYOUT_OPTIONS` of `options` that are not None."""
    return drop_empty({name: getattr(options, name) for name in LAYOUT_OPTIONS})


def drop_empty(values: Mapping[str, object]) -> dict[str, Any]:
    """Return the items whose value is not None or an empty container."""
    return {name: value for name, value in values.items() if value not in (None, [], {})}
