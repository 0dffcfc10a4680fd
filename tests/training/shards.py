"""The toy problem as shards of WebDataset and of Hugging Face's `datasets`."""

import io

import datasets
import numpy as np
import webdataset as wds
from PIL import Image

from training import toy
from typicality import Index

IDS = np.array([f"row{row:03}" for row in range(toy.ROW_COUNT)])
INDEX = Index("handmade", {**toy.INDEX.arrays, "ids": IDS}, toy.INDEX.info)
SHARDS = np.split(np.arange(toy.ROW_COUNT), [30, 50, 100, 105, 160])  # each shard's rows


def write_tar_shards(directory, shards=SHARDS):
    """Return the paths of the shards. A sample's "cls" is its row index."""
    paths = [str(directory / f"{shard}.tar") for shard in range(len(shards))]
    for path, rows in zip(paths, shards, strict=True):
        with wds.TarWriter(path) as writer:
            for row in rows:
                writer.write({"__key__": str(IDS[row]), "npy": toy.X[row].numpy(), "cls": int(row)})
    return paths


def open_webdataset(paths):
    """Return a pipeline as WebDataset's manual builds it, whose items are (features, row index)."""
    return wds.WebDataset(paths, shardshuffle=100).shuffle(100).decode().to_tuple("npy", "cls")


def encode_image(row):
    """Return a PNG file whose only pixel is `row`."""
    file = io.BytesIO()
    Image.new("L", (1, 1), int(row)).save(file, "png")
    return {"bytes": file.getvalue(), "path": None}


def write_parquet_shards(directory):
    for shard, rows in enumerate(SHARDS):
        columns = {"id": IDS[rows].tolist(), "row": rows, "image": [*map(encode_image, rows)]}
        table = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
        table.to_parquet(directory / f"{shard}.parquet")


def open_iterable_dataset(directory):
    paths = sorted(map(str, directory.glob("*.parquet")))
    return datasets.IterableDataset.from_parquet(paths, cache_dir=str(directory / "cache"))
