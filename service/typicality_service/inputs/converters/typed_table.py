"""Read a table, select its feature, label and id columns, and infer the types of its string columns."""

from dataclasses import dataclass, field, replace

import pyarrow as pa

from typicality.errors import InputError
from typicality.request.files import FileSelection
from typicality.request.read_options import ReadOptions
from typicality_service.inputs.cells import Column, normalize_unicode, nullify_missing, trim_whitespace
from typicality_service.inputs.converters.context import ConverterContext
from typicality_service.inputs.converters.raw_table import RawTable, read_raw_table
from typicality_service.inputs.errors import translate_read_errors
from typicality_service.inputs.inheritance import BaseSchema
from typicality_service.inputs.readers.features import Feature, find_feature, read_features
from typicality_service.inputs.readers.webdataset import KEY_COLUMN, LABEL_COLUMNS
from typicality_service.inputs.tables.bookkeeping import (
    INDEX_NAME,
    find_row_number_columns,
    find_tokenizer_columns,
)
from typicality_service.inputs.tables.column_names import (
    flatten_columns,
    resolve_column_name,
    resolve_column_names,
)
from typicality_service.inputs.tables.keys import are_class_codes, parse_label_lists
from typicality_service.inputs.tables.kinds import create_unusable_column_error, is_list_type, is_string_type
from typicality_service.inputs.tables.spec import ColumnKind
from typicality_service.inputs.tables.type_inference import Notation, infer_column_types

UNSUPPORTED_FEATURES = ("Audio", "Video", "Pdf", "Nifti", "Mesh")


@dataclass(frozen=True)
class TypedTable:
    """A table's columns and their roles. Equality compares `source` in place of `columns`.

    Attributes:
        source: The table before type inference.
        columns: All columns by name.
        forced_kinds: The kinds that the options or the base index set, which bypass type inference.
        delimiter: The delimiter of a delimited file, and "" for other formats.
        features: The types that the file's metadata declares.
    """

    source: pa.Table
    columns: dict[str, Column] = field(compare=False)
    feature_names: list[str]
    forced_kinds: dict[str, ColumnKind]
    label_name: str | None
    id_name: str | None
    notation: Notation = field(default_factory=Notation)
    delimiter: str = ""
    features: dict[str, Feature] = field(default_factory=dict)

    def get_class_names(self, name: str) -> list[str] | None:
        """Return the names of a `ClassLabel` column. Metadata may outlive a cast, so the type must match."""
        data_type = self.columns[name].type
        is_integer = pa.types.is_integer(data_type.value_type if is_list_type(data_type) else data_type)
        return self.features[name].class_names if is_integer and name in self.features else None


def read_typed_table(
    files: FileSelection, context: ConverterContext, layout_options: ReadOptions
) -> TypedTable:
    """Split the files into cells by `layout_options`, then select and type the columns by the request's."""
    raw = read_raw_table(files, layout_options, context)
    table = _select_columns(raw, files.format, context)
    if context.base.specs:
        table = _apply_base_schema(table, context.base)
    if table.label_name is not None:
        table = _apply_label_type(table, table.label_name, raw, files.format, context)
    table = _infer_types(table, context.request.read)
    stop = 0
    for part in raw.delimited:
        start, stop = stop, stop + len(part.table)
        if start < stop:
            part.check_last_row({name: column[start:stop] for name, column in table.columns.items()})
    if context.base.specs:
        return table
    return _apply_declared_features(
        table if context.request.read.columns else _drop_bookkeeping_columns(table)
    )


def _select_columns(raw: RawTable, format: str, context: ConverterContext) -> TypedTable:
    request = context.request
    options = request.read
    columns = flatten_columns(raw.table)
    label_name = resolve_column_name(request.labels, columns) if isinstance(request.labels, str) else None
    id_name = resolve_column_name(request.ids, columns) if isinstance(request.ids, str) else None
    if context.base.is_plain_array:
        raise InputError("the index was built from an array, so new rows must be an array too")
    if format == "webdataset":
        if request.labels is None and not context.base.specs:
            label_name = next((name for name in LABEL_COLUMNS if name in columns), None)
        if request.ids is None and not context.base.specs:
            id_name = KEY_COLUMN
    forced_kinds: dict[str, ColumnKind] = {}
    for name in resolve_column_names(options.categories, columns):
        forced_kinds[name] = "category"
    for name in resolve_column_names(options.text, columns):
        forced_kinds[name] = "text"
    if context.base.specs:
        feature_names = [resolve_column_name(spec.name, columns) for spec in context.base.specs]
    else:
        hidden_names = {*raw.hidden_names, *(LABEL_COLUMNS if format == "webdataset" else ())}
        hidden_structs = tuple(f"{name}." for name in raw.hidden_names)
        candidates = resolve_column_names(options.columns, columns) or [
            name
            for name in columns
            if not (name in hidden_names or name.startswith(hidden_structs) or INDEX_NAME.fullmatch(name))
        ]
        excluded_names = {label_name, id_name, *resolve_column_names(options.exclude, columns)}
        feature_names = [name for name in dict.fromkeys(candidates) if name not in excluded_names]
    delimiter = raw.delimited[0].delimiter if raw.delimited else ""
    return TypedTable(
        raw.table,
        columns,
        feature_names,
        forced_kinds,
        label_name,
        id_name,
        delimiter=delimiter,
        features=read_features(raw.table.schema),
    )


def _apply_label_type(
    table: TypedTable, name: str, raw: RawTable, format: str, context: ConverterContext
) -> TypedTable:
    """Parse a label column of lists, or exempt it from type inference if its numerals are names."""
    column = table.columns[name]
    task = context.request.params.task
    base = context.base
    has_list_names = any(label.startswith("[") for label in base.label_names)
    if is_string_type(column.type) and name not in table.forced_kinds and not has_list_names:
        lists = parse_label_lists(_trim_strings(column))
        if lists is not None:
            return replace(table, columns=table.columns | {name: lists})
    if table.get_class_names(name) is not None or task == "regression":
        return table
    if base.has_numeric_text_labels and not is_list_type(column.type):
        with translate_read_errors("the labels"):
            column = _trim_strings(column)
        column = nullify_missing(column) if base.has_only_numeric_labels else column
    elif not is_string_type(column.type) or name in table.forced_kinds:
        return table
    elif task != "multilabel" and not base.is_multilabel:
        column = _trim_strings(column)
        is_quoted = raw.delimited[0].are_quoted(column) if raw.delimited else format != "webdataset"
        if base.specs or not are_class_codes(
            column, is_quoted=is_quoted, is_classification=task == "classification"
        ):
            return table
        column = nullify_missing(column)
    return replace(
        table, columns=table.columns | {name: column}, forced_kinds=table.forced_kinds | {name: "category"}
    )


def _drop_bookkeeping_columns(table: TypedTable) -> TypedTable:
    candidates = {name: table.columns[name] for name in table.feature_names if name not in table.forced_kinds}
    tokenizer_names = find_tokenizer_columns(candidates)
    dropped_names = [*find_row_number_columns(candidates), *tokenizer_names]
    feature_names = [name for name in table.feature_names if name not in dropped_names]
    if dropped_names and not feature_names:
        advice = "keep the text column when you tokenize, or " if tokenizer_names else ""
        raise InputError(
            f"the table's only candidates for features are {', '.join(dropped_names)}, which are row "
            f"numbers or a tokenizer's output; {advice}name them in columns= to use them as numbers"
        )
    return replace(table, feature_names=feature_names)


def _apply_declared_features(table: TypedTable) -> TypedTable:
    """Read `ClassLabel` columns as categories, and reject media other than images."""
    declared_kinds: dict[str, ColumnKind] = {}
    for name in table.feature_names:
        feature = find_feature(table.features, name)
        if feature is not None and feature.type_name in UNSUPPORTED_FEATURES:
            raise create_unusable_column_error(
                name if name in table.features else name.rpartition(".")[0], feature.type_name
            )
        if table.get_class_names(name) is not None and not is_list_type(table.columns[name].type):
            declared_kinds[name] = "category"
    return replace(table, forced_kinds=declared_kinds | table.forced_kinds)


def _apply_base_schema(table: TypedTable, base: BaseSchema) -> TypedTable:
    """Replace the forced kinds and the notation of `table` with those of the base index."""
    columns = dict(table.columns)
    forced_kinds: dict[str, ColumnKind] = {}
    date_formats = {}
    for name, spec in zip(table.feature_names, base.specs, strict=True):
        if spec.kind in ("category", "text"):
            forced_kinds[name] = spec.kind
        elif is_string_type(columns[name].type):
            # Type inference would leave a column of only missing-value markers as strings.
            columns[name] = nullify_missing(_trim_strings(columns[name]))
        if spec.name in base.settings.date_formats:
            date_formats[name] = base.settings.date_formats[spec.name]
    # A comma-separated file is another locale's export, unless the base's file was comma-separated too.
    is_comma_separated = table.delimiter == "," and len(columns) > 1
    is_other_locale = is_comma_separated and base.settings.delimiter not in (None, ",")
    notation = Notation(None if is_other_locale else base.settings.decimal, date_formats)
    return replace(table, columns=columns, forced_kinds=forced_kinds, notation=notation)


def _infer_types(table: TypedTable, options: ReadOptions) -> TypedTable:
    used_names = {*table.feature_names, table.label_name}
    string_columns = {
        name: normalize_unicode(_trim_strings(column))
        for name, column in table.columns.items()
        if name in used_names and is_string_type(column.type)
    }
    untyped_columns = {
        name: column for name, column in string_columns.items() if name not in table.forced_kinds
    }
    typed_columns, notation = infer_column_types(
        untyped_columns, options, table.delimiter, table.label_name, table.notation
    )
    return replace(table, columns=table.columns | string_columns | typed_columns, notation=notation)


def _trim_strings(column: Column) -> Column:
    return trim_whitespace(column.cast(pa.large_string()))
