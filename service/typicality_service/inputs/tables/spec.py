"""The fitted encoding of one column."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

type ColumnKind = Literal["number", "time", "category", "vector", "text", "image", "sparse"]


@dataclass(frozen=True)
class ColumnSpec:
    """How a table column, or a whole array, is mapped to features.

    An unfitted spec has only `name` and `kind`. Fitting returns a copy with the fields of that kind set, and
    keeps those that are already set. New rows start from the base index's spec, so they get the same
    encoding, and only `missing` and `truncated` are counted again.

    The field names are stored in `info["input"]["fields"]`, and are part of the index id.

    Attributes:
        name: The column name.
        kind: Selects the encoding.
        missing: The number of missing cells. For a vector, NaN elements count too.
        fill: The value that replaces missing ones: a number's median, or a vector's elementwise mean.
        levels: The categories that are one-hot encoded, most frequent first. "" is the missing category.
        encoder: The name of a text or image encoder.
        revision: The revision of a pretrained `encoder`.
        precision: "int8" or "float16", if a pretrained `encoder` does not run in its weights' own dtype.
        truncated: The number of texts that reach the token limit of `encoder`.
        model: The key of the stage that stores a fitted TF-IDF or sparse projection.
        shape: The height and width of an image's thumbnail.
        input_size: The side of the model's square input, if timm's preprocessing is not used.
        decoder: The version of the conversion of images to 8 bits.
        corrupt_rows: The rows of the index whose images cannot be read, and have placeholders.
        channels: The number of color channels, for the "pixels" encoder.
        width: The number of columns of a sparse matrix.
        weight: The factor applied to a text, image or vector column that is not the table's only column.
    """

    name: str
    kind: ColumnKind
    missing: int | None = None
    fill: float | tuple[float, ...] | None = None
    levels: tuple[str, ...] | None = None
    encoder: str | None = None
    revision: str | None = None
    precision: Literal["int8", "float16"] | None = None
    truncated: int | None = None
    model: str | None = None
    shape: tuple[int, int] | None = None
    input_size: int | None = None
    decoder: int | None = None
    corrupt_rows: tuple[int, ...] | None = None
    channels: int | None = None
    width: int | None = None
    weight: float | None = None

    def to_json(self) -> dict[str, Any]:
        """Return the stored form, which omits the fields that are None."""
        return {
            name: list(value) if isinstance(value, tuple) else value
            for name, value in vars(self).items()
            if value is not None
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        fields: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value for name, value in stored.items()
        }
        return cls(**fields)
