"""Wrong labels: `audit_index` against cleanlab's cross-validated recipe, on the same features.

    python -m benchmarks.label_errors DATA

DATA holds cifar10_train.parquet, with CIFAR-10N's labels, and banking77_train.parquet. The first run encodes
them, and caches the features in --cache.
"""

import argparse
import io
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score
from sklearn.model_selection import cross_val_predict

import typicality
from typicality.core.types import Array

CIFAR_ROW_COUNT = 20_000
CIFAR_IMAGE_SIZE = 96
MOVED_FRACTION = 0.1


def encode_images(files: list[bytes]) -> Array:
    import timm
    import torch
    from PIL import Image

    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    mean, std = (torch.tensor(model.pretrained_cfg[name])[:, None, None] for name in ("mean", "std"))
    pixels = np.stack([np.asarray(Image.open(io.BytesIO(file)).convert("RGB")) for file in files])
    features = []
    with torch.inference_mode():
        for batch in torch.from_numpy(pixels).permute(0, 3, 1, 2).split(100):
            inputs = torch.nn.functional.interpolate(
                (batch / 255 - mean) / std, CIFAR_IMAGE_SIZE, mode="bicubic"
            )
            features.append(model(inputs))
    return torch.cat(features).numpy()


def encode_texts(texts: list[str]) -> Array:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2").encode(texts, batch_size=64)


def load_or_compute(path: Path, compute: Callable[[], Array]) -> Array:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, compute())
    return np.load(path)


def move_to_confusable_classes(features: Array, classes: Array, rng: np.random.Generator) -> Array:
    """Move `MOVED_FRACTION` of the labels to one of the three classes with the nearest mean."""
    means = np.stack([features[classes == code].mean(axis=0) for code in range(classes.max() + 1)])
    nearest = np.linalg.norm(means[:, None] - means, axis=2).argsort(axis=1)
    moved = nearest[classes, rng.integers(1, 4, len(classes))]
    return np.where(rng.random(len(classes)) < MOVED_FRACTION, moved, classes)


def iter_cases(data: Path, cache: Path) -> Iterator[tuple[str, Array, Array, Array]]:
    """Yield each case's name, features, given labels and true labels."""
    table = pq.read_table(data / "cifar10_train.parquet")
    table = table.take(np.random.default_rng(0).permutation(len(table))[:CIFAR_ROW_COUNT])
    features = load_or_compute(
        cache / "cifar_features.npy", lambda: encode_images(table["image"].to_pylist())
    )
    for column in ("noisy_label", "majority_label", "label"):
        yield f"CIFAR-10, {column}", features, table[column].to_numpy(), table["label"].to_numpy()
    table = pq.read_table(data / "banking77_train.parquet")
    features = load_or_compute(
        cache / "banking_features.npy", lambda: encode_texts(table["text"].to_pylist())
    )
    classes = np.unique(table["label"].to_numpy(), return_inverse=True)[1]
    yield (
        "Banking77, moved",
        features,
        move_to_confusable_classes(features, classes, np.random.default_rng(0)),
        classes,
    )
    yield "Banking77, as published", features, classes, classes


def run_typicality(features: Array, labels: Array) -> tuple[Array, Array]:
    with tempfile.TemporaryDirectory() as store:
        report = typicality.audit_index(typicality.build(features, labels, embedding="none", store=store))
    return report.label_error_scores, np.isin(np.arange(len(labels)), report.label_errors)


def run_cleanlab(features: Array, labels: Array) -> tuple[Array, Array]:
    from cleanlab.filter import find_label_issues
    from cleanlab.rank import get_label_quality_scores

    with warnings.catch_warnings(action="ignore"):  # the solver reaches its default iteration limit
        probabilities = cross_val_predict(
            LogisticRegression(), features, labels, cv=5, method="predict_proba"
        )
    return -get_label_quality_scores(labels, probabilities), find_label_issues(
        labels, probabilities, n_jobs=1
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cache", type=Path, default=Path("out/features"))
    arguments = parser.parse_args()
    methods = {"ours": run_typicality, "cleanlab": run_cleanlab}
    for method in methods.values():  # imports and compiled kernels are not timed
        method(np.random.default_rng(0).random((5000, 80), np.float32), np.arange(5000) % 3)
    print("| Labels | Wrong | Method | Listed | Average precision | F1 of the list | Seconds | CPU seconds |")
    print("|---" * 8 + "|")
    for name, features, labels, true_labels in iter_cases(arguments.data, arguments.cache):
        is_wrong = labels != true_labels
        for method_name, method in methods.items():
            start, cpu_start = time.perf_counter(), time.process_time()
            scores, is_listed = method(features, labels)
            times = f"{time.perf_counter() - start:.1f} | {time.process_time() - cpu_start:.1f}"
            quality = "|"
            if is_wrong.any():
                quality = (
                    f"{average_precision_score(is_wrong, scores):.3f} | {f1_score(is_wrong, is_listed):.3f}"
                )
            cells = [name, f"{is_wrong.mean():.1%}", method_name, f"{is_listed.mean():.1%}", quality, times]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
