"""Open a request's data as a `Dataset`. Each format's libraries are imported only when it is read."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from typicality.core.arrays import ChunkedArray, read_npy
from typicality.core.progress import ProgressCallback
from typicality.core.types import Array
from typicality.errors import InputError
from typicality.index import Index
from typicality.request.build_request import BuildRequest
from typicality.request.files import FileList
from typicality.request.formats import detect_format, is_zarr
from typicality.request.read_options import ReadOptions
from typicality_service.inputs.converters.arrays import convert_array_container, convert_arrays
from typicality_service.inputs.converters.context import ConverterContext
from typicality_service.inputs.converters.files import convert_files, convert_path, is_single_shard
from typicality_service.inputs.dataset import Dataset
from typicality_service.inputs.encoders.context import BaseStages, EncoderContext
from typicality_service.inputs.inheritance import BaseSchema
from typicality_service.inputs.metadata import INPUT_VERSION
from typicality_service.inputs.readers.archive import extract_archive
from typicality_service.inputs.remote import resolve_to_local_path
from typicality_service.inputs.scratch import make_scratch_path
from typicality_service.kernels.base import DistributedMap
from typicality_service.kernels.devices import open_kernels
from typicality_service.limits import Limits
from typicality_service.stage_cache import open_stage_context
from typicality_service.store.store import Store


@contextmanager
def open_dataset(
    request: BuildRequest,
    store: Store,
    base: Index | None,
    limits: Limits,
    progress: ProgressCallback,
    distributed_map: DistributedMap | None,
) -> Iterator[Dataset]:
    """Yield the dataset of `request`. Its arrays may be backed by scratch files that are deleted on exit.

    With a `base`, the rows are read and encoded in the same way as that index's rows. A pretrained
    encoder's copies on GPUs are freed before the dataset is yielded.
    """
    progress("read", 0)
    schema = BaseSchema.from_index(base) if base else BaseSchema()
    source = request.data
    if isinstance(source, ChunkedArray) and not schema.specs and request.read == ReadOptions():
        limits.check_shape(source.shape)
        yield _attach_labels_and_ids(Dataset(source), request)
        return
    base_stages = None
    if base:
        base_stages = BaseStages(list(base.info["kept"]), partial(store.load_pinned_stage, base), len(base))
    with store.object_store.temporary_path() as scratch_directory:
        scratch_directory.mkdir(mode=0o700)
        if isinstance(source, str):
            download_directory = make_scratch_path(scratch_directory)
            source = resolve_to_local_path(source, download_directory, limits, store.object_store.location)
        with (
            ExitStack() as cleanup,  # exits last, once the encoding threads are joined
            open_kernels("cpu", distributed_map) as kernels,
            open_stage_context(store.stages, kernels, progress) as stage_context,
        ):
            encoder_context = EncoderContext(
                request.read,
                request.encoder_function,
                request.params,
                limits,
                scratch_directory,
                stage_context,
                base_stages,
            )
            context = ConverterContext(request, schema, limits, scratch_directory, encoder_context)
            cleanup.callback(encoder_context.release_devices)
            dataset = _convert_source(source, context)
        if base is None and "fields" in dataset.metadata:
            dataset.metadata["version"] = INPUT_VERSION
        dataset.pinned_stage_keys = encoder_context.pinned_stage_keys
        if request.read.encoder not in (None, "pixels", *dataset.metadata["encoders"]):
            raise InputError(
                f"no column of the data uses the encoder {request.read.encoder}; "
                "the names of image encoders start with timm/"
            )
        yield _attach_labels_and_ids(dataset, request)


def _convert_source(source: ChunkedArray | Path | FileList, context: ConverterContext) -> Dataset:
    if isinstance(source, ChunkedArray):
        options = context.request.read
        if options.columns or options.exclude or options.categories or options.text:
            raise InputError("an array's columns have no names: slice the array, or pass a table")
        return convert_arrays({"data": source.array}, context)
    if isinstance(source, FileList):
        return convert_files(source, context)
    format = "directory" if source.is_dir() else detect_format(source)
    if format == "npy":
        return convert_arrays({"data": read_npy(source)}, context)
    if format in ("npz", "safetensors"):
        return convert_array_container(source, format, context)
    if format == "zip" or (format in ("tar", "tar.gz") and not is_single_shard(source, context)):
        source = extract_archive(source, format, context.limits, context.scratch_directory)
    if is_zarr(source):
        return convert_array_container(source, "zarr", context)
    return convert_path(source, context)


def _attach_labels_and_ids(dataset: Dataset, request: BuildRequest) -> Dataset:
    dataset.labels = _resolve_row_values("labels", request.labels, dataset.labels, len(dataset.rows))
    dataset.ids = _resolve_row_values("ids", request.ids, dataset.ids, len(dataset.rows))
    dataset.add_warnings(request.warnings)
    if request.label_field is not None:
        dataset.metadata["label_field"] = request.label_field
    return dataset


def _resolve_row_values(
    parameter: str, requested: Array | str | None, found: Array | None, row_count: int
) -> Array | None:
    """Return `requested` if it is an array, and otherwise the values that the converter `found`."""
    if isinstance(requested, str) and found is None:
        raise InputError(f"{parameter}={requested!r} names a column, but the data has no named columns")
    values = found if requested is None or isinstance(requested, str) else requested
    if values is not None and len(values) != row_count:
        raise InputError(f"there are {len(values)} {parameter} for {row_count} rows")
    return values
