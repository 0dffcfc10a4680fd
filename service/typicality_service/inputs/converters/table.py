"""Convert a table to a `Dataset`."""

from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow.compute as pc

from typicality.core.arrays import ChunkedArray
from typicality.request.files import FileSelection
from typicality_service.inputs.converters.context import ConverterContext
from typicality_service.inputs.converters.typed_table import TypedTable, read_typed_table
from typicality_service.inputs.dataset import Dataset
from typicality_service.inputs.encoders.columns import flatten_text
from typicality_service.inputs.encoders.table import encode_table
from typicality_service.inputs.inheritance import inherit_key_columns, read_with_inherited_layout
from typicality_service.inputs.metadata import ReadSettings, describe_input
from typicality_service.inputs.readers.webdataset import KEY_COLUMN
from typicality_service.inputs.tables.keys import convert_id_column, convert_label_column
from typicality_service.inputs.tables.kinds import infer_column_kind
from typicality_service.inputs.tables.spec import ColumnSpec
from typicality_service.inputs.tables.text_hashes import hash_text_columns
from typicality_service.kernels.cpu.minhash import compute_text_signatures


def convert_table(files: FileSelection, context: ConverterContext) -> Dataset:
    """Convert files of any table format."""
    base = context.base
    request = inherit_key_columns(context.request, base.settings.labels, base.settings.ids)
    read_file = partial(read_typed_table, files, replace(context, request=request))
    if files.format in ("parquet", "arrow", "webdataset"):
        table = read_file(request.read)
    else:
        table = read_with_inherited_layout(read_file, request, base)

    specs = base.specs or _infer_specs(table)
    # The base's column names may differ from the table's, in case or by being positions.
    feature_names = table.feature_names if base.specs else [spec.name for spec in specs]
    labels = class_names = None
    if table.label_name is not None:
        class_names = table.get_class_names(table.label_name)
        labels = convert_label_column(
            table.columns[table.label_name], has_class_codes=class_names is not None
        )
    ids = None
    if table.id_name is not None:
        ids = convert_id_column(
            table.columns[table.id_name], as_text=base.has_text_ids or table.id_name == KEY_COLUMN
        )
    columns = [table.columns[name] for name in feature_names]
    specs, features, unscaled_column_mask = encode_table(columns, specs, context.encoder_context)
    rows = ChunkedArray(features)
    rows.check_finite()
    settings = ReadSettings(
        decimal=table.notation.decimal,
        date_formats=table.notation.date_formats,
        labels=table.label_name,
        has_class_codes=True
        if class_names and not base.specs and request.params.task != "regression"
        else None,
        ids=table.id_name,
        delimiter=table.delimiter if table.notation.decimal == "," else None,
        layout=request.read,
    )
    dataset = Dataset(rows, labels, ids, unscaled_column_mask, describe_input(specs, settings))
    dataset.class_names = class_names
    text_columns = [column for column, spec in zip(columns, specs, strict=True) if spec.kind == "text"]
    if text_columns:
        signatures = [
            compute_text_signatures(map(flatten_text, column.to_pylist())) for column in text_columns
        ]
        dataset.text_signatures = np.stack(signatures, axis=1)
    if len(text_columns) > 1:
        dataset.text_hashes = hash_text_columns(
            [map(flatten_text, column.to_pylist()) for column in text_columns]
        )
    return dataset


def _infer_specs(table: TypedTable) -> list[ColumnSpec]:
    """Return an unfitted spec for each feature column that has a value."""
    names = [
        name
        for name in table.feature_names
        if not pc.all(pc.is_null(table.columns[name], nan_is_null=True)).as_py()
    ]
    specs = []
    for name in names:
        kind = table.forced_kinds.get(name)
        if kind is None:
            kind = infer_column_kind(name, table.columns[name], is_only_column=len(names) == 1)
        specs.append(ColumnSpec(name, kind))
    return specs
