"""Array containers, sparse matrices, texts and images."""

import json
import shutil
import tracemalloc

import datasets
import numpy as np
import pytest
import safetensors.torch
import scipy.sparse
import torch
import zarr
from PIL import Image

import typicality

RNG = np.random.default_rng(0)
DATA = RNG.integers(200, size=(50, 6)).astype(np.float32)
LABELS = np.arange(50) % 3
TOPICS = ["rain snow wind storm cloud frost sunshine", "goal match striker referee league keeper penalty"]
TEXTS = [" ".join(RNG.choice(TOPICS[row % 2].split(), 6)) for row in range(80)]


def build_index(*arguments, **options):
    return typicality.build(*arguments, embedding="none", **options)


def compute_neighbour_purity(index, labels):
    return (labels[index.neighbours[:, :5]] == labels[:, None]).mean()


def test_array_containers_and_datasets_give_same_digest_as_array(tmp_path, service):
    members = {"x": DATA, "y": LABELS, "x_test": DATA[:7]}
    np.savez_compressed(tmp_path / "a.npz", **members)
    tensors = {name: torch.tensor(array) for name, array in members.items()}
    safetensors.torch.save_file(tensors | {"x": tensors["x"].bfloat16()}, tmp_path / "a.safetensors")
    zarr.save_group(tmp_path / "a.zarr", **members)
    expected = build_index(DATA, LABELS).digest
    with service.client() as client:
        for name in ("a.npz", "a.safetensors", "a.zarr"):
            assert build_index(tmp_path / name, "y").digest == expected
            assert client.build(tmp_path / name, "y", embedding="none").digest == expected
            with pytest.raises(typicality.InputError, match="columns="):
                build_index(tmp_path / name)
    assert build_index(zarr.open_array(tmp_path / "a.zarr/x"), LABELS).digest == expected
    assert build_index(torch.utils.data.TensorDataset(tensors["x"], tensors["y"])).digest == expected


def test_map_style_dataset_supplies_text_labels():
    class PairDataset:
        def __len__(self):
            return len(DATA)

        def __getitem__(self, row):
            return DATA[row], f"class {LABELS[row]}"

    assert build_index(PairDataset()).id == build_index(DATA, [f"class {label}" for label in LABELS]).id
    assert build_index(DATA[:3], ["a", np.nan, "b"]).labels.tolist() == ["a", None, "b"]


class FailOnUnpickle:
    def __reduce__(self):
        return pytest.fail, ("unpickled",)


@pytest.mark.parametrize(("save", "name"), [(np.save, "a.npy"), (np.savez, "a.npz")])
def test_pickled_array_raises_without_being_unpickled(tmp_path, save, name):
    save(tmp_path / name, np.array([FailOnUnpickle()] * 3))
    with pytest.raises(typicality.InputError, match="pickled"):
        build_index(tmp_path / name)


def test_sparse_matrix_is_never_made_dense():
    row_count = 2000
    labels = np.arange(row_count) % 4
    columns = (labels[:, None] * 40 + RNG.integers(40, size=(row_count, 15))) * 50_000
    matrix = scipy.sparse.coo_array(
        (np.ones(columns.size), (np.repeat(np.arange(row_count), 15), columns.ravel())), (row_count, 10**7)
    )
    build_index(matrix.tocsr()[:20])
    tracemalloc.start()
    index = build_index(matrix)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**27  # less than two dense rows
    assert compute_neighbour_purity(index, labels) == 1
    assert typicality.place(index, matrix.tocsr()[:5]).neighbours[:, 0].tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(typicality.InputError, match="NaN or infinity"):
        build_index(matrix * np.inf)


@pytest.mark.parametrize("encoder", ["tfidf", None])
def test_text_neighbours_share_topic(encoder):
    index = build_index([*TEXTS, TEXTS[0] + " snow" * 400], encoder=encoder)
    assert compute_neighbour_purity(index, np.arange(81) % 2) > 0.98
    spec = index.info["input"]["fields"][0]
    assert spec["encoder"] == (encoder or "sentence-transformers/all-MiniLM-L6-v2")
    assert spec["truncated"] == (0 if encoder == "tfidf" else 1)
    assert typicality.place(index, ["storm and rain", "the referee"]).neighbours[:, 0].tolist()[1] % 2 == 1


def test_encode_stage_is_cached():
    build_index(TEXTS, encoder="tfidf")
    reported_stages = set()
    build_index(TEXTS, encoder="tfidf", seed=3, progress=lambda stage, _: reported_stages.add(stage))
    assert "neighbours" in reported_stages
    assert "encode" not in reported_stages


def test_long_system_prompt_does_not_truncate_user_messages(tmp_path):
    chats = [
        [{"role": "system", "content": "Be kind. " * 300}, {"role": "user", "content": text}]
        for text in TEXTS[:24]
    ]
    (tmp_path / "chat.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    assert build_index(tmp_path / "chat.jsonl").info["distinct"] == 24


def test_build_warns_when_encoded_rows_are_mostly_duplicates():
    with pytest.warns(UserWarning, match="collapse into 1 distinct"):
        build_index([f"the same words {row}x" for row in range(30)], encoder="tfidf")


@pytest.fixture
def image_directory(tmp_path, digits):
    """Return a directory of images, and their pixels by relative path, in torchvision's order."""
    pixels = (digits[0][:40].reshape(-1, 8, 8) * 15).astype(np.uint8)
    images = {}
    for row, image in enumerate(pixels):
        subdirectory = "sub/" if row > 30 else ""
        suffix = "PNG" if row % 2 else "bmp"
        path = f"class {digits[1][row]}/{subdirectory}{row}.{suffix}"
        (tmp_path / "set" / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).convert(["L", "RGB", "P"][row % 3]).save(tmp_path / "set" / path)
        images[path] = image
    for ignored_name in ("README.txt", ".DS_Store", "class 0/._0.png"):
        (tmp_path / "set" / ignored_name).write_text("no image")
    sorted_paths = sorted(images, key=lambda path: path.rpartition("/"))
    return tmp_path / "set", {path: images[path] for path in sorted_paths}


def test_image_directory_gives_ids_labels_and_pixels(image_directory, service, tmp_path):
    directory, expected = image_directory
    index = build_index(directory, encoder="pixels")
    assert index.ids.tolist() == list(expected)
    assert index.labels.tolist() == [path[:7] for path in expected]
    assert np.array_equal(index.neighbours, build_index(np.stack(list(expected.values()))).neighbours)
    archive_path = shutil.make_archive(tmp_path / "packed", "zip", tmp_path, "set")
    assert build_index(archive_path, encoder="pixels").id == index.id
    table = datasets.Dataset.from_dict({"image": [str(directory / path) for path in expected]})
    assert np.array_equal(
        build_index(table.cast_column("image", datasets.Image()), encoder="pixels").neighbours,
        index.neighbours,
    )
    with service.client() as client:
        assert client.build(directory, embedding="none", encoder="pixels").digest == index.digest
        upload_path = service.store / "default/uploads" / client.jobs()[0]["request"]["data"] / "data"
    assert b"README" not in upload_path.read_bytes()
    (directory / "class 1/broken.jpg").write_text("no image")
    with pytest.raises(typicality.InputError, match=r"class 1/broken\.jpg"):
        build_index(directory, encoder="pixels")


def test_16_bit_and_exif_rotated_images_equal_original(tmp_path):
    pixels = RNG.integers(256, size=(64, 64), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    Image.fromarray(pixels.astype(np.uint16) * 257).save(tmp_path / "b.png")
    exif = Image.Exif()
    exif[0x0112] = 3  # orientation: rotated by 180 degrees
    Image.fromarray(pixels[::-1, ::-1]).save(tmp_path / "c.png", exif=exif)
    Image.fromarray(pixels.T).save(tmp_path / "d.png")
    assert [rows.tolist() for rows in build_index(tmp_path, encoder="pixels").near_duplicates()] == [
        [0, 1, 2]
    ]


def test_images_use_default_timm_encoder(image_directory):
    index = build_index(image_directory[0])
    assert (index.info["features"], index.info["input"]["encoders"]) == (512, ["timm/resnet18.a1_in1k"])
    assert (index.labels[index.neighbours[:, 0]] == index.labels).mean() > 0.4
