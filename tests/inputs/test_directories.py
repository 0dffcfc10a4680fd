"""Globs, lists of files, shards, splits and archives."""

import io
import json
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

import typicality
from inputs.fixtures import build_index, encode_npy, encode_png, get_feature_names, write_file
from typicality.request.files import sort_naturally

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame({"key": np.arange(48), "x": RNG.normal(size=48).round(3), "kind": list("ab") * 24})
WRITERS = {
    "parquet": lambda frame, path: frame.to_parquet(path, index=False),
    "jsonl.gz": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "csv": lambda frame, path: frame.to_csv(path, index=False),
}


def write_files(root, paths):
    """Write a random image or the sample table at each path."""
    for name in paths:
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if writer := WRITERS.get(path.name.partition(".")[2]):
            writer(FRAME, path)
        else:
            path.write_bytes(encode_png(RNG.integers(256, size=(4, 4))))
    return root


def write_tar(path, members):
    with tarfile.open(path, "w") as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


@pytest.mark.parametrize("suffix", WRITERS)
def test_shards_are_read_in_natural_order_or_as_listed(tmp_path, suffix, service):
    paths = [tmp_path / f"part-{number}.{suffix}" for number in range(12)]
    for number, path in enumerate(paths):
        WRITERS[suffix](FRAME[4 * number : 4 * number + 4], path)
    write_file(tmp_path, "private", "notes.txt")
    write_file(tmp_path, "", "_SUCCESS")
    options = {"labels": "kind", "ids": "key", "embedding": "none"}
    expected = typicality.build(FRAME, **options)
    for source in (
        tmp_path,
        f"{tmp_path}/**/*.{suffix}",
        f"{tmp_path}/part-{{0..11}}.{suffix}",
        list(map(str, paths)),
    ):
        assert typicality.build(source, **options).id == expected.id
    with service.client() as client:
        assert client.build(tmp_path / "part-*", **options).digest == expected.digest
        assert client.build([paths[3], paths[0]], **options).ids.tolist() == [12, 13, 14, 15, 0, 1, 2, 3]
    for source, cause in [
        (tmp_path / "none*", "no such file"),
        ([paths[0], tmp_path / "gone.csv"], "gone.csv"),
        (paths[:1] * 2, "twice"),
    ]:
        with pytest.raises(typicality.InputError, match=cause):
            typicality.build(source)


def test_npy_shards_are_one_array(tmp_path):
    data = RNG.normal(size=(24, 3))
    for number, part in enumerate(np.split(data, 12)):
        np.save(tmp_path / f"train-{number}.npy", part)
    assert build_index(tmp_path / "*.npy").id == build_index(data).id
    np.save(tmp_path / "test-0.npy", data)
    with pytest.raises(typicality.InputError, match="several splits"):
        build_index(tmp_path / "*.npy")


def test_only_counters_are_sorted_by_number():
    for expected in (
        ["a-2.pq", "a-10.pq", "b-1.pq"],
        ["10fa.pq", "9b3c.pq"],
        ["k=10/0.pq", "k=2/9.pq", "k=2/10.pq"],
        ["2/a.pq", "10/a.pq"],
    ):
        assert sort_naturally(expected[::-1]) == expected


def test_json_lines_shards_may_be_empty_or_differ_in_fields(tmp_path):
    for name, content in {
        "0": '{"a": 1, "b": null}\n',
        "1": "",
        "2": '{"b": "u", "a": 2.5}\n{"a": 4, "c": 1}\n',
    }.items():
        write_file(tmp_path, content, f"{name}.jsonl")
    fields = build_index(tmp_path).info["input"]["fields"]
    assert [(field["name"], field["missing"]) for field in fields] == [("a", 0), ("b", 2), ("c", 2)]


def test_partitioned_parquet_from_polars_is_read(tmp_path):
    pl.from_pandas(FRAME).with_columns(part=pl.col("key") % 3).write_parquet(
        tmp_path, partition_by=["kind", "part"]
    )
    index = build_index(tmp_path, "kind", ids="key")
    expected = pl.read_parquet(tmp_path)
    assert (index.ids.tolist(), index.labels.tolist()) == (
        expected["key"].to_list(),
        expected["kind"].to_list(),
    )


@pytest.mark.parametrize("dtype", ["<f2", "<f4", ">f8", "<i4"])
@pytest.mark.parametrize("shape", [(6,), (2, 3)])
def test_webdataset_arrays_give_the_index_of_the_same_records(tmp_path, dtype, shape):
    arrays = (100 * RNG.normal(size=(24, *shape))).astype(dtype)
    members = []
    for row, array in enumerate(arrays):
        members += [(f"{row}.npy", encode_npy(array))] if row != 5 else []
        members += [(f"{row}.cls", b"%d" % (row % 3)), (f"{row}.caption", b"uv"[row % 2 :])]
    path = write_tar(tmp_path / "shard.tar", members)
    records = [
        {"npy": None if row == 5 else array.tolist(), "caption": "uv"[row % 2 :]}
        for row, array in enumerate(arrays)
    ]
    expected = build_index(records, np.arange(24) % 3, ids=list(map(str, range(24))))
    index = build_index(path)
    assert index.digest == expected.digest
    assert index.info["input"]["fields"] == expected.info["input"]["fields"]


def test_webdataset_of_empty_vectors_has_no_feature(tmp_path):
    contents = {"npy": encode_npy(np.zeros(0)), "cls": b"1"}
    members = [(f"{key}.{suffix}", content) for key in "abc" for suffix, content in contents.items()]
    with pytest.raises(typicality.InputError, match="no column left"):
        build_index(write_tar(tmp_path / "shard.tar", members))


def test_webdataset_matrix_among_vectors_is_named(tmp_path):
    arrays = {"a": np.ones(4), "b": np.zeros(4), "c": np.ones((2, 2))}
    members = [
        member
        for key, array in arrays.items()
        for member in [(f"{key}.npy", encode_npy(array)), (f"{key}.cls", b"1")]
    ]
    with pytest.raises(typicality.InputError, match=r"vector of floats.*shape \(2, 2\)") as raised:
        build_index(write_tar(tmp_path / "shard.tar", members))
    assert "c.npy" in str(raised.value)


def test_webdataset_shards_give_images_labels_and_keys(tmp_path, service):
    pixels = RNG.integers(256, size=(24, 5, 5), dtype=np.uint8)
    keys = [f"{100 - row:04}" for row in range(24)]
    for shard in range(12):
        members = [
            member
            for row in (2 * shard, 2 * shard + 1)
            for member in [
                (f"{keys[row]}.{'png' if row else 'jpg'}", encode_png(pixels[row])),
                (f"{keys[row]}.json", json.dumps({"width": row, "size": "sl"[row % 2]}).encode()),
                (f"{keys[row]}.cls", b"%d\n" % (row % 3)),
            ][: 2 if row == 5 else 3]
        ]
        write_tar(tmp_path / f"shard-{shard}.tar", members)
    expected = build_index(pixels, [None if row == 5 else row % 3 for row in range(24)], ids=keys)
    index = build_index(tmp_path, encoder="pixels")
    assert (index.ids.tolist(), get_feature_names(index)) == (keys, ["image"])
    for name in ("labels", "neighbours"):
        assert np.array_equal(index.arrays[name], expected.arrays[name])
    assert build_index(tmp_path, "size", encoder="pixels").labels.tolist() == list("sl") * 12
    extended = typicality.extend(index, tmp_path / "shard-3.tar")
    assert (extended.ids[-2:].tolist(), extended.labels[-2:].tolist()) == (keys[6:8], [0, 1])
    with service.client() as client:
        assert client.build(tmp_path, embedding="none", encoder="pixels").digest == index.digest
        assert client.build(tmp_path / "shard-0.tar", embedding="none", encoder="pixels").labels.tolist() == [
            0,
            1,
        ]
    write_tar(tmp_path / "shard-12.tar", [("a.cls", b"1"), ("b.cls", b"1"), ("a.png", b"")])
    with pytest.raises(typicality.InputError, match="'a' are not adjacent"):
        build_index(tmp_path)


@pytest.mark.parametrize(
    "paths",
    [
        ["train/cat/1.png", "test/cat/1.png"],
        ["set/seg_train/1.png", "set/seg_val/2.png"],
        ["cat/Training/1.png", "cat/Testing/2.png"],
        ["train2017/1.png", "val2017/2.png"],
        ["train_1f.png", "test_c2.png"],
        ["img_train_1.png", "img_val_22.png"],
        ["Train_Images/cat/1.png", "test/2.png"],
        ["data/train-00000-of-00001-9f.parquet", "data/validation-00000-of-00001-a0.parquet"],
        ["squad_dev.jsonl.gz", "squad_test.jsonl.gz"],
        ["split=train/0.parquet", "split=test/0.parquet"],
        ["train/0.csv", "test.csv"],
    ],
)
def test_splits_are_never_merged(tmp_path, paths):
    root = write_files(tmp_path / "root", paths)
    for source in (
        root,
        root / "**",
        [root / path for path in paths],
        shutil.make_archive(tmp_path / "a", "zip", root),
    ):
        with pytest.raises(typicality.InputError, match="several splits"):
            build_index(source, encoder="pixels")


def test_one_split_is_not_a_class_but_a_train_may_be(tmp_path):
    write_files(tmp_path, ["one/train/cat/1.png", "one/train/dog/1.png"])
    assert build_index(tmp_path / "one", encoder="pixels").labels.tolist() == ["cat", "dog"]
    write_files(tmp_path, ["base/train/train_1.png", "base/test tube/test tube 1.png", "new/train/2.png"])
    index = build_index(tmp_path / "base", encoder="pixels")
    assert typicality.extend(index, tmp_path / "new").labels.tolist() == ["test tube", "train", "train"]
    write_files(tmp_path, [f"table/env={name}/0.parquet" for name in ("dev", "prod", "test")])
    assert len(build_index(tmp_path / "table")) == 3 * len(FRAME)


def test_released_index_reads_shards_as_its_build_did(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "formats/1.zip", tmp_path)
    frame = pd.read_csv(tmp_path / "table.csv")
    (tmp_path / "new").mkdir()
    for name, rows in {"train-10": [4], "train-2": [6], "test": [2]}.items():
        frame.iloc[rows].to_parquet(tmp_path / f"new/{name}.parquet")
    index = typicality.fetch("sample", store=tmp_path / "store")
    extended = typicality.extend(
        index, tmp_path / "new", frame.columns[-1], ids=frame.columns[0], store=tmp_path / "store"
    )
    assert extended.ids[-3:].tolist() == ["k2", "k4", "k6"]
    assert extended.labels.tolist() == [*index.labels, *index.labels[[2, 4, 6]]]


def test_images_that_are_left_out_are_reported(tmp_path, service):
    skipped = [".hidden/1.png", "cat/3.gif", "loose.png"]
    write_files(tmp_path, ["cat/1.png", "dog/deep/2.png", "cat/._1.png", "labels.csv", *skipped])
    with service.client() as client:
        for build in (typicality.build, client.build):
            with pytest.warns(UserWarning, match=f"leaves out 3 .*: {', '.join(skipped)}$"):
                assert build(tmp_path, encoder="pixels", embedding="none").labels.tolist() == ["cat", "dog"]
    with pytest.warns(UserWarning, match="read from the parquet files: plot.png"):
        assert len(build_index(write_files(tmp_path / "table", ["a.parquet", "plot.png"]))) == len(FRAME)


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_zip_members_keep_their_labels_or_raise(tmp_path):
    def write_zip(names):
        with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
            for name in names:
                archive.writestr(name, encode_png(RNG.integers(256, size=(4, 4))))
        return tmp_path / "a.zip"

    index = build_index(write_zip(["set\\cat\\", "set\\cat\\1.png", "set\\dog\\1.png"]), encoder="pixels")
    assert (index.labels.tolist(), index.ids.tolist()) == (["cat", "dog"], ["cat/1.png", "dog/1.png"])
    for names in (
        ["a/1.png", "a/1.png"],
        ["a", "a/1.png"],
        ["a/1.png", "a"],
        ["a/1.png", "."],
        ["..\\1.png"],
    ):
        with pytest.raises(typicality.InputError, match=r"^the archive('s member| names a path)"):
            build_index(write_zip(names))


@pytest.mark.parametrize("suffix", ["csv", "jsonl.gz"])
def test_store_path_is_not_read_as_hive_partitions(tmp_path, suffix):
    path = write_files(tmp_path, [f"a.{suffix}"]) / f"a.{suffix}"
    assert build_index(path, store=tmp_path / "x=1/run=2/column0=3").id == build_index(FRAME).id
