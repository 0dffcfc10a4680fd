"""The int8 encoders against their libraries, the cache of rows, and users' own encoders."""

import io
import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import timm
import torch
from PIL import Image
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import StaticEmbedding
from sklearn.datasets import load_sample_images
from tokenizers import Tokenizer, models, pre_tokenizers

import typicality
from typicality_service.inputs.encoders import bert, pretrained, revisions, row_cache, runtime, selection
from typicality_service.inputs.encoders.word_tokenizer import WordTokenizer
from typicality_service.inputs.tables.spec import ColumnSpec
from typicality_service.limits import IMAGE_ENCODER, TEXT_ENCODER
from typicality_service.store.garbage_collection import collect_garbage
from typicality_service.store.store import Store, open_object_store

HAS_ONNX_RUNTIME = sys.version_info < (3, 15)  # it has no later build
RNG = np.random.default_rng(0)
WORDS = ["rain", "snow", "wind", "storm", "goal", "match", "league", "keeper", "bank", "card", "loan", "fee"]
TEXTS = list(dict.fromkeys(" ".join(RNG.choice(WORDS, 3 + row % 5)) for row in range(40)))
UNUSUAL_TEXTS = [
    "",
    "今日は雨です",
    "def f(x): return {x: 1}",
    "Où est la gare ? 🙂",
    "rain and snow. " * 200,
]
IMAGES = np.stack(
    [photo[top : top + 96 : 3, 200:296:3] for photo in load_sample_images().images for top in (50, 150, 250)]
)


@pytest.fixture(autouse=True)
def use_int8_on_any_cpu(monkeypatch):
    monkeypatch.setattr(selection, "has_avx2", lambda: True)


def build_index(data, **options):
    return typicality.build(data, **{"embedding": "none", "device": "cpu"} | options)


def get_spec(index):
    return ColumnSpec.from_json(index.info["input"]["fields"][0])


def load_vectors(index, store=None):
    return Store(open_object_store(store)).load_pinned_stage(index, "preview")["vectors"]


def count_words(texts):
    return [[text.split().count(word) for word in WORDS] for text in texts]


def test_int8_text_vectors_match_sentence_transformers_whatever_the_batch():
    texts = [*TEXTS[:12], *UNUSUAL_TEXTS]
    index = build_index(texts)
    spec, vectors = get_spec(index), load_vectors(index)
    assert (spec.precision, spec.truncated) == ("int8", 1)
    expected = SentenceTransformer(TEXT_ENCODER, device="cpu").encode(texts, batch_size=1)
    assert (vectors * expected).sum(axis=1).min() > 0.98
    alone = np.concatenate([pretrained.embed_texts(spec, ("cpu",), [text])[0] for text in texts])
    np.testing.assert_allclose(alone, vectors, atol=1e-6)


def test_tokens_by_word_equal_those_of_the_whole_text():
    path = revisions.download_file(TEXT_ENCODER, revisions.resolve_revision(TEXT_ENCODER), "tokenizer.json")
    tokenizer, reference = WordTokenizer(path, 24), Tokenizer.from_file(str(path))
    reference.no_padding()
    reference.enable_truncation(24)
    pieces = [*WORDS, *"      \t\n\0\x1c\xa0\u0301\u200b.'ÉΣİ雨🙂", "[SEP]", "[", "##s", "x" * 60]
    rng = np.random.default_rng(0)
    texts = ["".join(pieces[i] for i in rng.integers(len(pieces), size=row % 60)) for row in range(600)]
    for text in texts + UNUSUAL_TEXTS:
        assert tokenizer.tokenize_text(text) == reference.encode(text).ids


def test_int8_image_vectors_match_timm_whatever_the_batch(monkeypatch):
    index = build_index(IMAGES, encoder=IMAGE_ENCODER)
    spec, vectors = get_spec(index), load_vectors(index)
    assert spec.input_size == 128
    assert (spec.precision == "int8") == HAS_ONNX_RUNTIME
    model = timm.create_model(IMAGE_ENCODER.removeprefix("timm/"), pretrained=True, num_classes=0).eval()
    config = timm.data.resolve_model_data_config(model) | {"input_size": (3, 128, 128), "crop_pct": 1.0}
    transform = timm.data.create_transform(**config)
    with torch.inference_mode():
        outputs = model(torch.stack([transform(Image.fromarray(image)) for image in IMAGES]))
    expected = torch.nn.functional.normalize(outputs).numpy()
    assert (vectors * expected).sum(axis=1).min() > 0.96
    assert typicality.place(index, IMAGES[3:4]).nearest.max() < 1e-3

    monkeypatch.setattr(selection, "_has_runtime", lambda: False)
    np.testing.assert_allclose(load_vectors(build_index(IMAGES, encoder=IMAGE_ENCODER)), expected, atol=1e-4)
    if HAS_ONNX_RUNTIME:
        with pytest.raises(typicality.InputError, match="needs onnxruntime"):
            typicality.place(index, IMAGES)


def test_large_images_use_full_input_size(monkeypatch):
    monkeypatch.setattr(selection, "_has_runtime", lambda: False)
    files = [io.BytesIO() for _ in range(3)]
    for file, side in zip(files, (32, 1000, 300), strict=True):
        Image.fromarray(IMAGES[0]).resize((side, side)).save(file, "JPEG")
    assert get_spec(build_index(pa.table({"image": [file.getvalue() for file in files]}))).input_size == 224


def test_index_without_precision_encodes_new_rows_in_float32(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(selection, "has_avx2", lambda: False)
        index = build_index(TEXTS)
    assert get_spec(index).precision is None
    assert typicality.place(index, TEXTS[:4]).nearest.max() < 1e-3
    assert get_spec(typicality.extend(index, ["hail"])).precision is None


@pytest.mark.skipif(not HAS_ONNX_RUNTIME, reason="requires ONNX Runtime")
def test_converted_model_is_cached_and_repaired(tmp_path, monkeypatch):
    from typicality_service.inputs.encoders.graph import GraphBuilder

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    conversions = []

    def convert():
        graph = GraphBuilder([1, 1])
        conversions.append(graph)
        return graph.build_model(graph.add_node("Neg", "input")).SerializeToString()

    def run_model():
        return runtime.open_session([], convert).run(None, {"input": np.ones((1, 1), np.float32)})[0].item()

    assert (run_model(), run_model(), len(conversions)) == (-1, -1, 1)
    [path] = tmp_path.rglob("*.onnx")
    path.write_bytes(path.read_bytes()[:20])
    assert (run_model(), run_model(), len(conversions)) == (-1, -1, 2)
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))  # not a directory
    assert run_model() == -1


@pytest.fixture
def encoded_texts(monkeypatch):
    """Return the list of the texts that the model is called with."""
    calls = []
    embed_texts = pretrained.embed_texts

    def record_texts(spec, devices, texts):
        calls.extend(texts)
        return embed_texts(spec, devices, texts)

    monkeypatch.setattr(pretrained, "embed_texts", record_texts)
    return calls


def test_rebuild_encodes_only_new_rows_and_equals_first_build(tmp_path, encoded_texts):
    build_index([*TEXTS, UNUSUAL_TEXTS[-1]], store=tmp_path / "a")
    encoded_texts.clear()
    changed = ["hail", *TEXTS[:4:-1], "hail", UNUSUAL_TEXTS[-1], TEXTS[7]]
    rebuilt = build_index(changed, store=tmp_path / "a")
    assert encoded_texts == ["hail"]
    expected = build_index(changed, store=tmp_path / "b")
    assert (rebuilt.digest, get_spec(rebuilt)) == (expected.digest, get_spec(expected))


def test_vectors_of_earlier_arithmetic_are_not_reused(tmp_path, monkeypatch, encoded_texts):
    build_index(TEXTS[:6], store=tmp_path)
    monkeypatch.setattr(bert, "VERSION", bert.VERSION + 1)
    build_index(TEXTS[:6], store=tmp_path)
    assert sorted(encoded_texts) == sorted(2 * TEXTS[:6])


def test_corrupt_or_collected_segment_is_encoded_again(tmp_path, encoded_texts):
    build_index(TEXTS[:6], store=tmp_path)
    [chunk] = tmp_path.glob("*/stages/rows-*/*/vectors/c/0/0")
    chunk.write_bytes(bytes(chunk.stat().st_size))
    encoded_texts.clear()
    index = build_index(TEXTS[:7], store=tmp_path)
    assert sorted(encoded_texts) == sorted(TEXTS[:7])
    collect_garbage(open_object_store(tmp_path), -1)
    assert not list(tmp_path.glob("*/stages/rows-*.json"))
    assert typicality.place(index, TEXTS[2:3], store=tmp_path).neighbours[0, 0] == 2


def test_interrupted_build_keeps_its_complete_segments(tmp_path, monkeypatch, encoded_texts):
    monkeypatch.setattr(row_cache, "SEGMENT_ROWS", 8)
    monkeypatch.setattr("typicality_service.inputs.encoders.text.BATCH_SIZE", 4)

    def interrupt(stage, fraction):
        if stage == "encode" and fraction > 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build_index(TEXTS[:20], store=tmp_path, progress=interrupt)
    encoded_texts.clear()
    build_index(TEXTS[:20], store=tmp_path)
    assert len(encoded_texts) == 12


def test_function_encodes_texts_and_is_required_for_new_rows():
    index = build_index(TEXTS, encoder=count_words)
    assert np.array_equal(load_vectors(index), count_words(TEXTS))
    assert typicality.place(index, TEXTS[5:6], encoder=count_words).nearest.max() < 1e-3
    with pytest.raises(typicality.InputError, match="pass that function"):
        typicality.place(index, TEXTS[:2])

    def count_in_reverse(texts):
        return torch.tensor(count_words(texts)).flip(1)

    assert np.array_equal(load_vectors(build_index(TEXTS, encoder=count_in_reverse)), count_in_reverse(TEXTS))
    with pytest.raises(typicality.InputError, match="modified"):
        typicality.extend(index, TEXTS[:2], encoder=count_in_reverse)


def test_function_receives_pil_images():
    index = build_index(IMAGES, encoder=lambda images: [image.getpixel((1, 2)) for image in images])
    assert np.array_equal(load_vectors(index), IMAGES[:, 2, 1])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda texts: np.ones((1, 3)), r"shape \(1, 3\)"),
        (lambda texts: [[text] for text in texts], "numeric"),
        (lambda texts: np.full((len(texts), 3), np.nan), "NaN"),
        (lambda texts: np.ones((len(texts), len(texts))), "widths"),
    ],
)
def test_invalid_function_result_raises(function, message):
    with pytest.raises(typicality.InputError, match=message):
        build_index([f"text {row}" for row in range(600)], encoder=function)


def test_client_rejects_function(service):
    with service.client() as client, pytest.raises(typicality.InputError, match="cannot call"):
        client.build(TEXTS, encoder=count_words)


def test_static_model_gives_its_own_vectors(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({word: code for code, word in enumerate(WORDS)}, WORDS[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    torch.manual_seed(0)
    model = SentenceTransformer(modules=[StaticEmbedding(tokenizer, embedding_dim=8)], device="cpu")
    model.save(str(tmp_path), create_model_card=False)
    index = build_index(TEXTS, encoder=str(tmp_path))
    np.testing.assert_allclose(load_vectors(index), model.encode(TEXTS, normalize_embeddings=True), atol=1e-6)


FORK_SCRIPT = """
import os, sys
import numpy as np
import typicality

def build_indexes(seed):
    images = np.random.default_rng(seed).integers(256, size=(3, 8, 8, 3), dtype=np.uint8)
    return [
        typicality.build(images, encoder="timm/resnet18.a1_in1k", embedding="none", device="cpu"),
        typicality.build([f"text {seed}", "another text", "rain"], embedding="none", device="cpu"),
    ]

precisions = {index.info["input"]["fields"][0].get("precision") for index in build_indexes(0)}
assert precisions != {"int8"} or not {"timm", "transformers"} & sys.modules.keys()
assert sys.version_info >= (3, 15) or os.environ["ORT_DISABLE_TELEMETRY"] == "1"
if not os.fork():
    build_indexes(1)
    os._exit(0)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_default_encoders_need_no_model_library_and_work_after_fork():
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    result = subprocess.run(
        [sys.executable, "-c", FORK_SCRIPT], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "tokenizers" not in result.stderr
