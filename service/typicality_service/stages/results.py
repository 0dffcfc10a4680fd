"""The result types of the stages, and the names under which their arrays are stored.

A row is a row of the input. A point is a distinct row after scaling and projection. A node is a point in
the neighbour graph's order, in which the landmarks come first. Without subsampling, every node is a landmark.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple, NotRequired, TypedDict

from typicality_service.kernels.base import Tensor

# Field name to stored name, where they differ. The stored names are part of the store's format.
STORED_NAMES = {
    "row_to_point": "point",
    "center": "centre",
    "indices": "neighbours",
    "squared_distances": "distances",
    "landmark_indices": "links",
    "landmark_squared_distances": "lengths",
    "row_to_node": "node",
    "row_neighbour_indices": "near",
    "row_neighbour_distances": "gaps",
}


class Projection(NamedTuple):
    """The fitted transform from rows to points. See `Scaling` for the first three fields."""

    center: Tensor
    factor: Tensor
    shift: Tensor
    axes: Tensor  # shape (feature_count, point_width), or (0, 0) without PCA


class ReduceArrays(NamedTuple):
    """The points, in order of their first row, followed by the fields of their `Projection`."""

    points: Tensor
    hashes: Tensor  # one per point
    row_to_point: Tensor
    center: Tensor
    factor: Tensor
    shift: Tensor
    axes: Tensor

    @property
    def projection(self) -> Projection:
        return Projection(self.center, self.factor, self.shift, self.axes)


class NeighbourArrays(NamedTuple):
    """The neighbour graph of the nodes, and the per-row arrays derived from it."""

    # The k nearest landmarks of each landmark.
    indices: Tensor
    squared_distances: Tensor
    # The nearest landmarks of each node that is not a landmark.
    landmark_indices: Tensor
    landmark_squared_distances: Tensor
    row_to_node: Tensor
    closeness: Tensor  # one per row
    # The nearest rows of each row. The distances are not squared, and are divided by the distance scale.
    row_neighbour_indices: Tensor
    row_neighbour_distances: Tensor


class EmbedArrays(NamedTuple):
    embedding: Tensor  # shape (row_count, 2)


class DensityArrays(NamedTuple):
    density: Tensor  # one per row


class OrderArrays(NamedTuple):
    order: Tensor  # a permutation of the rows
    leverage: Tensor  # one per row


type StageArrays = ReduceArrays | NeighbourArrays | EmbedArrays | DensityArrays | OrderArrays


# The keys of the metadata are public and stored, in `Index.info["stages"]`.
class ReduceMetadata(TypedDict):
    scale: str  # "standard" or "none"
    columns: int  # the width of a point
    distinct: int  # the number of points


class SearchMetadata(TypedDict):
    search: Literal["exact", "ivf"]
    lists: NotRequired[int]
    probes: NotRequired[int]
    recall: float  # estimated on a sample of the queries


class NeighbourMetadata(SearchMetadata):
    k: int
    landmarks: int
    outer: NotRequired[SearchMetadata]  # the search for the nodes that are not landmarks
    usual_reach: float  # the distance scale; see `compute_distance_scale`


class EmbedMetadata(TypedDict, total=False):
    """Empty if no optimization ran."""

    kl: float
    neighbours_kept: float


class DensityMetadata(TypedDict):
    bandwidth: float


def get_stored_name(field: str) -> str:
    return STORED_NAMES.get(field, field)


def to_stored_arrays(arrays: StageArrays) -> dict[str, Tensor]:
    return {get_stored_name(field): array for field, array in arrays._asdict().items()}


def from_stored_arrays[Arrays: StageArrays](
    arrays_type: type[Arrays], stored: Mapping[str, Tensor]
) -> Arrays:
    return arrays_type(*(stored[get_stored_name(field)] for field in arrays_type._fields))
