"""Cases that build, with no embedding, from datasets, directories and shards."""

import io
import tarfile
from functools import partial

import datasets
import numpy as np
import pyarrow.parquet as pq
import torch

import typicality
from benchmarks.features.cases import generate_class_labels, generate_rows, generate_table, generate_texts

SHARD_ROWS = 1000
datasets.disable_progress_bars()


def make_container_case(create_input, **options):
    """Make a case that builds from the result of `create_input(row_count, directory)`."""

    def prepare_call(row_count, directory):
        (directory / "input").mkdir()
        data = create_input(row_count, directory / "input")
        return partial(typicality.build, data, store=directory / "store", embedding="none", **options)

    return prepare_call


def write_shards(write_table, suffix, row_count, directory):
    table = generate_table(row_count)
    for start in range(0, row_count, SHARD_ROWS):
        write_table(table[start : start + SHARD_ROWS], directory / f"part-{start // SHARD_ROWS}.{suffix}")
    return directory


def write_json_lines(table, path):
    table.to_pandas().to_json(path, orient="records", lines=True)


def write_webdataset(row_count, directory):
    rows = generate_rows(row_count)
    for start in range(0, row_count, SHARD_ROWS):
        with tarfile.open(directory / f"shard-{start:09}.tar", "w") as shard:
            for row in range(start, min(start + SHARD_ROWS, row_count)):
                np.save(vector := io.BytesIO(), rows[row])
                for suffix, content in {"npy": vector.getvalue(), "cls": str(row % 10).encode()}.items():
                    member = tarfile.TarInfo(f"{row:09}.{suffix}")
                    member.size = len(content)
                    shard.addfile(member, io.BytesIO(content))
    return directory


def write_partitions(row_count, directory):
    pq.write_to_dataset(generate_table(row_count), directory, partition_cols=["kind"])
    return directory


def create_hugging_face_dataset(row_count, _):
    return datasets.Dataset(generate_table(row_count)).class_encode_column("kind").shuffle(0)


def create_torch_dataset(row_count, _):
    tensors = generate_rows(row_count), generate_class_labels(row_count, 10)
    return torch.utils.data.TensorDataset(*map(torch.from_numpy, tensors))


def encode_by_hash(texts):
    return np.array([[hash(word) % 997 for word in text.split()] for text in texts], np.float32)


CONTAINER_CASES = {
    "an Arrow table": make_container_case(lambda row_count, _: generate_table(row_count), labels="kind"),
    "a shuffled Hugging Face dataset": make_container_case(create_hugging_face_dataset, labels="kind"),
    "a torch dataset": make_container_case(create_torch_dataset),
    "a list of records": make_container_case(
        lambda row_count, _: generate_table(row_count).to_pylist(), labels="kind"
    ),
    "texts and an encoder function": make_container_case(
        lambda row_count, _: generate_texts(row_count), encoder=encode_by_hash
    ),
    "Parquet shards": make_container_case(partial(write_shards, pq.write_table, "parquet"), labels="kind"),
    "Parquet partitions": make_container_case(write_partitions, labels="kind"),
    "JSON Lines shards": make_container_case(partial(write_shards, write_json_lines, "jsonl"), labels="kind"),
    "WebDataset shards": make_container_case(write_webdataset),
}
