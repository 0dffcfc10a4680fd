"""Duplicates and leakage on planted near-copies of texts, images and table rows, beside SemHash.

    python -m benchmarks.duplicates DATA
    python -m benchmarks.duplicates DATA --rows 5000000   # only generated rows, for the recall at scale

DATA holds mr.npz, gsm8k_train.parquet, cifar10_train.parquet and california_housing.npz. Duplicates are
scored as rows to remove: a group of k rows from one original should lose k - 1. The data's own
near-duplicates count as false positives.
"""

import argparse
import io
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageEnhance

import typicality
from typicality.core.types import Array

RNG = np.random.default_rng(0)
SEMHASH_MODEL = "minishlab/potion-base-8M"


class Case(NamedTuple):
    """`sources` identifies the original of each training row, and `is_leaked` marks the copied test rows."""

    name: str
    train: Any
    test: Any
    sources: Array
    is_leaked: Array


def edit_text(text: str) -> str:
    """Delete, repeat or misspell one word in twenty, and at least one."""
    words = text.split()
    for _ in range(max(1, round(len(words) / 20))):
        position = RNG.integers(len(words))
        word = words[position]
        words[position : position + 1] = [[], [word, word], [f"{word[:-1]}x"]][
            RNG.integers(len(words) < 2, 3)
        ]
    return " ".join(words)


def edit_image(pixels: Array) -> Array:
    """Change the brightness by up to 5%, and compress as a JPEG of quality 75 to 95."""
    file = io.BytesIO()
    image = ImageEnhance.Brightness(Image.fromarray(pixels)).enhance(RNG.uniform(0.95, 1.05))
    image.save(file, "JPEG", quality=int(RNG.integers(75, 96)))
    return np.asarray(Image.open(file))


def plant_copies(
    name: str, rows: Any, edit: Callable[[Any], Any], collect: Callable[[list[Any]], Any]
) -> Case:
    """Hold out a fifth of `rows`. Add copies to those, and groups of 2, 5 and 50 to the rest."""
    train_count = len(rows) * 4 // 5
    copy_counts = [49] * 2 + [4] * (train_count // 100) + [1] * (train_count // 20)
    copied = np.repeat(np.arange(len(copy_counts)), copy_counts)
    leaked = RNG.choice(train_count, train_count // 20, replace=False)
    train = collect([*rows[:train_count], *(edit(rows[row]) for row in copied)])
    test = collect([*(edit(rows[row]) for row in leaked), *rows[train_count:]])
    return Case(name, train, test, np.r_[:train_count, copied], np.arange(len(test)) < len(leaked))


def iter_cases(data: Path) -> Iterator[Case]:
    reviews = RNG.permutation(np.load(data / "mr.npz")["x_train"])[:5000].tolist()
    yield plant_copies("Movie reviews", reviews, edit_text, list)
    yield plant_copies(
        "GSM8K", pq.read_table(data / "gsm8k_train.parquet").column(0)[:2500].to_pylist(), edit_text, list
    )
    files = pq.read_table(data / "cifar10_train.parquet")["image"][::20].to_pylist()
    images = [np.asarray(Image.open(io.BytesIO(file)).convert("RGB")) for file in files]
    yield plant_copies("CIFAR-10, pixels", images, edit_image, np.stack)
    yield plant_copies("CIFAR-10, ResNet-18", images, edit_image, to_image_table)
    houses = np.load(data / "california_housing.npz")["x_train"]
    houses = houses[np.isfinite(houses).all(axis=1)]
    noise = 0.01 * houses.std(axis=0)
    yield plant_copies("California housing", houses, lambda row: RNG.normal(row, noise), np.stack)


def to_image_table(images: list[Array]) -> pa.Table:
    files = [io.BytesIO() for _ in images]
    for pixels, file in zip(images, files, strict=True):
        Image.fromarray(pixels).save(file, "PNG")
    return pa.table({"image": [file.getvalue() for file in files]})


def generate_case(row_count: int) -> Case:
    """Rows near a 12-dimensional subspace of 32 columns, of which 5% are copies with 2% noise."""
    basis = RNG.standard_normal((12, 32), np.float32)
    rows = RNG.standard_normal((row_count, 12), np.float32) @ basis
    sources = np.arange(row_count)
    copy_count = row_count // 20
    sources[-copy_count:] = RNG.integers(row_count // 4, size=copy_count)
    noise = 0.02 * rows[:1000].std()
    rows[-copy_count:] = RNG.normal(rows[sources[-copy_count:]], noise)
    test = np.vstack([RNG.normal(rows[:1000], noise), RNG.standard_normal((4000, 12)) @ basis])
    return Case(f"{row_count:,} generated rows", rows, test, sources, np.arange(len(test)) < 1000)


def run_typicality(case: Case, encoder: str | None = None) -> tuple[list[Array], Array]:
    with tempfile.TemporaryDirectory() as store:
        index = typicality.build(case.train, embedding="none", encoder=encoder, store=store)
        report = typicality.audit_index(index, case.test, store=store)
    return report.duplicate_groups, report.leakage.test_rows


def run_semhash(case: Case) -> tuple[list[Array], Array]:
    from model2vec import StaticModel
    from semhash import SemHash

    def to_records(texts: list[str]) -> list[dict[str, Any]]:
        return [{"text": text, "row": row} for row, text in enumerate(texts)]

    model = StaticModel.from_pretrained(SEMHASH_MODEL, force_download=False)
    semhash = SemHash.from_records(to_records(case.train), columns=["text"], model=model)
    pairs = [
        np.array([duplicate.record["row"], duplicate.duplicate_of["row"]])
        for duplicate in semhash.self_deduplicate().filtered
    ]
    return pairs, np.array(
        [duplicate.record["row"] for duplicate in semhash.deduplicate(to_records(case.test)).filtered]
    )


def format_scores(correct_count: int, found_count: int, planted_count: int) -> str:
    return f"{correct_count / max(found_count, 1):.3f} | {correct_count / planted_count:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", type=int, help="run only on this many generated rows")
    parser.add_argument("--only", default="", help="run only the cases whose name matches this pattern")
    arguments = parser.parse_args()
    print("| Data | Method | Duplicates: precision | recall | Leakage: precision | recall | Seconds | CPU |")
    print("|---" * 8 + "|")
    for case in [generate_case(arguments.rows)] if arguments.rows else iter_cases(arguments.data):
        if not re.search(arguments.only, case.name):
            continue
        methods = {"ours": run_typicality}
        if isinstance(case.train, list):
            methods |= {"ours, TF-IDF": partial(run_typicality, encoder="tfidf"), "SemHash": run_semhash}
        for method_name, method in methods.items():
            start, cpu_start = time.perf_counter(), time.process_time()
            groups, leaked_rows = method(case)
            times = f"{time.perf_counter() - start:.1f} | {time.process_time() - cpu_start:.1f}"
            duplicates = format_scores(
                sum(len(group) - len(set(case.sources[group].tolist())) for group in groups),
                sum(len(group) - 1 for group in groups),
                len(case.sources) - len(np.unique(case.sources)),
            )
            leakage = format_scores(case.is_leaked[leaked_rows].sum(), len(leaked_rows), case.is_leaked.sum())
            print(f"| {case.name} | {method_name} | {duplicates} | {leakage} | {times} |", flush=True)


if __name__ == "__main__":
    main()
