"""An index pins the revision of the encoder that built it."""

import shutil

import huggingface_hub
import pytest

import typicality
from inputs.tiny_models import IMAGES, TEXTS, save_image_model, save_text_model
from processes import Service
from typicality_service.store.store import Store, open_object_store


def build_index(data, encoder, **options):
    return typicality.build(data, encoder=encoder, embedding="none", **options)


def assert_places_own_rows(index, data):
    placement = typicality.place(index, data[:4])
    assert placement.neighbours[:, 0].tolist() == [0, 1, 2, 3]
    assert placement.nearest.max() < 0.01


@pytest.mark.parametrize(
    ("save_model", "prefix", "data"),
    [(save_text_model, "", TEXTS), (save_image_model, "timm/local-dir:", IMAGES)],
    ids=["text", "image"],
)
def test_overwritten_model_directory_is_new_revision(tmp_path, save_model, prefix, data):
    directory = tmp_path / "model"
    encoder = f"{prefix}{directory}"
    save_model(directory, 0)
    first = build_index(data, encoder)
    (directory / "README.md").write_text("A model card")
    save_model(directory / "checkpoint-1", 2)
    assert_places_own_rows(first, data)

    save_model(directory, 1)
    second = build_index(data, encoder)
    save_model(tmp_path / "copy", 1)
    expected = build_index(data, f"{prefix}{tmp_path / 'copy'}", store=tmp_path / "fresh")
    assert first.digest != second.digest == expected.digest
    for operation in (typicality.place, typicality.extend):
        with pytest.raises(typicality.InputError, match="was modified"):
            operation(first, data[:4])
    shutil.rmtree(directory)
    with pytest.raises(typicality.InputError, match="removed"):
        typicality.place(second, data[:4])


@pytest.mark.parametrize(
    ("save_model", "encoder", "repository", "data"),
    [
        (save_text_model, "example/model", "example/model", TEXTS),
        (save_image_model, "timm/test_resnet.r160_in1k", "timm/test_resnet.r160_in1k", IMAGES),
    ],
    ids=["text", "image"],
)
def test_index_pins_hub_commit(tmp_path, monkeypatch, save_model, encoder, repository, data):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    directory = tmp_path / f"models--{repository.replace('/', '--')}"
    (directory / "refs").mkdir(parents=True)
    indexes = []
    for seed, commit in enumerate(["a" * 40, "b" * 40]):
        save_model(directory / "snapshots" / commit, seed)
        (directory / "refs/main").write_text(commit)
        indexes.append(build_index(data, encoder))
        assert indexes[-1].info["input"]["fields"][0]["revision"] == commit
    assert indexes[0].digest != indexes[1].digest
    assert_places_own_rows(indexes[0], data)


def test_index_without_revision_is_checked_against_stored_vectors(tmp_path):
    save_text_model(tmp_path, 0)
    index = build_index(TEXTS, str(tmp_path))
    del index.info["input"]["fields"][0]["revision"]
    store = Store(open_object_store())
    store.indexes.delete(index.id)
    store.indexes.save_arrays(index.id, index.arrays, index.info)
    assert_places_own_rows(index, TEXTS)
    assert "revision" in typicality.extend(index, TEXTS[:2]).info["input"]["fields"][0]
    save_text_model(tmp_path, 1)
    with pytest.raises(typicality.InputError, match="was modified since"):
        typicality.place(index, TEXTS[:4])


def test_service_does_not_reuse_cached_result_after_weights_change(tmp_path):
    directory = tmp_path / "model"
    with (
        Service(tmp_path / "store", TYPICALITY_ENCODERS=str(directory)) as service,
        service.client() as client,
    ):
        digests = set()
        for seed in range(2):
            save_text_model(directory, seed)
            digests.add(client.build(TEXTS, encoder=str(directory), embedding="none").digest)
    assert len(digests) == 2
