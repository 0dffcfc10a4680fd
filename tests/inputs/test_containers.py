"""Hugging Face datasets, torch datasets, lists and Series."""

import io
import wave

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import typicality
from inputs.fixtures import build_index, encode_png, generate_words, get_feature_names, write_file
from typicality.request import hugging_face

RNG = np.random.default_rng(0)
ROW_COUNT = 60
CLASSES = np.arange(ROW_COUNT) % 3
DATA = RNG.normal(size=(ROW_COUNT, 4))
TEXTS = [" ".join(RNG.choice(generate_words(30), 8)) for _ in range(ROW_COUNT)]
NAMES = ["zebra", "2", "ant", "absent"]
PNG_FILES = [encode_png(RNG.integers(256, size=(6, 6, 3))) for _ in range(ROW_COUNT)]


def create_dataset(labels=CLASSES, names=NAMES):
    dataset = datasets.Dataset.from_dict({"x": DATA[: len(labels)], "label": labels})
    return dataset.cast_column("label", datasets.ClassLabel(names=names))


def test_class_label_keeps_its_names_and_codes_and_minus_one_is_unlabelled(tmp_path):
    codes = np.where(np.arange(ROW_COUNT) % 5, CLASSES, -1)
    dataset = create_dataset(codes)
    index = build_index(dataset, "label")
    assert index.labels.tolist() == [None if code < 0 else NAMES[code] for code in codes]
    assert list(index.class_shares()) == NAMES[:3]
    assert np.array_equal(index.subset(codes == 2).arrays["labels"], codes[codes == 2])
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved", num_shards=3)
    for source in (
        tmp_path / "a.parquet",
        tmp_path / "saved",
        dataset.with_format("torch"),
        dataset.to_iterable_dataset(),
        datasets.DatasetDict(train=dataset),
        Subset(dataset, range(ROW_COUNT)),
    ):
        assert build_index(source, "label").id == index.id
    assert np.array_equal(build_index(DATA, dataset["label"]).arrays["labels"], index.arrays["labels"])

    recoded = create_dataset([0, 1, -1], ["ant", "new"])
    assert typicality.extend(index, recoded).labels[-3:].tolist() == ["ant", "new", None]
    frame = pd.DataFrame({"x": list(DATA[:3]), "label": [2, 1, -1]})
    assert typicality.extend(index, frame).labels[-3:].tolist() == ["ant", "2", None]
    integer_index = build_index(dataset.to_pandas(), "label")
    assert typicality.extend(integer_index, dataset).labels.tolist() == codes.tolist() * 2


def test_class_labels_are_categories_as_features_and_sets_as_lists():
    dataset = create_dataset().add_column("tags", [[label, 3] for label in CLASSES])
    dataset = dataset.cast_column("tags", datasets.List(datasets.ClassLabel(names=NAMES)))
    index = build_index(dataset, "tags")
    assert [field["kind"] for field in index.info["input"]["fields"]] == ["vector", "category"]
    assert (index.task, index.columns()["label"][2]) == ("multilabel", "ant|absent")


def test_dataset_formats_and_splits_are_honoured_or_explained(tmp_path):
    dataset = create_dataset().add_column("extra", DATA[:, 0])
    assert get_feature_names(build_index(dataset.with_format("numpy", columns=["x"]), "label")) == ["x"]
    with pytest.warns(UserWarning, match="transform is not applied"):
        assert (
            build_index(dataset.with_transform(dict), "label").digest == build_index(dataset, "label").digest
        )
    splits = datasets.DatasetDict(first=dataset, second=dataset)
    splits.save_to_disk(tmp_path)
    for source in (splits, tmp_path):
        with pytest.raises(typicality.InputError, match="splits first, second"):
            build_index(source)
    assert build_index(dataset["x"]).digest == build_index(DATA).digest


def test_shuffled_images_are_written_in_order_in_bounded_batches(tmp_path, monkeypatch):
    paths = [str(write_file(tmp_path, content, f"{row}.png")) for row, content in enumerate(PNG_FILES)]
    parts = [
        datasets.Dataset.from_dict({"image": cells}) for cells in (PNG_FILES[:9], PNG_FILES[9:40], paths[40:])
    ]
    dataset = datasets.concatenate_datasets([part.cast_column("image", datasets.Image()) for part in parts])
    order = RNG.integers(ROW_COUNT, size=100)
    monkeypatch.setattr(hugging_face, "BATCH_BYTES", 3000)
    hugging_face.write_dataset(dataset.select(order), tmp_path / "a.parquet")
    file = pq.ParquetFile(tmp_path / "a.parquet")
    assert [cell["bytes"] for cell in file.read()["image"].to_pylist()] == [PNG_FILES[row] for row in order]
    assert 2 < file.num_row_groups < 20


def test_lists_of_images_are_averaged():
    cells = [PNG_FILES[row : row + row % 3] for row in range(50)]
    dataset = datasets.Dataset.from_dict(
        {"images": cells}, datasets.Features(images=datasets.List(datasets.Image()))
    )
    pixels = np.array([np.asarray(Image.open(io.BytesIO(content))) for content in PNG_FILES], np.float32)
    means = np.array([pixels[row : row + row % 3].sum(axis=0) / max(row % 3, 1) for row in range(50)])
    index = build_index(dataset, encoder="pixels")
    assert index.info["input"]["fields"][0]["kind"] == "image"
    assert np.array_equal(index.neighbours, build_index(means).neighbours)
    assert "preview" not in index.info["kept"]


@pytest.mark.parametrize("form", ["declared", "record", "bytes", "list", "decoded"])
def test_audio_column_error_names_the_column_and_exclude(form):
    with wave.open(buffer := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(bytes(80))
    record = {"bytes": buffer.getvalue(), "path": "a.wav"}
    cell = {"bytes": record["bytes"], "list": [record], "decoded": {"array": [0.5, 1], "sampling_rate": 8}}
    table = pa.table({"speech": [cell.get(form, record)] * ROW_COUNT, "x": DATA[:, 0]})
    if form in ("declared", "decoded"):
        metadata = datasets.Features(
            speech=datasets.Audio(), x=datasets.Value("float64")
        ).arrow_schema.metadata
        table = table.replace_schema_metadata(metadata)
    with pytest.raises(typicality.InputError, match=r"'speech' .* exclude="):
        build_index(table)
    assert get_feature_names(build_index(table, exclude="speech")) == ["x"]


def test_row_numbers_and_tokenizer_outputs_are_not_features(tmp_path):
    tokens = [list(range(3 + row % 4)) for row in range(ROW_COUNT)]
    frame = pd.DataFrame(
        {"text": TEXTS, "index": RNG.integers(5, size=ROW_COUNT)}, RNG.permutation(ROW_COUNT)
    )
    expected = build_index(frame, encoder="tfidf")
    assert get_feature_names(expected) == ["text", "index"]
    extra = {"idx": frame.index, "row_id": np.arange(ROW_COUNT) * 999.0, "length": list(map(len, tokens))}
    extra |= dict.fromkeys(["input_ids", "chosen_attention_mask", "labels"], tokens)
    dataset = datasets.Dataset.from_pandas(frame.assign(**extra))
    dataset.to_json(tmp_path / "a.jsonl")
    for source in (dataset, tmp_path / "a.jsonl"):
        assert build_index(source, encoder="tfidf").id == expected.id
    by_idx = build_index(dataset, columns="idx")
    assert typicality.place(by_idx, dataset).neighbours[:, 0].tolist() == list(range(ROW_COUNT))
    with pytest.raises(typicality.InputError, match="keep the text column"):
        build_index(dataset.select_columns(["input_ids", "idx"]))


@pytest.mark.parametrize("values", [TEXTS, DATA[:, 0].tolist()])
def test_missing_value_is_the_same_in_a_list_a_series_and_a_table(values):
    options = {"encoder": "tfidf"} if values is TEXTS else {}
    cells = [None, *values[1:]]
    expected = build_index(pd.DataFrame({"x": cells}), **options)
    sources = [pd.Series(cells), pd.Series(cells).convert_dtypes(), pl.Series(cells), pa.array(cells)]
    for missing_value in (None, np.nan, pd.NA, np.float32("nan")):
        sources += [[missing_value, *values[1:]], [{"x": cell} for cell in (missing_value, *values[1:])]]
    for source in sources:
        index = build_index(source, **options)
        assert (index.digest, index.info["input"]["fields"][0]["missing"]) == (expected.digest, 1)


def test_rows_with_missing_values_are_read_as_a_table():
    rows = DATA.tolist()
    rows[3][1], rows[5][0] = None, np.nan
    assert build_index(rows).digest == build_index(pd.DataFrame(rows)).digest


@pytest.mark.parametrize(
    "ids",
    [
        [2**64 - 1 - 2**58 * row for row in range(ROW_COUNT)],
        [-1, *range(2**63, 2**63 + 59)],
        [np.uint64(2**60), *np.arange(2**60 + 1, 2**60 + 60)],
    ],
)
def test_64_bit_ids_in_a_list_are_exact(ids):
    records = [{"x": x, "key": key} for x, key in zip(DATA[:, 0], ids, strict=True)]
    for index in (build_index(DATA, ids=ids), build_index(records, ids="key")):
        assert list(map(int, index.ids)) == list(map(int, ids))
        assert list(map(int, index.align(ids[::-1]).ids)) == list(map(int, ids[::-1]))


def test_images_of_mixed_sizes_equal_their_directory(tmp_path):
    for row in range(20):
        (tmp_path / "ab"[row % 2]).mkdir(exist_ok=True)
        write_file(
            tmp_path / "ab"[row % 2], encode_png(RNG.integers(256, size=(40, 40 + row, 3))), f"{row}.png"
        )
    expected = build_index(tmp_path, encoder="pixels")
    for transform in (None, ToTensor(), np.asarray):
        index = build_index(ImageFolder(tmp_path, transform), encoder="pixels")
        assert index.labels.tolist() == [0] * 10 + [1] * 10
        assert np.array_equal(index.arrays["distances"], expected.arrays["distances"])
    assert typicality.place(index, Subset(ImageFolder(tmp_path), [7])).neighbours[0, 0] == 7
    records = [{"picture": image, "label": label} for image, label in ImageFolder(tmp_path)]
    assert np.array_equal(build_index(records, "label", encoder="pixels").neighbours, expected.neighbours)


def test_dataset_from_a_package_named_datasets_is_a_torch_dataset():
    dataset_class = type("Rows", (TensorDataset,), {"__module__": "datasets.rows"})
    dataset = dataset_class(torch.tensor(DATA), torch.tensor(CLASSES)[:, None, None])
    assert build_index(dataset).id == build_index(DATA, CLASSES).id
    assert build_index(Subset(torch.tensor(DATA), range(ROW_COUNT))).id == build_index(DATA).id


@pytest.mark.parametrize("shape", [(4,), ()])
def test_targets_that_are_not_labels_are_reported(shape):
    items = [(DATA[row], torch.rand(1 + row % 3, *shape)) for row in range(ROW_COUNT)]
    with pytest.warns(UserWarning, match="no labels, field 1 is not used"):
        assert build_index(Subset(items, range(ROW_COUNT))).labels is None


def test_item_fields_are_used_or_reported(service):
    x, y, rows = torch.tensor(DATA), torch.tensor(CLASSES), torch.arange(ROW_COUNT)
    expected = build_index(DATA, CLASSES)
    assert build_index(TensorDataset(x)).digest == build_index(DATA).digest
    assert build_index(TensorDataset(x, torch.eye(3)[y])).digest == expected.digest
    for fields, message in [
        ((x, y, rows), "field 1, field 2 is not"),
        ((x, rows, y), "field 2, field 1 is not"),
    ]:
        with pytest.warns(UserWarning, match=f"the label is {message} used"):
            assert build_index(TensorDataset(*fields)).digest == expected.digest
    with service.client() as client, pytest.warns(UserWarning, match="no labels, field 1 is not used"):
        assert client.build(TensorDataset(x, torch.zeros(ROW_COUNT, 2, 2)), embedding="none").labels is None

    two_inputs = TensorDataset(x[:, :2], x[:, 2:], y)
    with pytest.warns(UserWarning, match="the features are fields 0 and 1, the label is field 2"):
        inferred = build_index(two_inputs)
    explicit = build_index(two_inputs, labels=2)
    assert (inferred.digest, inferred.info["features"]) == (explicit.digest, 4)
    for base in (inferred, explicit):
        extended = typicality.extend(base, Subset(two_inputs, [4, 5]))
        assert (extended.info["distinct"], extended.labels[-2:].tolist()) == (ROW_COUNT, [1, 2])
    assert typicality.extend(build_index(DATA), TensorDataset(x, torch.eye(3)[y])).labels is None
