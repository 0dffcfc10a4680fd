"""The stored form of column specs and read settings, and fitting without side effects."""

import json

import numpy as np
import pyarrow as pa
import pytest

import typicality
from typicality_service.inputs.encoders.columns import encode_column
from typicality_service.inputs.metadata import ReadSettings
from typicality_service.inputs.tables.spec import ColumnSpec


@pytest.mark.parametrize(
    "stored",
    [
        {"name": "size", "kind": "number", "missing": 0, "fill": 0.0},
        {"name": "serial", "kind": "category", "missing": 0, "levels": []},
        {"name": "", "kind": "vector", "missing": 2, "fill": [0.5, 1.5], "weight": 0.25},
        {"name": "text", "kind": "text", "encoder": "tfidf", "truncated": 0, "model": "encode-0"},
        {"name": "image", "kind": "image", "encoder": "pixels", "shape": [8, 4], "channels": 1},
        {"name": "data", "kind": "sparse", "width": 200, "model": "encode-0"},
    ],
    ids=lambda stored: stored["kind"],
)
def test_column_spec_round_trips_zero_and_empty_values(stored):
    assert ColumnSpec.from_json(stored).to_json() == stored


@pytest.mark.parametrize(
    "stored",
    [
        {},
        {"labels": "y", "ids": "key", "data": "x"},
        {"decimal": ",", "delimiter": ";", "date_formats": {"when": "%d.%m.%Y"}},
        {"layout": {"header": False, "skip": 0, "encoding": "cp1252"}},
    ],
)
def test_read_settings_round_trip(stored):
    assert json.loads(json.dumps(ReadSettings.from_json(stored).to_json())) == stored


@pytest.mark.parametrize("seed", range(5))
def test_vector_spec_is_complete_before_any_block_is_read(seed):
    rng = np.random.default_rng(seed)
    values = np.where(rng.random((40, 3)) < 0.2, np.nan, rng.normal(size=(40, 3)))
    cells = [*values.tolist(), None]
    split = rng.integers(len(cells))
    column = pa.chunked_array([cells[:split], cells[split:]], pa.list_(pa.float64()))
    block = encode_column(column, ColumnSpec("vector", "vector"), context=None)
    means = np.nanmean(values, axis=0)
    assert block.spec.missing == np.isnan(values).sum() + 1
    assert block.spec.fill == pytest.approx(means)
    expected = np.vstack([np.where(np.isnan(values), means, values), means])
    np.testing.assert_allclose(block.read(slice(0, len(cells))), expected)


def test_extension_counts_its_own_missing_cells_and_keeps_base_fill():
    base = typicality.build(pa.table({"x": [1.0, 2.0, 6.0, None]}), embedding="none")
    extended = typicality.extend(base, pa.table({"x": [100.0, None, None]}))
    assert base.info["input"]["fields"] == [{"name": "x", "kind": "number", "missing": 1, "fill": 2.0}]
    assert extended.info["input"]["fields"] == [{"name": "x", "kind": "number", "missing": 2, "fill": 2.0}]
