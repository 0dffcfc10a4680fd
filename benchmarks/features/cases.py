"""Cases for builds, readers, index operations and samplers.

A case is a function `(row_count, directory)` that prepares its input in a scratch directory, and returns the
call to time. The first case of each group is its baseline: the simplest operation of that kind.
"""

import itertools
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
import zarr
from PIL import Image
from scipy import sparse

import typicality
from benchmarks.synthetic import generate_clustered_rows

COLUMN_COUNT = 24
EXTEND_CALL_COUNTER = itertools.count()


def make_rng(seed):
    return np.random.default_rng(seed)


def generate_rows(row_count):
    return generate_clustered_rows(row_count, COLUMN_COUNT, seed=row_count)


def make_build_case(generate_data=generate_rows, generate_labels=None, **options):
    def prepare_call(row_count, directory):
        data = generate_data(row_count)
        labels = generate_labels(row_count) if generate_labels else None
        return partial(typicality.build, data, labels, store=directory / "store", **options)

    return prepare_call


def generate_texts(row_count):
    """Return texts of 20 words on 50 topics, from a vocabulary of 30,000 words."""
    rng = make_rng(row_count)
    word_ranks = rng.zipf(1.3, (row_count, 20))
    topics = rng.integers(50, size=(row_count, 1))
    word_ids = (word_ranks + 600 * topics) % 30_000
    return [" ".join(f"w{word_id}" for word_id in row) for row in word_ids]


def generate_sparse_rows(row_count):
    indices = make_rng(row_count).zipf(1.1, 50 * row_count) % 100_000
    indptr = 50 * np.arange(row_count + 1)
    return sparse.csr_array((np.ones(len(indices)), indices, indptr), (row_count, 100_000))


def generate_duplicated_rows(row_count):
    return generate_rows(row_count)[make_rng(row_count).integers(row_count // 10, size=row_count)]


def generate_class_labels(row_count, class_count):
    return make_rng(row_count).integers(class_count, size=row_count)


BUILD_CASES = {
    "clustered, 24 columns": make_build_case(),
    "uniform, 3 columns": make_build_case(
        lambda row_count: make_rng(row_count).random((row_count, 3), np.float32)
    ),
    "uniform, 24 columns": make_build_case(
        lambda row_count: make_rng(row_count).random((row_count, COLUMN_COUNT), np.float32)
    ),
    "clustered, 4,096 columns": make_build_case(
        lambda row_count: generate_clustered_rows(row_count, 4096, seed=row_count)
    ),
    "sparse, 100,000 columns": make_build_case(generate_sparse_rows),
    "90% duplicates": make_build_case(generate_duplicated_rows),
    "2 classes": make_build_case(generate_labels=partial(generate_class_labels, class_count=2)),
    "10,000 classes": make_build_case(
        generate_labels=partial(generate_class_labels, class_count=10_000), per_class=True
    ),
    "a regression target": make_build_case(
        generate_labels=lambda row_count: make_rng(row_count).random(row_count)
    ),
    "1,000 classes, half missing": make_build_case(
        generate_labels=lambda row_count: [
            f"c{label}" if label < 1000 else None for label in generate_class_labels(row_count, 2000)
        ]
    ),
    "soft labels, 100 classes": make_build_case(
        generate_labels=lambda row_count: make_rng(row_count).dirichlet(np.full(100, 0.05), row_count)
    ),
    "sets of 200 labels": make_build_case(
        generate_labels=lambda row_count: list(
            map(set, make_rng(row_count).integers(200, size=(row_count, 3)).tolist())
        )
    ),
    "cosine": make_build_case(metric="cosine"),
    "fast": make_build_case(quality="fast"),
    "no embedding": make_build_case(embedding="none"),
}


def generate_table(row_count):
    columns = {f"c{i}": column for i, column in enumerate(generate_rows(row_count).T)}
    columns["kind"] = np.array(list("abcdef"))[generate_class_labels(row_count, 6)]
    return pa.table(columns)


def write_images(row_count, directory):
    """Write 16 x 16 PNG files into ten class subdirectories."""
    images = (generate_rows(row_count) * 40 + 128).clip(0, 255).astype(np.uint8)
    for row, pixels in enumerate(images):
        class_directory = directory / str(row % 10)
        class_directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.resize(pixels, (16, 16))).save(class_directory / f"{row}.png")


def make_reader_case(file_name, write_input, **options):
    """Make a case that builds, with no embedding, from the output of `write_input(row_count, path)`."""

    def prepare_call(row_count, directory):
        path = directory / file_name
        write_input(row_count, path)
        return partial(typicality.build, path, store=directory / "store", embedding="none", **options)

    return prepare_call


READER_CASES = {
    "npy": make_reader_case("t.npy", lambda row_count, path: np.save(path, generate_rows(row_count))),
    "npz": make_reader_case("t.npz", lambda row_count, path: np.savez(path, generate_rows(row_count))),
    "zarr": make_reader_case(
        "t.zarr", lambda row_count, path: zarr.create_array(path, data=generate_rows(row_count))
    ),
    "Parquet": make_reader_case(
        "t.parquet", lambda row_count, path: pa.parquet.write_table(generate_table(row_count), path)
    ),
    "CSV": make_reader_case(
        "t.csv", lambda row_count, path: pa.csv.write_csv(generate_table(row_count), path)
    ),
    "JSON Lines": make_reader_case(
        "t.jsonl",
        lambda row_count, path: (
            generate_table(row_count).to_pandas().to_json(path, orient="records", lines=True)
        ),
    ),
    "text, TF-IDF": make_reader_case(
        "t.csv",
        lambda row_count, path: pa.csv.write_csv(pa.table({"text": generate_texts(row_count)}), path),
        encoder="tfidf",
    ),
    "a directory of PNGs": make_reader_case("images", write_images, encoder="pixels"),
}


@cache
def build_index(row_count, store):
    ids = np.char.add("k", np.arange(row_count).astype(str))
    labels = generate_class_labels(row_count, 10)
    return typicality.build(generate_rows(row_count), labels, ids=ids, store=store, quality="fast")


def make_index_case(operation):
    """Make a case that times `operation(index, directory)`. The index is in `directory / "store"`."""

    def prepare_call(row_count, directory):
        group_directory = directory.parent  # outlives this case, so that the group's cases share one index
        return partial(operation, build_index(row_count, group_directory / "store"), group_directory)

    return prepare_call


def save_and_load(index, directory):
    index.save(directory / "saved")
    typicality.Index.load(directory / "saved")


def generate_new_rows(index):
    """Return a tenth as many rows as `index` has, from the same clusters."""
    return generate_clustered_rows(len(index) // 10, COLUMN_COUNT, seed=len(index))


def place_new_rows(index, directory):
    typicality.place(index, generate_new_rows(index), store=directory / "store")


def extend_index(index, directory):
    data = generate_new_rows(index)
    data[0] += next(EXTEND_CALL_COUNTER)  # Otherwise a repeated call would find its result in the store.
    labels = generate_class_labels(len(data), 10)
    ids = np.arange(len(data)).astype(str)
    typicality.extend(index, data, labels, ids=ids, store=directory / "store")


INDEX_CASES = {
    "save and load": make_index_case(save_and_load),
    "fetch from the store": make_index_case(
        lambda index, directory: typicality.fetch(index.id, store=directory / "store")
    ),
    "place a tenth more": make_index_case(place_new_rows),
    "extend by a tenth": make_index_case(extend_index),
    "pick a hundredth": make_index_case(lambda index, _: index.pick(len(index) // 100)),
    "least typical": make_index_case(lambda index, _: index.least_typical()),
    "near-duplicates": make_index_case(lambda index, _: index.near_duplicates(0.7)),
    "suspect labels": make_index_case(lambda index, _: index.suspect_labels()),
    "subset": make_index_case(lambda index, _: index.subset(np.arange(0, len(index), 2))),
    "align": make_index_case(lambda index, _: index.align(index.ids[::-1])),
    "export CSV": make_index_case(lambda index, directory: index.export(directory / "rows.csv")),
    "export Parquet": make_index_case(lambda index, directory: index.export(directory / "rows.parquet")),
    "plot": make_index_case(
        lambda index, directory: index.plot().figure.savefig(directory / "embedding.png")
    ),
}


def make_sampler_case(make_sampler):
    """Make a case that times `make_sampler(index)` and ten epochs of its batches."""

    def run_epochs(index, _):
        sampler = make_sampler(index)
        losses = make_rng(1).random(256)
        for epoch in range(10):
            for indices, _ in sampler.batches(epoch):
                if hasattr(sampler, "update"):
                    sampler.update(indices, losses[: len(indices)])

    return make_index_case(run_epochs)


SAMPLER_CASES = {
    "uniform": make_sampler_case(lambda index: typicality.UniformSampler(index, 256)),
    "stratified": make_sampler_case(lambda index: typicality.StratifiedSampler(index, 256)),
    "Neyman": make_sampler_case(lambda index: typicality.StratifiedSampler(index, 256, allocation="neyman")),
    "typicality": make_sampler_case(lambda index: typicality.TypicalitySampler(index, 256)),
    "importance": make_sampler_case(
        lambda index: typicality.ImportanceSampler(index, 256, scores=index.density)
    ),
    "antithetic": make_sampler_case(
        lambda index: typicality.AntitheticSampler(index, 256, partners=np.arange(len(index))[::-1])
    ),
    "adaptive": make_sampler_case(lambda index: typicality.AdaptiveSampler(index, 256, epochs=10)),
}
