"""The interface between the stages and a device."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Protocol

from typicality.core.arrays import ChunkedArray
from typicality.core.types import Array
from typicality.request.build_params import BuildParams
from typicality_service.kernels.mesh import Mesh

# The number of points that a standard-quality embedding is fitted on, if there are too many to fit all.
# The positions of the others are interpolated.
CPU_LANDMARKS = 500_000
GPU_LANDMARKS = 1_000_000

# A numpy array or a torch tensor, on the device. Stages use only the operations that both support.
Tensor = Any

# Returns one chunk of rows, on the device.
type ChunkReader = Callable[[], Tensor]
# Returns the repulsive potential on a mesh, and the scalar that converts its gradient to a force.
type RepulsionFunction = Callable[[], tuple[Tensor, Tensor]]
type Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]
# Like `Map`, but divides the items between other machines and the local `Map` that it receives first.
type DistributedMap = Callable[[Map, Callable[[Any], Any], Iterable[Any]], Iterator[Any]]


def count_fitted_points(point_count: int, params: BuildParams, landmark_count: int) -> int:
    """Return the number of points that the embedding is fitted on.

    Subsampling changes the high-density subset H, so all points are fitted up to twice `landmark_count`.
    """
    if params.quality == "fast":
        landmark_count //= 2
    return landmark_count if point_count > 2 * landmark_count else point_count


class Scaling(NamedTuple):
    """Maps a row to `(row - center) * factor`. If `normalize`, then to unit norm, minus `shift`."""

    center: Tensor
    factor: Tensor
    normalize: bool
    shift: Tensor


class InvertedLists(NamedTuple):
    """List i has the center `centers[i]`, and holds `points[offsets[i]:offsets[i + 1]]`."""

    points: Tensor
    offsets: Tensor
    centers: Tensor


class Affinities(NamedTuple):
    """A symmetric sparse matrix in CSR format, scaled so that its mean row sum is 1."""

    offsets: Tensor
    columns: Tensor
    weights: Tensor


class OptimizerState(NamedTuple):
    """The state of the t-SNE optimizer: three float32 arrays of shape (point_count, 2)."""

    positions: Tensor
    velocity: Tensor
    gains: Tensor


class StepSettings(NamedTuple):
    """The hyperparameters of one t-SNE iteration."""

    exaggeration: float
    learning_rate: float
    momentum: float
    max_displacement: float


class SearchFunction(Protocol):
    def __call__(self, queries: Tensor, k: int, probe_count: int) -> tuple[Tensor, Tensor]:
        """Like `Kernels.search_exact`, but scans only about `probe_count` lists near each query."""


class Kernels(ABC):
    """The operations of one device. Squared distances are Euclidean, in float32."""

    name: str  # part of every cache key, because results differ between backends
    device: Any
    xp: Any  # numpy or torch
    fft: Any  # scipy.fft or torch.fft
    block_size: int  # rows per task
    search_block_size: int  # queries per task
    max_exact_points: int  # up to this many points, exact search is faster than inverted lists
    landmark_count: int

    @abstractmethod
    def map[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        """Like the built-in `map`, but may run in parallel."""

    def map_distributed[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[Result]:
        """Like `map`, but may run on other machines. `function` and `items` must be picklable."""
        return self.map(function, items)

    @abstractmethod
    def to_device(self, array: Array | Tensor) -> Tensor:
        """Return `array` as a contiguous array on the device."""

    @abstractmethod
    def to_host(self, tensor: Array | Tensor) -> Array:
        """Return `tensor` as a numpy array."""

    @abstractmethod
    def make_chunk_readers(self, rows: ChunkedArray) -> list[ChunkReader]:
        """Return one reader per chunk of `rows`. Each may be called any number of times."""

    @abstractmethod
    def scale_rows(self, raw_rows: Tensor, scaling: Scaling, max_norm: float) -> Tensor:
        """Apply `scaling` in float64, clip each row's norm to `max_norm`, and round to float32."""

    @abstractmethod
    def hash_rows(self, rows: Tensor) -> Tensor:
        """Return a 64-bit hash of each float32 row."""

    @abstractmethod
    def search_exact(self, points: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Return the indices and squared distances of each query's `k` nearest points, nearest first."""

    @abstractmethod
    def fit_kmeans(self, sample: Tensor, center_count: int, iteration_count: int) -> Tensor:
        """Return k-means centers, initialized with the first `center_count` rows of `sample`."""

    @abstractmethod
    def assign_to_centers(self, points: Tensor, centers: Tensor) -> Tensor:
        """Return the index of each point's nearest center."""

    @abstractmethod
    def create_searcher(self, lists: InvertedLists) -> SearchFunction:
        """Convert `lists` to the device's search layout."""

    @abstractmethod
    def sort_by_splits(self, points: Tensor, permutation: Tensor) -> Tensor:
        """Rearrange a random `permutation` of the points into the leaf order of a tree of 2-means splits."""

    @abstractmethod
    def calibrate_affinities(self, squared_distances: Tensor, perplexity: float) -> Tensor:
        """Return each row's Gaussian distribution over its neighbours, with the given `perplexity`."""

    @abstractmethod
    def symmetrize_affinities(self, indices: Tensor, weights: Tensor, min_weight: float) -> Affinities:
        """Drop the `weights` below `min_weight`, normalize each row's sum, and average with the transpose."""

    @abstractmethod
    def scatter_to_mesh(self, points: Tensor, masses: Tensor | None, mesh: Mesh) -> Tensor:
        """Distribute each point's mass, or 1 if `masses` is None, over the nearby mesh nodes."""

    @abstractmethod
    def interpolate_field(self, points: Tensor, field: Tensor, mesh: Mesh) -> Tensor:
        """Return the value of `field`, which is given at the mesh nodes, at each point."""

    @abstractmethod
    def run_tsne_step(
        self,
        state: OptimizerState,
        affinities: Affinities,
        mesh: Mesh,
        compute_repulsion: RepulsionFunction,
        settings: StepSettings,
    ) -> None:
        """Run one t-SNE iteration, updating `state` in place.

        The repulsion is passed as a function so that a device can compute it alongside the attraction.
        """

    def split_into_blocks(self, count: int, block_size: int | None = None) -> list[slice]:
        """Split `range(count)` into slices, independently of the number of threads."""
        block_size = block_size or self.block_size
        return [slice(start, min(start + block_size, count)) for start in range(0, count, block_size)]
