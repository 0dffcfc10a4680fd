"""The pipeline that appends rows to an existing index."""

from typicality.core.hashing import digest_json
from typicality.core.types import Array
from typicality_service.building.pipeline import Pipeline, StageProgressCallback
from typicality_service.building.placement import RowPlacer
from typicality_service.inputs.dataset import Dataset
from typicality_service.stage_cache import StageContext
from typicality_service.stages import reduce
from typicality_service.stages.results import EmbedArrays, EmbedMetadata, ReduceArrays, ReduceMetadata
from typicality_service.stages.row_neighbours import find_first_rows


class ExtensionPipeline(Pipeline):
    """Runs the stages over the base's rows followed by the new rows.

    The reduce and embed stages fit nothing: they append the results of `placer` to those of the base.
    """

    def __init__(
        self, context: StageContext, dataset: Dataset, placer: RowPlacer, labels: Array | None
    ) -> None:
        # Bases with equal arrays can differ in scaling and PCA axes, which only their reduce stages hold.
        base_digest = digest_json([placer.base.digest, placer.base.info["kept"]["reduce"]])
        super().__init__(context, dataset, placer.params, labels, base_digest)
        self.placer = placer

    def _get_full_rows(self) -> None:
        """The store has only the points of the base's rows, so the reference model is fitted on points."""

    def _run_reduce_stage(self, on_progress: StageProgressCallback) -> tuple[ReduceArrays, ReduceMetadata]:
        xp = self.kernels.xp
        base_arrays = self.placer.base_arrays
        new_rows = self.placer.projected_rows
        combined = reduce.ProjectedRows(
            hashes=xp.concatenate([base_arrays.hashes, new_rows.hashes]),
            points=xp.concatenate([base_arrays.points, new_rows.points]),
        )
        arrays = reduce.merge_duplicates(self.kernels, combined, base_arrays.projection)
        # `combined` has one entry per base point, and the result needs one per base row.
        new_row_to_point = arrays.row_to_point[len(base_arrays.points) :]
        row_to_point = xp.concatenate([base_arrays.row_to_point, new_row_to_point])
        base_metadata = self.placer.base.info["stages"]["reduce"]
        metadata = ReduceMetadata(
            scale=base_metadata["scale"], columns=base_metadata["columns"], distinct=len(arrays.points)
        )
        return arrays._replace(row_to_point=row_to_point), metadata

    def _run_embed_stage(self, on_progress: StageProgressCallback) -> tuple[EmbedArrays, EmbedMetadata]:
        row_to_point = self.reduce.arrays.row_to_point
        base_embedding = self.kernels.to_device(self.placer.base.embedding)
        embedding = self.kernels.xp.concatenate([base_embedding, self.placer.compute_embedding()])
        # Duplicate rows all take the coordinates of their first occurrence.
        first_rows = find_first_rows(self.kernels, row_to_point)
        return EmbedArrays(embedding[first_rows[row_to_point]]), {}
