"""Runs a request against a store, in the user's process or in a worker."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace

import numpy as np

from typicality.core.hashing import digest_array, digest_json
from typicality.core.progress import ProgressCallback
from typicality.core.strings import concatenate_values, is_text
from typicality.core.types import Array
from typicality.errors import InputError
from typicality.index import Index
from typicality.index.info import BuildInfo, DeviceInfo
from typicality.index.partition import check_classes
from typicality.index.placement import Placement
from typicality.request.build_params import BuildParams
from typicality.request.build_request import BuildRequest
from typicality_service.building.assembly import assemble_index
from typicality_service.building.extension import ExtensionPipeline
from typicality_service.building.label_encoding import StoredLabels, append_labels, encode_labels
from typicality_service.building.pipeline import STAGE_VERSIONS, Pipeline
from typicality_service.building.placement import RowPlacer
from typicality_service.inputs.dataset import Dataset
from typicality_service.inputs.loader import open_dataset
from typicality_service.inputs.metadata import drop_empty
from typicality_service.kernels.base import GPU_LANDMARKS, DistributedMap
from typicality_service.kernels.devices import check_device, open_kernels, select_devices
from typicality_service.limits import (
    Limits,
    check_memory,
    count_text_bytes,
    estimate_memory,
    get_machine_memory,
)
from typicality_service.stage_cache import StageContext, open_stage_context
from typicality_service.stages.embed import check_installed
from typicality_service.store.backends.base import get_timestamp
from typicality_service.store.garbage_collection import hold_gc_lease
from typicality_service.store.store import Store


@dataclass
class Builder:
    """Builds and extends indexes, and places rows on them. A request's sources must not be upload ids."""

    store: Store
    progress: ProgressCallback
    limits: Limits
    memory_limit: int = field(default_factory=get_machine_memory)
    distributed_map: DistributedMap | None = None

    def build(self, request: BuildRequest, sequence_number: int = 0) -> Index:
        """Return the stored index of the request's rows, building it if necessary.

        `sequence_number` orders the requests for one name. A queued job passes the number that it was given
        on submission, and 0 takes a new one.
        """
        check_installed(request.params.embedding)
        return self._get_or_build_index(request, None, sequence_number)

    def extend(self, request: BuildRequest, sequence_number: int = 0) -> Index:
        """As `build`, for the rows of the index `request.base` followed by the request's rows."""
        request, base = self._load_base(request)
        return self._get_or_build_index(request, base, sequence_number)

    def place(self, request: BuildRequest) -> Placement:
        """Score the request's rows against the index `request.base`, without creating an index."""
        request, base = self._load_base(request)
        with (
            self._open_dataset(request, base) as dataset,
            self._open_context(dataset, request.params, base) as (context, _),
        ):
            placement = self._create_placer(context, dataset, request.params, base).compute_placement()
        return placement._replace(text_signatures=dataset.text_signatures)

    def _load_base(self, request: BuildRequest) -> tuple[BuildRequest, Index]:
        """Return the request with its base's build parameters, and the base."""
        assert request.base is not None
        base = self.store.load_index(request.base)
        return replace(request, params=BuildParams(**base.info["params"])), base

    @contextmanager
    def _open_dataset(self, request: BuildRequest, base: Index | None) -> Iterator[Dataset]:
        check_device(request.params.device)  # before any data is read
        with (
            hold_gc_lease(self.store.object_store),
            open_dataset(
                request, self.store, base, self.limits, self.progress, self.distributed_map
            ) as dataset,
        ):
            yield dataset

    def _get_or_build_index(self, request: BuildRequest, base: Index | None, sequence_number: int) -> Index:
        if request.name and not sequence_number:
            sequence_number = self.store.names.next_sequence_number(request.name)
        with self._open_dataset(request, base) as dataset:
            data_digest = digest_json([base.info["data"], dataset.digest]) if base else dataset.digest
            if request.name and not request.overwrite:
                self.store.names.check_name_available(request.name, data_digest)
            if base:
                dataset.inherit_metadata(base.info["input"])
            index_id = _compute_index_id(data_digest, dataset, request.params, base)
            index = self.store.load_index_if_valid(index_id)
            if index is None:
                # Of concurrent builds of one index, the first takes the lease and the others load its result.
                with self.store.hold_build_lease(index_id, lambda: self.progress("waiting", 0)):
                    index = self.store.load_index_if_valid(index_id)
                    if index is None:
                        index = self._build_index(index_id, data_digest, dataset, request.params, base)
        if request.name:
            self.progress("store", 1)  # raises if the job was cancelled, so that the name is not reassigned
            self.store.names.set_name(index, request.name, sequence_number, overwrite=request.overwrite)
        return index

    def _build_index(
        self, index_id: str, data_digest: str, dataset: Dataset, params: BuildParams, base: Index | None
    ) -> Index:
        labels, label_names = _collect_labels(base, dataset, params) or (None, None)
        ids = _concatenate_ids(base.ids, dataset.ids) if base else dataset.ids
        if not base and len(dataset.rows) < 2:
            raise InputError("an index needs at least 2 rows, and the data has 1")
        if params.per_class:
            check_classes(labels)
        with self._open_context(dataset, params, base) as (context, device_info):
            pinned_stage_keys = dataset.store_thumbnails(context)
            pipeline: Pipeline
            if base:
                pinned_stage_keys = base.info["kept"]
                placer = self._create_placer(context, dataset, params, base)
                pipeline = ExtensionPipeline(context, dataset, placer, labels)
            else:
                pipeline = Pipeline(context, dataset, params, labels)
            arrays, stages_info = pipeline.compute_results()
            arrays |= _collect_text_arrays(base, dataset)
            self.progress("store", 0)
            info: BuildInfo = {
                "features": dataset.rows.feature_count,
                "data": data_digest,
                "created": get_timestamp(),
                **device_info,  # type: ignore[typeddict-item]  # mypy expects it to list every optional key
                "input": dataset.metadata,
                "stages": stages_info,
                "kept": pinned_stage_keys | {"reduce": pipeline.reduce.key},
            }
            if base:
                info["base"] = base.id
            index = assemble_index(index_id, arrays, labels, label_names, ids, params, info)
        committed_manifest = self.store.indexes.save_arrays(index_id, index.arrays, index.info)
        # If another writer committed first, its index is the one that every caller must get.
        return index if committed_manifest["info"] == index.info else self.store.load_index(index_id)

    def _create_placer(
        self, context: StageContext, dataset: Dataset, params: BuildParams, base: Index
    ) -> RowPlacer:
        return RowPlacer(context, dataset.rows, params, base, self.store.load_pinned_stage(base, "reduce"))

    @contextmanager
    def _open_context(
        self, dataset: Dataset, params: BuildParams, base: Index | None
    ) -> Iterator[tuple[StageContext, DeviceInfo]]:
        """Check the size and memory limits, choose the device, and open the stages' context on it."""
        self.store.register_project()
        row_count = len(dataset.rows)
        text_bytes = count_text_bytes(dataset.labels, dataset.ids)
        if base:
            row_count += len(base)
            text_bytes += count_text_bytes(base.labels, base.ids)
        shape = row_count, dataset.rows.feature_count
        self.limits.check_shape(shape)
        check_memory(estimate_memory(*shape, params, text_bytes=text_bytes), self.memory_limit)
        (device,), note = select_devices(params.device, 2 * estimate_memory(*shape, params, GPU_LANDMARKS))
        with (
            open_kernels(device, self.distributed_map) as kernels,
            open_stage_context(self.store.stages, kernels, self.progress) as context,
        ):
            device_info: DeviceInfo = {"device": device.partition(":")[0], "built_by": kernels.name}
            if note:
                device_info["device_note"] = note
            yield context, device_info


def _compute_index_id(data_digest: str, dataset: Dataset, params: BuildParams, base: Index | None) -> str:
    # `data_digest` ignores how the input was read. The id must not, since new rows are read in the same way.
    schema: list[object] = [drop_empty(dataset.metadata), dataset.pinned_stage_keys]
    # Different texts can have equal features.
    schema += map(digest_array, _collect_text_arrays(None, dataset).values())
    if dataset.class_names is not None:
        schema.append(dataset.class_names)
    base_identity = [base.id, base.digest] if base else None
    return digest_json([data_digest, schema, base_identity, asdict(params), STAGE_VERSIONS])


def _collect_text_arrays(base: Index | None, dataset: Dataset) -> dict[str, Array]:
    """Return the dataset's hashes of texts, appended to the base's. Those that the base lacks are omitted."""
    candidates = {"text_hashes": dataset.text_hashes, "text_signatures": dataset.text_signatures}
    return {
        name: np.concatenate([base.arrays[name], array]) if base else array
        for name, array in candidates.items()
        if array is not None and (base is None or name in base.arrays)
    }


def _collect_labels(base: Index | None, dataset: Dataset, params: BuildParams) -> StoredLabels | None:
    if base:
        _check_both_or_neither("labels", base.arrays.get("labels"), dataset.labels)
    if dataset.labels is None:
        if params.task != "auto":
            raise InputError(f'task="{params.task}" needs labels; pass labels=')
        return None
    if base:
        return append_labels(base, dataset.labels, dataset.class_names)
    task = None if params.task == "auto" else params.task
    if task is None and params.per_class and dataset.labels.ndim == 1 and dataset.labels.dtype.kind in "iu":
        task = "classification"  # however much the integers resemble a quantity
    return encode_labels(dataset.labels, task, dataset.class_names)


def _concatenate_ids(base_ids: Array | None, new_ids: Array | None) -> Array | None:
    _check_both_or_neither("ids", base_ids, new_ids)
    if base_ids is None or new_ids is None:
        return None
    if is_text(base_ids) != is_text(new_ids):
        raise InputError(
            f"the index's ids have dtype {base_ids.dtype} and the new ids have dtype {new_ids.dtype}: "
            "cannot concatenate strings and numbers"
        )
    return concatenate_values(base_ids, new_ids)


def _check_both_or_neither(name: str, base_values: Array | None, new_values: Array | None) -> None:
    if base_values is None and new_values is not None:
        raise InputError(f"the new rows have {name} and the index has none; both need them or neither")
    if new_values is None and base_values is not None:
        raise InputError(f"the index has {name} and the new rows have none; both need them or neither")
