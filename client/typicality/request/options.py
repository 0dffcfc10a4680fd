"""The keyword arguments of `build`, `extend` and `place`, declared for editors and type checkers.

`BuildParams` and `ReadOptions` hold the defaults, and validate and document the values.
"""

from collections.abc import Callable, Iterable
from os import PathLike
from typing import Any, Literal, TypedDict

from numpy.typing import ArrayLike

# One value per row, the path of a .npy file of them, or the name or position of their column.
PerRowValues = ArrayLike | PathLike[str] | None
# One or several columns, each given by its name or position.
ColumnSelection = str | int | Iterable[str | int] | None


class PlaceOptions(TypedDict, total=False):
    """The keyword arguments of `place`: `ids`, and the fields of `ReadOptions`."""

    ids: PerRowValues
    columns: ColumnSelection
    exclude: ColumnSelection
    categories: ColumnSelection
    text: ColumnSelection
    encoder: str | Callable[[list[Any]], Any] | None
    decimal: Literal[".", ","] | None
    encoding: str | None
    delimiter: str | None
    header: bool | None
    skip: int | None
    date_format: str | None
    footer: int | None
    skip_corrupt: bool | None


class ExtendOptions(PlaceOptions, total=False):
    """The keyword arguments of `extend`: those of `place`, `name` and `overwrite`."""

    name: str | None
    overwrite: bool


class BuildOptions(ExtendOptions, total=False):
    """The keyword arguments of `build`: those of `extend`, and the fields of `BuildParams`."""

    embedding: Literal["tsne", "opentsne", "umap", "none"]
    density: Literal["kde", "knn"]
    gamma: float
    per_class: bool
    perplexity: float
    bandwidth: float | None
    metric: Literal["euclidean", "cosine"]
    scale: Literal["auto", "standard", "none"]
    quality: Literal["standard", "fast"]
    device: Literal["auto", "cpu", "cuda"]
    seed: int
    task: Literal["auto", "classification", "regression", "multilabel"]
