"""Conversion of the `data` argument to an array, files or a URL.

Tables and datasets are written to files even for a build in this process, so that every interface uses the
same readers. A library such as pandas is imported only if the caller passed one of its objects.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from typicality.core.arrays import ChunkedArray, as_array, iter_npy_bytes, to_python_value
from typicality.errors import InputError
from typicality.index import Index
from typicality.request import items
from typicality.request.files import FileList, expand_glob, is_file_list, is_glob, list_files, sort_naturally
from typicality.request.formats import detect_format
from typicality.request.records import are_mixed_images, translate_table_errors, write_records, write_table
from typicality.request.splits import check_single_shard_split

# An array, local files, or a file:// or s3:// URL that the builder reads directly.
Source = ChunkedArray | Path | FileList | str
URL_PATTERN = re.compile("(file|s3)://")
DATAFRAME_LIBRARIES = {"pandas", "polars", "pyarrow"}
HUGGING_FACE_MODULES = ("datasets.arrow_dataset", "datasets.dataset_dict", "datasets.iterable_dataset")


class ResolvedData(NamedTuple):
    """A source, the labels in the items of a dataset, and the `BuildRequest` fields that describe them."""

    source: Source
    labels: list[Any] | None = None
    warnings: Sequence[str] = ()
    label_field: int | None = None


@dataclass(frozen=True)
class SourceContext:
    """What the conversion depends on besides the data.

    Attributes:
        base: The index that the rows are new rows for, if any.
        selects_columns: Whether an option names a column, which may be a field of a dataset's items.
    """

    make_scratch_directory: Callable[[], Path]
    base: Index | None = None
    selects_columns: bool = False

    def get_base_fields(self, key: str) -> list[str]:
        """Return the "name" or the "kind" of each column of the base."""
        return [spec[key] for spec in self.base.info["input"].get("fields", ())] if self.base else []

    @property
    def encodes_images(self) -> bool:
        """Whether images become files. They stay numbers if the base read them as numbers."""
        return self.base is None or "image" in self.get_base_fields("kind")

    def write_records(self, records: Sequence[Mapping[Any, Any]]) -> Path:
        return write_records(records, self.make_scratch_directory(), encode_images=self.encodes_images)


def resolve_source(data: Any, context: SourceContext) -> ResolvedData:
    """Convert `data`, in any form that `build` accepts."""
    if isinstance(data, str) and URL_PATTERN.match(data):
        return ResolvedData(data)
    if isinstance(data, str | os.PathLike):
        return ResolvedData(_resolve_path_or_glob(Path(data).expanduser(), context))
    libraries = _get_libraries(data)
    if is_hugging_face(data) and isinstance(data, Mapping):
        if len(data) != 1:
            raise InputError(
                f"the dataset has the splits {', '.join(map(str, data))}; pass one of them, as in "
                'dataset["train"]'
            )
        return resolve_source(next(iter(data.values())), context)
    if type(data).__name__ == "Subset" and is_hugging_face(getattr(data, "dataset", None)):
        return resolve_source(data.dataset.select(to_python_value(data.indices)), context)
    if is_hugging_face(data):
        from typicality.request import hugging_face

        if hugging_face.has_feature_types(data):
            path = context.make_scratch_directory() / "table.parquet"
            with translate_table_errors():
                return ResolvedData(path, warnings=hugging_face.write_dataset(data, path))
        return ResolvedData(_resolve_rows(list(iter(data)), context))
    if "polars" in libraries and hasattr(data, "collect"):  # a LazyFrame
        data = data.collect()
    if libraries & DATAFRAME_LIBRARIES and len(getattr(data, "shape", ())) == 2:
        return ResolvedData(write_table(data, libraries, context.make_scratch_directory() / "table.parquet"))
    if "scipy" in libraries and hasattr(data, "tocsr"):
        from scipy.sparse import save_npz

        path = context.make_scratch_directory() / "sparse.npz"
        save_npz(path, data.tocsr(), compressed=False)
        return ResolvedData(path)
    if "zarr" in libraries and hasattr(data.store, "root"):
        return ResolvedData(Path(data.store.root) / data.path)

    is_map_style = hasattr(data, "__getitem__") and not isinstance(data, Sequence | Mapping)
    if (is_map_style or "torch" in libraries) and not hasattr(data, "__array__"):
        return _resolve_items(items.load_items(data), context)
    if libraries & DATAFRAME_LIBRARIES:  # a single column
        data = np.asarray(data)
        if data.dtype.kind == "f" and data.ndim == 1 and np.isnan(data).any():
            data = data.tolist()
    if isinstance(data, np.ndarray) and data.ndim == 1 and data.dtype.kind in "OTU":
        return ResolvedData(_resolve_rows(data.tolist(), context))
    if not isinstance(data, list | tuple):
        return ResolvedData(ChunkedArray(data))
    return ResolvedData(_resolve_list(data, context))


def is_hugging_face(value: Any) -> bool:
    """Whether `value` is from the `datasets` library. Many projects have their own package of that name."""
    return any(base.__module__ in HUGGING_FACE_MODULES for base in type(value).__mro__)


def _get_libraries(value: Any) -> set[str]:
    """Return the top-level packages that define the type of `value` and its base classes."""
    return {base.__module__.partition(".")[0] for base in type(value).__mro__}


def resolve_path_source(path: Path) -> ChunkedArray | Path:
    """Open a .npy file as an array, and return any other existing path unchanged."""
    if not os.path.exists(path):  # noqa: PTH110  (Path.exists raises for a name that is too long)
        raise InputError(f"cannot read {path!s:.300}: there is no such file or directory")
    return ChunkedArray(path) if not path.is_dir() and detect_format(path) == "npy" else path


def _resolve_path_or_glob(path: Path, context: SourceContext) -> Source:
    is_pattern = is_glob(path) and not os.path.exists(path)  # noqa: PTH110
    return _resolve_files(expand_glob(path) if is_pattern else path, context)


def _resolve_list(values: Sequence[Any], context: SourceContext) -> Source:
    if values and is_file_list(values):
        return _resolve_files(list_files(values), context)
    return _resolve_rows(values, context)


def _resolve_files(files: FileList | Path, context: SourceContext) -> Source:
    if isinstance(files, Path):
        return resolve_path_source(files)
    if not files.paths or not all(path.lower().endswith(".npy") for path in files.paths):
        return files
    check_single_shard_split(files.paths)
    paths = files.paths if files.is_explicit else sort_naturally(files.paths)
    arrays = [ChunkedArray(files.root / path).array for path in paths]
    for path, array in zip(paths, arrays, strict=True):
        if array.shape[1:] != arrays[0].shape[1:]:
            raise InputError(f"{paths[0]} has the shape {arrays[0].shape}, and {path} has {array.shape}")
    shape = (sum(map(len, arrays)), *arrays[0].shape[1:])
    dtype = np.result_type(*{array.dtype for array in arrays})
    output_path = context.make_scratch_directory() / "rows.npy"
    with output_path.open("wb") as file:
        file.writelines(
            iter_npy_bytes(dtype, shape, (np.ascontiguousarray(array, dtype) for array in arrays))
        )
    return ChunkedArray(output_path)


def _resolve_items(dataset_items: list[Any], context: SourceContext) -> ResolvedData:
    """Convert the items of a dataset. Tuples of several inputs become a table with the columns 0, 1..."""
    fields = items.split_fields(dataset_items)
    if fields is None:
        return ResolvedData(_resolve_rows(dataset_items, context))
    base = context.base
    roles = items.assign_roles(fields)
    settings = base.info["input"].get("read", {}) if base else {}
    if context.selects_columns or any(settings.get(key, "").isdecimal() for key in ("labels", "ids")):
        return ResolvedData(context.write_records([dict(enumerate(item)) for item in dataset_items]))
    is_table = len(roles.inputs) > 1
    if base:
        names = context.get_base_fields("name")
        is_table = bool(names) and all(name.isdecimal() and int(name) < len(fields) for name in names)
        inputs = list(map(int, names)) if is_table else [0]
        label_field = base.info["input"].get("label_field", 1)
        has_labels = "labels" in base.arrays and label_field < len(fields) and label_field not in inputs
        roles = items.FieldRoles(inputs, label_field if has_labels else None)
    if is_table:
        source: Source = context.write_records(
            [{position: item[position] for position in roles.inputs} for item in dataset_items]
        )
    else:
        source = _resolve_rows(fields[0], context)
    labels = None if roles.label is None else items.flatten_labels(fields[roles.label])
    warnings = [] if base else items.describe_roles(roles, len(fields))
    return ResolvedData(source, labels, warnings, roles.label if warnings else None)


def _resolve_rows(rows: Sequence[Any], context: SourceContext) -> Source:
    """Convert one value per row. Texts, records, mixed images and rows with missing values become tables."""
    first = next((row for row in rows if not _is_missing(row)), None)
    if isinstance(first, str | Mapping):
        missing_record = dict.fromkeys(_to_record(first, 0))
        return context.write_records(
            [
                missing_record if _is_missing(row) else _to_record(row, number)
                for number, row in enumerate(rows)
            ]
        )
    if context.encodes_images and (isinstance(first, bytes) or are_mixed_images(rows)):
        return context.write_records([{"image": row} for row in rows])
    is_array = hasattr(first, "__array_interface__") or hasattr(first, "detach")
    if is_array and not isinstance(first, np.generic) and not any(map(_is_missing, rows)):
        return ChunkedArray([as_array(row, "an item of the dataset") for row in rows])
    if first is not None and not any(map(_is_missing, rows)):
        array = as_array(rows, "the data")
        if array.ndim > 2 or (array.dtype != object and not (array != array).any()):
            return ChunkedArray(array)
    cells = [row if isinstance(row, list) else [row] for row in to_python_value(rows)]
    if first is None or not any(cell is None for row in cells for cell in row):
        return ChunkedArray(rows)
    if len({len(row) for row in cells if row != [None]}) > 1:
        raise InputError("the data is ragged: its rows differ in length or shape")
    return context.write_records([dict(enumerate(row)) for row in cells])


def _is_missing(value: Any) -> bool:
    return not hasattr(value, "__len__") and to_python_value(value) is None


def _to_record(value: Any, row: int) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if not isinstance(value, str):
        raise InputError(f"row {row} is {value!r:.40}, but the first row is a string or a mapping")
    return {"text": value}
