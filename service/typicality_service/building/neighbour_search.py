"""A build's neighbour search over vectors in memory, without a store or an index."""

from typicality.core.arrays import ChunkedArray
from typicality.core.types import Array
from typicality.request.build_params import BuildParams
from typicality_service.building.pipeline import Pipeline
from typicality_service.inputs.dataset import Dataset
from typicality_service.kernels.base import GPU_LANDMARKS
from typicality_service.kernels.devices import open_kernels, select_devices
from typicality_service.limits import check_memory, estimate_memory, get_machine_memory
from typicality_service.stage_cache import open_stage_context


def search_neighbours(vectors: Array, seed: int) -> tuple[Array, Array]:
    """Return the `neighbours` and `feature_order` arrays of a build over finite, unscaled `vectors`."""
    params = BuildParams(scale="none", embedding="none", seed=seed)
    rows = ChunkedArray(vectors)
    shape = len(rows), rows.feature_count
    check_memory(estimate_memory(*shape, params), get_machine_memory())
    (device,), _ = select_devices(params.device, 2 * estimate_memory(*shape, params, GPU_LANDMARKS))
    with open_kernels(device) as kernels, open_stage_context(None, kernels, lambda *_: None) as context:
        arrays, _ = Pipeline(context, Dataset(rows), params).compute_results()
    return arrays["neighbours"], arrays["feature_order"]
