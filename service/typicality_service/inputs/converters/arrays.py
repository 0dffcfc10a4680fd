"""Convert numeric, text, image and sparse arrays to a `Dataset`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from typicality.core.arrays import ChunkedArray
from typicality.core.label_arrays import as_label_array
from typicality.core.labels import as_ids
from typicality.core.types import Array
from typicality.errors import InputError
from typicality.request.build_request import BuildRequest
from typicality_service.inputs.converters.context import ConverterContext
from typicality_service.inputs.dataset import Dataset
from typicality_service.inputs.inheritance import get_key_columns, inherit_key_columns
from typicality_service.inputs.metadata import ReadSettings, describe_input
from typicality_service.inputs.readers.arrays import LazyArray, load_array, open_array_container
from typicality_service.inputs.tables.spec import ColumnSpec
from typicality_service.stages.reduce import MAX_WIDTH

SPARSE_MEMBER_NAMES = {"format", "shape", "data"}


def convert_array_container(path: Path, format: str, context: ConverterContext) -> Dataset:
    """Convert an .npz, .safetensors or zarr input. The base's array names apply if it has them too."""
    arrays = open_array_container(path, format, context.limits, context.scratch_directory)
    if arrays.keys() >= SPARSE_MEMBER_NAMES:
        return _convert_sparse(path, context)
    settings = context.base.settings
    label_name, id_name, data_name = (
        name if name in arrays else None for name in (settings.labels, settings.ids, settings.data)
    )
    request = inherit_key_columns(context.request, label_name, id_name)
    if data_name is not None and not request.read.columns:
        request = replace(request, read=replace(request.read, columns=[data_name]))
    return convert_arrays(arrays, replace(context, request=request))


def convert_arrays(arrays: Mapping[str, LazyArray], context: ConverterContext) -> Dataset:
    """Convert named arrays, of which one has the features, and others may have the labels and ids."""
    request = context.request

    def load_member(name: str) -> Array:
        if name not in arrays:
            raise InputError(f"there is no array {name!r}; the arrays are {', '.join(arrays)}")
        return load_array(arrays[name], context.limits, context.scratch_directory)

    labels = (
        as_label_array(load_member(request.labels)) if isinstance(request.labels, str) else request.labels
    )
    ids = as_ids(load_member(request.ids)) if isinstance(request.ids, str) else request.ids
    data_name = _select_feature_array(arrays, request, labels)
    settings = None
    if len(arrays) > 1:
        settings = ReadSettings(
            labels=request.labels if isinstance(request.labels, str) else None,
            ids=request.ids if isinstance(request.ids, str) else None,
            data=data_name,
        )
    spec, rows = _encode_array(load_member(data_name), context)
    if spec is None:
        return Dataset(rows, labels, ids, metadata=describe_input(settings=settings))
    return Dataset.from_encoded(rows, describe_input([spec], settings), labels, ids)


def _select_feature_array(
    arrays: Mapping[str, LazyArray], request: BuildRequest, labels: Array | None
) -> str:
    key_names = get_key_columns(request)
    candidates = request.read.columns
    if not candidates:
        excluded_names = key_names + (request.read.exclude or [])
        candidates = [name for name in arrays if name not in excluded_names]
        if labels is not None:  # tells the training rows from those of another split
            candidates = [
                name for name in candidates if arrays[name].shape[:1] == (len(labels),)
            ] or candidates
    if len(candidates) != 1 or candidates[0] in key_names:
        raise InputError(
            f"pass columns= with the one array that has the features; the arrays are {', '.join(arrays)}"
        )
    return candidates[0]


def _encode_array(data: Array, context: ConverterContext) -> tuple[ColumnSpec | None, ChunkedArray]:
    """Return the fitted spec and the feature rows. Numbers that need no encoder have no spec."""
    is_text = data.dtype.kind in "UT" and data.ndim == 1 and len(data) > 0
    base_kinds = {spec.kind for spec in context.base.specs}
    # A table of only numbers has the same features as the equivalent array.
    accepted_kinds = [{"text"}] if is_text else [{"image"}, {"number"}]
    if base_kinds and base_kinds not in accepted_kinds:
        raise InputError(
            "the new rows are an array, but the index's rows were read as "
            f"{', '.join(sorted(base_kinds))}; pass them in the same form"
        )
    if is_text:
        from typicality_service.inputs.encoders.text import encode_texts

        spec = context.base.get_first_spec(ColumnSpec("text", "text"))
        spec, vectors = encode_texts(data.tolist(), spec, context.encoder_context)
        return spec, ChunkedArray(vectors)
    rows = ChunkedArray(data)
    rows.check_finite()
    if base_kinds == {"image"}:
        spec = context.base.specs[0]
    elif context.request.read.encoder not in (None, "pixels") and data.ndim in (3, 4):
        spec = ColumnSpec("image", "image")
    else:
        return None, rows
    from typicality_service.inputs.encoders.images import encode_image_array

    spec, vectors = encode_image_array(rows, spec, context.encoder_context)
    return spec, ChunkedArray(vectors)


def _convert_sparse(path: Path, context: ConverterContext) -> Dataset:
    from typicality_service.inputs.encoders.sparse import encode_sparse
    from typicality_service.inputs.readers.sparse import read_sparse

    matrix = read_sparse(path, context.limits)
    row_count, column_count = matrix.shape
    if column_count <= MAX_WIDTH or not row_count:  # the reduce stage keeps this many columns anyway
        return Dataset(ChunkedArray(matrix.toarray()), metadata=describe_input())
    spec = context.base.get_first_spec(ColumnSpec("data", "sparse", width=column_count))
    spec, vectors = encode_sparse(matrix, spec, context.encoder_context)
    return Dataset.from_encoded(ChunkedArray(vectors), describe_input([spec]))
