"""A sample table with a number, time and category column, and helpers to write and index it."""

import io
import random

import numpy as np
import pandas as pd
from PIL import Image

import typicality

RNG = np.random.default_rng(0)
ROW_COUNT = 60
FRAME = pd.DataFrame(
    {
        "key": [f"{row:03}" for row in range(ROW_COUNT)],
        "height": RNG.uniform(1, 2, ROW_COUNT).round(2),
        "income": RNG.integers(500, 90_000, ROW_COUNT),
        "town": RNG.choice(["Zürich", "Paris, TX", 'The "Bay"', "None"], ROW_COUNT),
        "joined": pd.Timestamp("2020-01-01") + pd.to_timedelta(RNG.integers(900, size=ROW_COUNT), "D"),
        "member": RNG.random(ROW_COUNT) < 0.4,
        "kind": RNG.choice(["cat", "dog", "NA"], ROW_COUNT),
    }
)
FRAME.loc[[4, 9], "height"] = np.nan
CLEAN_CSV = FRAME.to_csv(index=False, lineterminator="\n")


def build_table_index(data, **options):
    return typicality.build(data, **{"labels": "kind", "ids": "key", "embedding": "none"} | options)


def build_index(data, labels=None, **options):
    return typicality.build(data, labels, embedding="none", **options)


def get_feature_names(index):
    return [field["name"] for field in index.info["input"]["fields"]]


def encode_png(pixels):
    Image.fromarray(pixels.astype(np.uint8)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def encode_npy(array, version=None, **options):
    np.lib.format.write_array(file := io.BytesIO(), array, version, **options)
    return file.getvalue()


def write_file(directory, content, name="table.csv"):
    (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory / name


def generate_words(count):
    rng = random.Random(0)
    return ["".join(rng.sample("abdeiklmnoprstu", 4 + row % 5)) for row in range(count)]
