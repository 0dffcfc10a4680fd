"""One long id or label costs memory and storage for its own row only."""

import csv
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import typicality
from typicality.client.upload import Upload
from typicality.core.hashing import digest_array
from typicality.core.labels import as_labels
from typicality.core.strings import WIRE_DTYPE, concatenate_values, pack_terminated, read_terminated
from typicality.request.build_request import open_build_request
from typicality_service.building.builder import Builder
from typicality_service.limits import Limits, estimate_memory
from typicality_service.store.store import Store, open_object_store

ROW_COUNT = 5000
LONG_STRING = "=é" + "x" * 998
DATA = np.random.default_rng(0).normal(size=(40, 2))[np.arange(ROW_COUNT) % 40]
SHORT_IDS = [f"k{row}" for row in range(ROW_COUNT)]
IDS = [LONG_STRING, *SHORT_IDS[1:]]
LABELS = [LONG_STRING, *(f"c{row % 3}" for row in range(1, ROW_COUNT))]
MAX_PEAK_BYTES = 2000 * ROW_COUNT  # one padded copy takes 4,000 bytes per row


def measure_peak_memory(function):
    """Return the function's result, and the peak bytes allocated by its second call."""
    function()  # imports and compiles
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def index():
    return typicality.build(DATA, LABELS, ids=IDS, embedding="none")


@pytest.mark.parametrize(
    "container",
    [
        list,
        pd.Series,
        pl.Series,
        pa.array,
        np.array,
        lambda values: np.array(values, "T"),
        lambda values: [[value] for value in values],
        lambda values: [*map(Path, values)],
    ],
)
def test_no_container_is_padded(container):
    values = container(IDS)
    array, peak_bytes = measure_peak_memory(lambda: as_labels(values))
    assert array.tolist() == IDS
    assert digest_array(array) == digest_array(np.array(IDS))
    assert peak_bytes < MAX_PEAK_BYTES


@pytest.mark.parametrize("seed", range(30))
def test_canonical_form_depends_only_on_values(tmp_path, seed):
    rng = np.random.default_rng(seed)
    lengths = rng.choice([0, 2, 9, 300], size=rng.integers(2, 30), p=[0.2, 0.4, 0.35, 0.05])
    alphabet = ["a", "\0", "\n", "ÿ", "😀", "\udc80"]
    values = ["".join(alphabet[code] for code in rng.integers(6, size=length)) for length in lengths]
    expected = np.array(values)
    array = as_labels(values)
    assert array.tolist() == expected.tolist()
    assert digest_array(array) == digest_array(expected.astype(f"U{max(1, *map(len, array))}"))

    (tmp_path / "upload.npy").write_bytes(b"".join(Upload(array).iter_chunks()))
    split = rng.integers(1, len(values))
    concatenated = concatenate_values(as_labels(values[:split]), as_labels(values[split:]))
    for other in (as_labels(expected), as_labels(tmp_path / "upload.npy"), concatenated):
        assert (other.dtype, digest_array(other)) == (array.dtype, digest_array(array))
    assert digest_array(as_labels([*values[:-1], values[-1] + "b"])) != digest_array(array)
    rows = [read_terminated(pack_terminated(array), row) for row in range(len(array))]
    assert rows == [value.replace("\udc80", "?") for value in expected.tolist()]


def test_numbers_among_strings_become_strings():
    assert as_labels([LONG_STRING, 7, 1.5, "a", True]).tolist() == [LONG_STRING, "7", "1.5", "a", "True"]


@pytest.mark.parametrize(
    ("content", "message"), [(b"a\xffb", "terminator"), (b"\xc3\xff", "not valid UTF-8")]
)
def test_invalid_utf8_array_raises(content, message):
    with pytest.raises(typicality.InputError, match=message):
        as_labels(np.frombuffer(content, WIRE_DTYPE))


def test_table_build_does_not_pad(tmp_path_factory):
    path = tmp_path_factory.mktemp("table") / "rows.parquet"
    pq.write_table(pa.table({"a": DATA[:, 0], "b": DATA[:, 1], "id": IDS, "label": LABELS}), path)
    table_index, peak_bytes = measure_peak_memory(
        lambda: typicality.build(
            path, "label", ids="id", embedding="none", store=tmp_path_factory.mktemp("s")
        )
    )
    assert (table_index.ids.tolist(), table_index.labels.tolist()) == (IDS, LABELS)
    assert peak_bytes < MAX_PEAK_BYTES


def test_saving_aligning_and_exporting_do_not_pad(index, tmp_path):
    def use_index():
        index.save(tmp_path / "index")
        aligned = typicality.Index.load(tmp_path / "index").align(IDS[::-1])
        aligned.export(tmp_path / "rows.csv")
        aligned.export(tmp_path / "rows.parquet")
        return aligned

    aligned, peak_bytes = measure_peak_memory(use_index)
    assert peak_bytes < MAX_PEAK_BYTES
    assert (tmp_path / "index").stat().st_size < 300 * ROW_COUNT
    assert np.array_equal(aligned.density, index.density[::-1])
    table = pq.read_table(tmp_path / "rows.parquet")
    assert (table["id"].to_pylist(), table["label"].to_pylist()) == (IDS[::-1], LABELS[::-1])
    assert pd.DataFrame(aligned.columns())["id"].tolist() == IDS[::-1]
    with (tmp_path / "rows.csv").open(encoding="utf-8-sig") as file:
        assert [row["id"] for row in csv.DictReader(file)] == [*IDS[:0:-1], f"'{LONG_STRING}"]
    assert index.align(["k2", "k1"]).ids.tolist() == ["k2", "k1"]


def test_long_key_or_new_row_does_not_pad_short_ids():
    short_index = typicality.build(DATA, ["a", "b"] * (ROW_COUNT // 2), ids=SHORT_IDS, embedding="none")
    assert (short_index.ids.dtype, short_index.arrays["ids"].shape) == ("U5", (ROW_COUNT, 5))

    def align_unknown_keys():
        with pytest.raises(typicality.InputError, match="2 of the keys"):
            short_index.align([LONG_STRING, LONG_STRING[1:]])

    assert measure_peak_memory(align_unknown_keys)[1] < MAX_PEAK_BYTES
    extended = typicality.extend(short_index, DATA[:1], [LONG_STRING], ids=[LONG_STRING])
    assert (extended.ids.tolist(), extended.labels[-1]) == ([*SHORT_IDS, LONG_STRING], LONG_STRING)
    assert sum(array.nbytes for array in extended.arrays.values()) < 300 * ROW_COUNT
    assert typicality.extend(extended, DATA[:1], ["a"], ids=["new"]).ids[-2:].tolist() == [LONG_STRING, "new"]


def test_memory_estimate_includes_ids(tmp_path):
    memory = estimate_memory(*DATA.shape, typicality.BuildParams(embedding="none")) + MAX_PEAK_BYTES
    builder = Builder(Store(open_object_store(tmp_path)), lambda *_: None, Limits(), memory)
    with open_build_request(DATA, None, {"ids": IDS, "embedding": "none"}) as request:
        assert len(builder.build(request)) == ROW_COUNT
    options = {"ids": [value.ljust(1000) for value in IDS], "embedding": "none"}
    with open_build_request(DATA, None, options) as request, pytest.raises(typicality.TooLargeError):
        builder.build(request)


def test_rest_does_not_pad(index, service, tmp_path):
    with service.client(cache=tmp_path) as client:
        job = client.wait(client.submit(DATA, LABELS, ids=IDS, embedding="none"))
        fetched = client.index(job["index"])
    assert (fetched.id, fetched.digest, fetched.ids.tolist()) == (index.id, index.digest, IDS)
    for field in ("labels", "ids"):
        upload = service.http.get(f"/v1/uploads/{job['request'][field]}").json()
        assert upload["shape"] == [ROW_COUNT]
        assert upload["size"] < 10 * ROW_COUNT
    for row in (0, 1, ROW_COUNT - 1):
        record = service.http.get(f"/v1/indexes/{index.id}/rows/{row}").json()
        assert (record["id"], record["label"]) == (IDS[row], LABELS[row])
