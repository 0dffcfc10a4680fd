"""Tasks, missing labels, class codes and label matrices, from the request to each consumer of an index."""

import csv
import io
import json
import re

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import torch

import typicality
from inputs.fixtures import build_index, write_file
from typicality.core.label_arrays import as_label_array
from typicality.index.label_alignment import find_label_mismatch
from typicality_service.building.label_encoding import infer_task
from typicality_service.cli import main
from typicality_service.cli.indexes import _select_rows

RNG = np.random.default_rng(0)
ROW_COUNT = 240
CLASSES = np.arange(ROW_COUNT) % 3
DATA = 8 * np.eye(3, 4)[CLASSES] + RNG.normal(size=(ROW_COUNT, 4))
ONE_HOT = np.eye(3)[CLASSES]
IS_MISSING = RNG.random(ROW_COUNT) < 0.5
WRONG_ROWS = np.flatnonzero(~IS_MISSING)[[5, 40, 80]]
SETS = [[["a"], ["a", "b"], ["b", "c", "d"]][label] for label in CLASSES]
INDICATORS = np.array([[name in row for name in "abcd"] for row in SETS])


def mask_values(values, missing_value=None):
    return [
        missing_value if is_missing else value for value, is_missing in zip(values, IS_MISSING, strict=True)
    ]


def corrupt(values):
    """Give each of WRONG_ROWS the label of the next row, which is in another cluster."""
    values = list(values)
    for row in WRONG_ROWS:
        values[row] = values[row + 1]
    return values


LABEL_FORMS = {
    "integers": (CLASSES.tolist(), "classification"),
    "strings": (["abc"[label] for label in CLASSES], "classification"),
    "probabilities": ((0.7 * ONE_HOT + 0.1).tolist(), "classification"),
    "prices": ((1000 + 5000 * CLASSES + RNG.integers(200, size=ROW_COUNT)).tolist(), "regression"),
    "targets": ((5 * ONE_HOT + RNG.normal(size=(ROW_COUNT, 3)) / 10).tolist(), "regression"),
    "sets": (SETS, "multilabel"),
}


@pytest.mark.parametrize("name", LABEL_FORMS)
def test_unlabelled_rows_cast_no_vote_and_are_never_suspects(name, tmp_path):
    values, task = LABEL_FORMS[name]
    index = typicality.build(DATA, mask_values(corrupt(values)))
    assert (index.task, index.info["task"], index.info["unlabelled"]) == (task, task, IS_MISSING.sum())
    suspects = index.suspect_labels(ROW_COUNT)
    assert set(suspects[:3]) == set(WRONG_ROWS)
    assert not IS_MISSING[suspects].any()
    assert np.median(index.agreement[~IS_MISSING]) == 1
    assert not set(index.strata[IS_MISSING]) & set(index.strata[~IS_MISSING])
    assert all(np.isfinite(array).all() for key, array in index.arrays.items() if key != "labels")

    index.export(tmp_path / "rows.parquet")
    index.export(tmp_path / "rows.csv")
    for frame in (pd.read_parquet(tmp_path / "rows.parquet"), pd.read_csv(tmp_path / "rows.csv")):
        assert np.array_equal(frame.filter(like="label").isna().all(axis=1), IS_MISSING)
    json.dumps(_select_rows(index, "most-typical", 20), allow_nan=False)
    assert len(index.plot("label").collections[0].get_offsets()) == ROW_COUNT

    for rows in (IS_MISSING, ~IS_MISSING):
        subset = index.subset(rows)
        assert subset.task == task
        assert bool(len(subset.suspect_labels())) == (rows is not IS_MISSING)
    extended = typicality.extend(index, DATA[:4] + 0.1, [None, *values[1:4]])
    assert (extended.task, extended.info["unlabelled"]) == (task, IS_MISSING.sum() + 1)
    assert np.array_equal(extended.labels[-3:], build_index(DATA, values).labels[1:4])
    assert typicality.extend(index, DATA[:2] + 0.1, [None, None]).info["unlabelled"] == IS_MISSING.sum() + 2
    for sampler in (typicality.AdaptiveSampler(index, 16, epochs=1), typicality.StratifiedSampler(index, 16)):
        assert np.isfinite(next(sampler.batches()).weights).all()


@pytest.mark.parametrize("name", LABEL_FORMS)
def test_service_builds_and_shows_partial_labels(name, service):
    labels = mask_values(LABEL_FORMS[name][0])
    with service.client() as client:
        index = client.build(DATA, labels)
        assert np.array_equal(
            index.arrays["labels"], build_index(DATA, labels).arrays["labels"], equal_nan=True
        )
        content = client._send_request("GET", f"/indexes/{index.id}/map").content
        assert np.array_equal(np.load(io.BytesIO(content))[3] < 0, IS_MISSING)
        for row in (IS_MISSING.argmax(), IS_MISSING.argmin()):
            record = client._send_request("GET", f"/indexes/{index.id}/rows/{row}").json()
            assert (record["label"] is None) == IS_MISSING[row]


@pytest.mark.parametrize(
    "values", [CLASSES.tolist(), LABEL_FORMS["strings"][0], (CLASSES + DATA[:, 3]).tolist()]
)
def test_missing_label_is_the_same_in_every_container(values, tmp_path):
    labels = mask_values(values)
    expected = build_index(DATA, labels)
    assert np.array_equal(pd.isna(expected.labels), IS_MISSING)
    assert expected.labels[~IS_MISSING].tolist() == np.array(values)[~IS_MISSING].tolist()
    for container in (
        mask_values(values, np.nan),
        mask_values(values, pd.NA),
        pd.Series(labels),
        pd.Series(labels).convert_dtypes(),
        pd.Series(labels, dtype="category"),
        pl.Series(labels),
        pa.array(labels),
        np.array(labels, object),
        np.ma.array(values, mask=IS_MISSING),
    ):
        assert build_index(DATA, container).id == expected.id
    frame = pd.DataFrame(DATA, columns=list("pqrs")).assign(y=labels)
    for table in (frame, frame.to_dict("records"), write_file(tmp_path, frame.to_csv(index=False))):
        assert build_index(table, "y").digest == expected.digest


def test_unlabelled_rows_are_one_more_group_and_minus_one_is_a_class():
    index = build_index(DATA, mask_values(CLASSES - 1), per_class=True)
    assert list(index.class_shares()) == [-1, 0, 1]
    assert np.isin(np.flatnonzero(IS_MISSING), index.high).mean() == pytest.approx(0.5, abs=0.02)
    sampler = typicality.StratifiedSampler(index, 40, strata="classes")
    assert IS_MISSING[next(sampler.batches()).indices].mean() == pytest.approx(IS_MISSING.mean(), abs=0.05)
    rows = np.arange(60)
    assert find_label_mismatch(rows, index, np.where(IS_MISSING, 7, CLASSES)[rows]) is None
    assert find_label_mismatch(rows, index, RNG.permutation(CLASSES)[rows]) is not None


def test_data_without_any_label_builds_with_a_warning():
    with pytest.warns(UserWarning, match="every label is missing"):
        index = build_index(DATA, [None] * ROW_COUNT)
    assert (len(index.suspect_labels()), index.class_shares()) == (0, {})
    assert list(typicality.extend(index, DATA[:2], ["a", "b"]).class_shares()) == ["a", "b"]


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (RNG.integers(100_000, 900_000, 50), "regression"),
        (RNG.lognormal(7, 1, 20_000).astype(int) + 300, "regression"),
        (RNG.integers(50, 400, 20_000) * 1000, "regression"),
        (RNG.permutation(500), "classification"),
        (np.arange(5000.0) % 200, "regression"),
        (RNG.integers(1000, size=1500), "classification"),
        (RNG.choice(RNG.integers(10**9, size=300), 6000), "classification"),
        (np.arange(6000) % 300 + 1000, "classification"),
        (np.array([-1.0, 1.0]), "classification"),
    ],
)
def test_task_of_integers_is_inferred(labels, expected):
    assert infer_task(as_label_array(labels)) == expected


def test_declared_task_overrides_inference_and_survives_subset_and_extend(service):
    with service.client() as client:
        index = client.build(DATA, corrupt(CLASSES), task="regression", embedding="none")
    assert (index.task, index.class_shares(), index.labels.tolist()) == ("regression", {}, corrupt(CLASSES))
    assert index.subset(np.arange(50)).task == "regression"
    local = build_index(DATA, CLASSES, task="regression")
    assert typicality.extend(local, DATA[:2], [1, 2]).task == "regression"
    halves = build_index(DATA, CLASSES / 2, task="classification")
    assert list(halves.class_shares()) == ["0", "0.5", "1"]
    assert typicality.extend(halves, DATA[:2], [1, 0]).labels[-2:].tolist() == ["1", "0"]
    prices = LABEL_FORMS["prices"][0]
    assert build_index(DATA, prices).subset(np.arange(10)).task == "regression"
    assert len(build_index(DATA, prices, task="classification").class_shares()) == len(set(prices))


@pytest.mark.parametrize(
    ("labels", "task", "cause"),
    [
        (LABEL_FORMS["strings"][0], "regression", "must be numbers"),
        (SETS, "regression", "not label sets"),
        (SETS, "classification", "several in rows 1, 2"),
        (INDICATORS, "classification", "sum to 1"),
        (DATA * 9, "multilabel", "lists of classes"),
        ([np.inf, None, *CLASSES[2:]], "auto", "infinite in row 0"),
        (np.zeros((ROW_COUNT, 2, 2)), "auto", "shape"),
        (CLASSES, "ranking", "task must be one of"),
    ],
)
def test_labels_that_contradict_the_task_raise(labels, task, cause):
    with pytest.raises(typicality.InputError, match=cause):
        build_index(DATA, labels, task=task)


def test_command_takes_and_reports_the_task(tmp_path, capsys):
    path = write_file(tmp_path, pd.DataFrame({"x": DATA[:, 0], "y": CLASSES}).to_csv(index=False))
    assert main(["build", str(path), "--labels", "y", "--task", "regression", "--embedding", "none"]) == 0
    assert re.search(r"task +regression", capsys.readouterr().out)


def test_one_hot_and_soft_labels_guide_samplers_as_their_classes_do():
    expected = build_index(DATA, corrupt(CLASSES))
    one_hot = np.array(corrupt(ONE_HOT))
    for labels in (one_hot, torch.tensor(one_hot).long(), pd.get_dummies(np.array(corrupt(CLASSES)))):
        assert build_index(DATA, labels).digest == expected.digest
    soft = build_index(DATA, 0.7 * one_hot + 0.1)
    assert np.allclose(soft.labels, 0.7 * one_hot + 0.1)
    for name in ("order", "strata", "agreement", "doubt"):
        assert np.array_equal(soft.arrays[name], expected.arrays[name])


def test_label_sets_are_the_same_in_every_form(tmp_path):
    expected = build_index(DATA, INDICATORS)
    assert np.array_equal(expected.labels, INDICATORS)
    indices = [np.flatnonzero(row).tolist() for row in INDICATORS]
    for labels in (SETS, indices, list(map(set, SETS)), pd.Series(SETS), scipy.sparse.csr_array(INDICATORS)):
        assert build_index(DATA, labels).digest == expected.digest
    frame = pd.DataFrame(DATA, columns=list("pqrs"))
    assert build_index(frame.assign(y=SETS), "y").digest == expected.digest
    for cells in (
        SETS,
        indices,
        ["|".join(row) for row in SETS],
        [",".join(map(str, row)) for row in indices],
    ):
        path = write_file(tmp_path, frame.assign(y=cells).to_csv(index=False))
        assert build_index(path, "y", task="multilabel").digest == expected.digest
    extended = typicality.extend(build_index(DATA, SETS), DATA[:2], [["A", "d"], []])
    assert extended.info["label_names"] == ["A", "a", "b", "c", "d"]
    assert extended.columns()["label"][-4:].tolist() == ["a|b", "b|c|d", "A|d", ""]


@pytest.mark.parametrize(
    "cells",
    [SETS, INDICATORS.astype(int).tolist(), list(ONE_HOT), (0.5 * ONE_HOT + [0.25, 0.25, 0]).tolist()],
)
def test_label_lists_in_a_csv_file_equal_those_in_a_table(tmp_path, cells):
    frame = pd.DataFrame(DATA, columns=list("pqrs")).assign(y=mask_values(cells))
    path = write_file(tmp_path, frame.to_csv(index=False))
    assert build_index(path, "y").digest == build_index(frame, "y").digest


def test_stratified_batches_balance_labels_that_the_features_do_not_predict():
    labels = RNG.random((ROW_COUNT, 4)) < [0.5, 0.3, 0.2, 0.1]

    def compute_variance(index):
        batches = typicality.StratifiedSampler(index, 40, seed=0).batches
        means = [labels[batch.indices].mean(axis=0) for epoch in range(20) for batch in batches(epoch)]
        return np.var(means, axis=0).sum()

    assert compute_variance(build_index(DATA, labels)) < compute_variance(build_index(DATA)) / 2


@pytest.mark.parametrize(
    "codes", [["01", "001", "1"], ["1.1", "1.10", "1.2"], ["250", "250.0", "7"], ["250.1", "401.9", "3.5"]]
)
@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_quoted_codes_stay_apart(tmp_path, codes, suffix):
    frame = pd.DataFrame({"x": DATA[:30, 0], "code": codes * 10})
    frame.loc[4, "code"] = None
    for name, part in (("base", frame), ("new", frame.iloc[[2, 5]])):
        path = tmp_path / f"{name}.{suffix}"
        if suffix == "csv":
            part.to_csv(path, index=False, quoting=csv.QUOTE_NONNUMERIC)
        elif suffix == "jsonl":
            part.to_json(path, orient="records", lines=True)
        else:
            part.to_parquet(path)
    index = build_index(tmp_path / f"base.{suffix}", "code")
    assert index.labels[:5].tolist() == [*codes, codes[0], None]
    assert typicality.extend(index, path).labels[-2:].tolist() == [codes[2]] * 2


def test_unquoted_numbers_in_two_spellings_are_one_class(tmp_path):
    lines = "".join(f"{row / 7},{['1', '1.0', '0'][row % 3]}\n" for row in range(30))
    assert list(build_index(write_file(tmp_path, "x,y\n" + lines), "y").class_shares()) == [0, 1]


@pytest.mark.parametrize("names", [("cat", "\uff43\uff41\uff54"), ("A", "\uff21"), ("\u30ab", "\uff76")])
def test_labels_that_differ_in_unicode_width_are_reported(names):
    with pytest.warns(UserWarning, match="Unicode width"):
        assert len(build_index(DATA, list(names) * (ROW_COUNT // 2)).class_shares()) == 2
