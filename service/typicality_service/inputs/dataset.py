"""The input of a build: feature rows, with their labels, ids and metadata."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self, cast

import numpy as np

from typicality.core.arrays import ChunkedArray
from typicality.core.hashing import digest_array, digest_json
from typicality.core.types import Array
from typicality.index.info import InputInfo
from typicality_service.inputs.metadata import drop_empty, parse_specs
from typicality_service.inputs.thumbnails import compute_thumbnails, is_image_shape
from typicality_service.stage_cache import Stage, StageContext


@dataclass
class Dataset:
    """Feature rows whose values are all finite.

    Attributes:
        unscaled_column_mask: The columns to leave unscaled, if the input determines them. See `fit_scaling`.
        metadata: How the input was read. It is part of the index id, but of no stage key.
        pinned_stage_keys: The keys of the cached stages that the index needs after the build, by role.
        text_hashes: For a table with several text columns, a hash per row and column.
        text_signatures: For a table with text, the signatures by which duplicates are confirmed.
        class_names: The names that the input declares for its integer `labels`.
    """

    rows: ChunkedArray
    labels: Array | None = None
    ids: Array | None = None
    unscaled_column_mask: Array | None = None
    metadata: InputInfo = field(default_factory=InputInfo)
    pinned_stage_keys: dict[str, str] = field(default_factory=dict)
    text_hashes: Array | None = None
    class_names: list[str] | None = None
    text_signatures: Array | None = None

    def __post_init__(self) -> None:
        if self.unscaled_column_mask is None and len(self.rows.shape) > 2:
            self.unscaled_column_mask = np.ones(self.rows.feature_count, bool)

    @classmethod
    def from_encoded(
        cls, rows: ChunkedArray, metadata: InputInfo, labels: Array | None = None, ids: Array | None = None
    ) -> Self:
        """Wrap an encoder's output, whose columns share one scale and so are all left unscaled."""
        return cls(rows, labels, ids, np.ones(rows.feature_count, bool), metadata)

    @cached_property
    def features_digest(self) -> str:
        return digest_json([self.rows.digest, _digest_optional_array(self.unscaled_column_mask)])

    @cached_property
    def digest(self) -> str:
        """The digest of the content, which is independent of the file format and the column names."""
        key_digests = [_digest_optional_array(self.labels), _digest_optional_array(self.ids)]
        encodings = [
            [position, spec.levels, spec.missing]
            for position, spec in enumerate(parse_specs(self.metadata))
            if spec.levels is not None or spec.missing
        ]
        return digest_json([self.features_digest, key_digests, encodings])

    def add_warnings(self, messages: Sequence[str]) -> None:
        if messages:
            self.metadata["warnings"] = [*self.metadata.get("warnings", ()), *messages]

    def inherit_metadata(self, base_metadata: InputInfo) -> None:
        """Merge `base_metadata` into `metadata`, so that an extension reads new rows as its base does."""
        settings = self.metadata.get("read", {}) | base_metadata.get("read", {})
        own_metadata = drop_empty({**self.metadata, "read": settings})
        self.metadata = cast(InputInfo, {**base_metadata, **own_metadata})

    def store_thumbnails(self, stage_context: StageContext) -> dict[str, str]:
        """Store thumbnails if the rows are images without a preview, and return all the keys to pin."""
        if "preview" in self.pinned_stage_keys or not is_image_shape(self.rows.shape[1:]):
            return self.pinned_stage_keys
        stage = Stage(
            stage_context,
            "preview",
            [self.rows.digest],
            lambda _: ({"preview": compute_thumbnails(self.rows)}, {}),
        )
        stage.get_metadata()  # runs the stage, unless it is cached
        return self.pinned_stage_keys | {"preview": stage.key}


def _digest_optional_array(array: Array | None) -> str | bool:
    return True if array is None else digest_array(array)
