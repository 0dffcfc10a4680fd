"""The dependencies between the stages, and the settings in their cache keys.

Every stage's result is addressed by the input's row indices. A stage that is recomputed, possibly on another
platform, therefore stays consistent with the stages that are still cached.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

from typicality.core.arrays import ChunkedArray
from typicality.core.hashing import digest_array
from typicality.core.labels import encode_classes
from typicality.core.types import Array
from typicality.index import stratification
from typicality.index.info import StagesInfo
from typicality.index.reference import CLASS_ARRAYS, NeighbourGraph, has_reference
from typicality.request.build_params import BuildParams
from typicality_service.building.typed_stage import TypedStage, TypedStageFunction
from typicality_service.inputs.dataset import Dataset
from typicality_service.kernels.base import Scaling, Tensor, count_fitted_points
from typicality_service.stage_cache import Stage, StageContext, StageResult
from typicality_service.stages import density, embed, interpolate, neighbours, order, reduce, reference
from typicality_service.stages.results import (
    DensityArrays,
    DensityMetadata,
    EmbedArrays,
    EmbedMetadata,
    NeighbourArrays,
    NeighbourMetadata,
    OrderArrays,
    ReduceArrays,
    ReduceMetadata,
    StageArrays,
)
from typicality_service.stages.row_neighbours import ROW_NEIGHBOUR_COUNT

STAGE_VERSIONS = [
    module.VERSION for module in (reduce, neighbours, embed, density, order, reference, stratification)
]
# Up to this number of rows, quality="fast" would save little time and lose much quality.
MAX_SMALL_DATASET_ROWS = 1000
# Called with the completed fraction of the stage.
StageProgressCallback = Callable[[float], None]


def adjust_params_for_size(params: BuildParams, row_count: int) -> BuildParams:
    return replace(params, quality="standard") if row_count <= MAX_SMALL_DATASET_ROWS else params


class Pipeline:
    """The stages of one dataset. A stage reads the stages that it depends on only if it is not cached.

    If the rows extend an index, `base_digest` is the digest of everything that the stages use from it,
    and `labels` include those of its rows.
    """

    def __init__(
        self,
        context: StageContext,
        dataset: Dataset,
        params: BuildParams,
        labels: Array | None = None,
        base_digest: str | None = None,
    ) -> None:
        row_count = len(dataset.rows)
        params = adjust_params_for_size(params, row_count)
        self.kernels = context.kernels
        self.dataset = dataset
        self.params = params
        self.labels = labels = labels if labels is not None and has_reference(labels) else None
        # An extension fits no embedding, so it needs only the neighbours that the index stores.
        self.neighbour_count = ROW_NEIGHBOUR_COUNT if base_digest else neighbours.get_neighbour_count(params)
        self.stages: list[Stage] = []

        def add_stage[Arrays: StageArrays](
            name: str, compute: TypedStageFunction[Arrays], settings: list[object]
        ) -> TypedStage[Arrays]:
            stage = TypedStage(context, name, settings, compute)
            self.stages.append(stage)
            return stage

        input_digests = [dataset.features_digest, base_digest]
        self.reduce = add_stage(
            "reduce",
            self._run_reduce_stage,
            [reduce.VERSION, input_digests, params.metric, params.scale, params.quality],
        )
        # With landmarks, the neighbour count is lowered by a function of the exact perplexity.
        may_use_landmarks = count_fitted_points(row_count, params, self.kernels.landmark_count) < row_count
        depends_on_perplexity = may_use_landmarks and self.neighbour_count > ROW_NEIGHBOUR_COUNT
        count_settings = [self.neighbour_count, params.perplexity if depends_on_perplexity else None]
        self.neighbours = add_stage(
            "neighbours",
            self._run_neighbours_stage,
            [neighbours.VERSION, self.reduce.key, count_settings, params.seed],
        )
        if params.embedding != "none":
            self.embed = add_stage(
                "embed",
                self._run_embed_stage,
                [embed.VERSION, self.neighbours.key, params.embedding, params.perplexity],
            )
        if params.density == "kde":
            self.density = add_stage(
                "density", self._run_density_stage, [density.VERSION, self.embed.key, params.bandwidth]
            )
        self.order = add_stage("order", self._run_order_stage, [order.VERSION, self.reduce.key, params.seed])
        if labels is not None:
            classes = encode_classes(labels)
            self.reference_names = ("reference_prediction",) if classes is None else CLASS_ARRAYS
            labels_digest = digest_array(labels if classes is None else classes)
            settings = [reference.VERSION, self.neighbours.key, self.reference_names, labels_digest]
            self.reference = Stage(context, "reference", settings, self._run_reference_stage)
            self.stages.append(self.reference)

    def compute_results(self) -> tuple[dict[str, Array], StagesInfo]:
        """Return the index arrays that the stages compute, and each stage's metadata."""
        graph = self.neighbours.arrays
        arrays = {
            "neighbours": graph.row_neighbour_indices,
            "distances": graph.row_neighbour_distances,
            "closeness": graph.closeness,
        }
        if self.params.embedding != "none":
            arrays["embedding"] = self.embed.arrays.embedding
        arrays["density"] = self.density.arrays.density if self.params.density == "kde" else graph.closeness
        arrays["feature_order"] = self.order.arrays.order
        arrays["leverage"] = self.order.arrays.leverage
        if self.labels is not None:
            arrays |= {name: self.reference[name] for name in self.reference_names}
        metadata = cast(StagesInfo, {stage.name: stage.get_metadata() for stage in self.stages})
        return {name: self.kernels.to_host(array) for name, array in arrays.items()}, metadata

    # Each stage reads its inputs before it reports progress, since reading them may run earlier stages.

    def _run_reduce_stage(self, on_progress: StageProgressCallback) -> tuple[ReduceArrays, ReduceMetadata]:
        on_progress(0)
        return reduce.reduce_rows(
            self.kernels, self.dataset.rows, self.dataset.unscaled_column_mask, self.params, on_progress
        )

    def _run_neighbours_stage(
        self, on_progress: StageProgressCallback
    ) -> tuple[NeighbourArrays, NeighbourMetadata]:
        points = self.reduce.arrays.points
        row_to_point = self.reduce.arrays.row_to_point
        on_progress(0)
        landmark_params = neighbours.adjust_params_for_landmarks(self.kernels, self.params, len(points))
        neighbour_count = min(self.neighbour_count, neighbours.get_neighbour_count(landmark_params))
        return neighbours.find_neighbours(
            self.kernels, points, row_to_point, neighbour_count, self.params, on_progress
        )

    def _run_embed_stage(self, on_progress: StageProgressCallback) -> tuple[EmbedArrays, EmbedMetadata]:
        kernels = self.kernels
        graph = self.neighbours.arrays
        points = self.reduce.arrays.points
        landmark_to_point = self._select_per_node(self.reduce.arrays.row_to_point)[: len(graph.indices)]
        on_progress(0)
        initial_positions = embed.compute_initial_embedding(
            kernels, points[landmark_to_point], self.params.seed
        )
        landmark_params = neighbours.adjust_params_for_landmarks(kernels, self.params, len(points))
        landmark_positions, metadata = embed.embed_graph(
            kernels, initial_positions, graph.indices, graph.squared_distances, landmark_params, on_progress
        )
        interpolated_positions = interpolate.interpolate_positions(
            kernels, landmark_positions, graph.landmark_indices, graph.landmark_squared_distances
        )
        node_positions = kernels.xp.concatenate([landmark_positions, interpolated_positions])
        return EmbedArrays(node_positions[graph.row_to_node]), metadata

    def _run_density_stage(self, on_progress: StageProgressCallback) -> tuple[DensityArrays, DensityMetadata]:
        node_positions = self._select_per_node(self.embed.arrays.embedding)
        row_to_node = self.neighbours.arrays.row_to_node
        on_progress(0)
        bandwidth = self.params.bandwidth or density.compute_scott_factor(len(row_to_node))
        rows_per_node = self.kernels.xp.bincount(row_to_node)
        node_densities = density.compute_kde(self.kernels, node_positions, rows_per_node, bandwidth)
        return DensityArrays(node_densities[row_to_node]), {"bandwidth": bandwidth}

    def _run_order_stage(self, on_progress: StageProgressCallback) -> tuple[OrderArrays, dict[str, object]]:
        points = self.reduce.arrays.points
        row_to_point = self.reduce.arrays.row_to_point
        on_progress(0)
        row_order = order.order_rows(self.kernels, points, row_to_point, self.params.seed)
        return OrderArrays(row_order, order.compute_leverage(self.kernels, points)[row_to_point]), {}

    def _run_reference_stage(self, on_progress: StageProgressCallback) -> StageResult:
        assert self.labels is not None
        kernels = self.kernels
        reduced = self.reduce.arrays
        scaling = Scaling(reduced.center, reduced.factor, self.params.metric == "cosine", reduced.shift)
        source = reference.FeatureSource(
            reduced.points, kernels.to_host(reduced.row_to_point), self._get_full_rows(), scaling
        )
        graph = NeighbourGraph(
            kernels.to_host(self.neighbours.arrays.row_neighbour_indices),
            kernels.to_host(self.neighbours.arrays.row_neighbour_distances),
        )
        on_progress(0)
        return reference.compute_reference(kernels, source, self.labels, graph, on_progress), {}

    def _get_full_rows(self) -> ChunkedArray | None:
        """Return the features of every row, before reduction, if they are available."""
        return self.dataset.rows

    def _select_per_node(self, row_values: Tensor) -> Tensor:
        """Reduce one value per row to one per node. All rows of a node must have the same value."""
        row_to_node = self.neighbours.arrays.row_to_node
        node_values = self.kernels.xp.empty_like(row_values[: int(row_to_node.max()) + 1])
        node_values[row_to_node] = row_values
        return node_values
