"""The build request, which is validated before anything is stored or sent."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, fields
from typing import Any, Self

from typicality.core.arrays import ChunkedArray
from typicality.core.filesystem import open_temporary_directory
from typicality.core.label_arrays import as_label_array
from typicality.core.labels import as_ids
from typicality.core.types import Array
from typicality.core.validation import check_flag, check_name
from typicality.errors import InputError
from typicality.index import Index
from typicality.request.build_params import BuildParams
from typicality.request.options import PerRowValues
from typicality.request.read_options import COLUMN_LIST_OPTIONS, FUNCTION_ENCODER, ReadOptions
from typicality.request.sources import Source, SourceContext, is_hugging_face, resolve_source

# The fields of a request that can hold an array or a path, which the client has to upload.
SOURCE_FIELDS = ("data", "labels", "ids")


@dataclass(frozen=True)
class BuildRequest:
    """A validated request to build an index, to extend one, or to place rows on one.

    The client, the API and the worker all use this class. In a request that is sent or queued, every array
    and file is replaced by the id of its upload.

    Attributes:
        data: An array, a local path, local files, a file:// or s3:// URL, or an upload id.
        labels: An array with one label per row, a column name, or an upload id.
        ids: An array with one id per row, a column name, or an upload id.
        read: How to read `data`.
        params: How to build the index. If there is a `base`, the service replaces them with the base's.
        name: The name to give the resulting index.
        overwrite: Whether `name` may be reassigned from an index of different data.
        base: The name or id of the index that the rows are added to or placed on.
        append: With a `base`, whether to build an extended index (True) or only place the rows (False).
        encoder_function: The function that was passed as `encoder`. Only an in-process build can call it.
        warnings: What the client's conversion of `data` left out. They join the index's warnings.
        label_field: The position of the label in a dataset's items, if they are not pairs.
    """

    data: Source
    labels: Array | str | None = None
    ids: Array | str | None = None
    read: ReadOptions = field(default_factory=ReadOptions)
    params: BuildParams = field(default_factory=BuildParams)
    name: str | None = None
    overwrite: bool = False
    base: str | None = None
    append: bool = True
    encoder_function: Callable[[list[Any]], Any] | None = None
    warnings: list[str] = field(default_factory=list)
    label_field: int | None = None

    def __post_init__(self) -> None:
        if self.base is None and not self.append:
            raise InputError("append is false, so the request needs a base to place the rows on")

    def to_json(self) -> dict[str, Any]:
        """Return the body of POST /builds, which is also the `request` of a stored job.

        Its digest is the key of a cached job result, so every field is present, even with its default value.

        Raises:
            TypeError: `data`, `labels` or `ids` is an array or a path, and has to be uploaded first.
        """
        for name in SOURCE_FIELDS:
            if not isinstance(getattr(self, name), str | None):
                raise TypeError(f"{name} must be replaced by an upload id before the request is serialized")
        body = asdict(self)
        del body["encoder_function"]
        return body

    @classmethod
    def from_json(cls, body: Mapping[str, Any]) -> Self:
        """Parse the result of `to_json`. Missing fields take their defaults.

        Raises:
            InputError: A value is invalid.
        """
        params = BuildParams(**body.get("params", {}))
        read = ReadOptions(**body.get("read", {}))
        return cls(**{**body, "params": params, "read": read})


@contextmanager
def open_build_request(
    data: Any,
    labels: PerRowValues,
    options: Mapping[str, Any],
    *,
    base: Index | None = None,
    append: bool = True,
) -> Iterator[BuildRequest]:
    """Validate the arguments of `build`, `extend` or `place`, and yield them as a request.

    A table or dataset is written to a temporary file, which exists until the context exits.
    """
    read_names = [option.name for option in fields(ReadOptions)]
    param_names = [] if base else [param.name for param in fields(BuildParams)]
    valid_names = ["ids", "name", "overwrite", *read_names, *param_names]
    unknown_names = sorted(options.keys() - valid_names)
    if unknown_names:
        raise InputError(
            f"unknown parameter {', '.join(unknown_names)}; valid parameters are {', '.join(valid_names)}"
        )
    encoder_function = options["encoder"] if callable(options.get("encoder")) else None
    if encoder_function is not None:
        options = {**options, "encoder": FUNCTION_ENCODER}
    read = ReadOptions(**{name: options[name] for name in read_names if name in options})
    params = BuildParams(**{name: options[name] for name in param_names if name in options})
    index_name = None if options.get("name") is None else check_name(options["name"])
    overwrite = check_flag("overwrite", options.get("overwrite", False))
    with ExitStack() as stack:
        selects_columns = any(map(_is_column_name, (labels, options.get("ids"))))
        selects_columns |= any(getattr(read, name) for name in COLUMN_LIST_OPTIONS)
        context = SourceContext(
            lambda: stack.enter_context(open_temporary_directory()),
            base,
            selects_columns,
        )
        source, dataset_labels, warnings, label_field = resolve_source(data, context)
        row_count = len(source) if isinstance(source, ChunkedArray) else None
        request = BuildRequest(
            data=source,
            labels=_resolve_column(dataset_labels if labels is None else labels, _convert_labels, row_count),
            ids=_resolve_column(options.get("ids"), as_ids, row_count),
            read=read,
            params=params,
            name=index_name,
            overwrite=overwrite,
            base=base.id if base else None,
            append=append,
            encoder_function=encoder_function,
            warnings=list(warnings),
            label_field=label_field,
        )
        if isinstance(source, ChunkedArray):
            source.check_finite()
        yield request


def _is_column_name(value: object) -> bool:
    # An int is a column's position. isinstance would also accept a bool.
    return type(value) is int or (isinstance(value, str) and not value.endswith(".npy"))


def _convert_labels(labels: Any, row_count: int | None) -> Array:
    as_sets = False
    if is_hugging_face(labels):
        from typicality.request.hugging_face import read_label_column

        labels, as_sets = read_label_column(labels)
    return as_label_array(labels, row_count, as_sets=as_sets)


def _resolve_column(
    values: PerRowValues, convert: Callable[[Any, int | None], Array], row_count: int | None
) -> Array | str | None:
    """Return a column name or a validated array. `row_count` is None unless the data is an array."""
    if values is None:
        return None
    if not _is_column_name(values):
        return convert(values, row_count)
    values = str(values)
    if row_count is not None:
        raise InputError(f"{values!r} would name a column, but the data is an array: pass one value per row")
    return values


def check_base_index(index: Index) -> Index:
    """Return `index`, the first argument of `extend` or `place`, if a store can hold it."""
    if not isinstance(index, Index):
        raise InputError(f"index must be an Index, not {type(index).__name__}")
    if "subset_of" in index.info:
        raise InputError("index is a subset, which no store holds: pass the index that it was taken from")
    return index
