"""The states that a `Loader` of a stream saved still resume, and so does the row order of earlier states.

Every stream state was saved at step 3 of epoch 1, with batch size 5 and seed 3, on the index in `1.zip`.
"""

import json

import datasets
import numpy as np
import pytest
import torch
import webdataset as wds

import typicality
from formats.test_sampler_states import CASES, DIRECTORY, index, restore_sampler  # noqa: F401
from typicality.torch import Loader, Stream

STREAM_CASES = [
    pytest.param(case, id=f"{path.stem}-{case['name']}")
    for path in sorted(DIRECTORY.glob("stream_states_*.json"))
    for case in json.loads(path.read_text())
]
SHARDS = np.split(np.arange(40), 4)  # each shard's rows


def make_webdataset(ids, directory):
    paths = [str(directory / f"{shard}.tar") for shard in range(len(SHARDS))]
    for path, rows in zip(paths, SHARDS, strict=True):
        with wds.TarWriter(path) as writer:
            for row in rows:
                writer.write({"__key__": str(ids[row]), "row.cls": int(row)})
    return wds.WebDataset(paths, shardshuffle=False).decode().rename(row="row.cls")


def make_iterable_dataset(ids, _):
    table = datasets.Dataset.from_dict({"id": ids.tolist(), "row": range(len(ids))})
    return table.to_iterable_dataset(len(SHARDS))


def make_loader(index, dataset, case):  # noqa: F811
    sampler = getattr(typicality, case["sampler"])(index, 5, 3, **case["options"])
    return Loader(Stream(dataset, **case["stream_options"]), sampler)


def train_pass(loader):
    """Yield each batch's rows, as the stream delivered them, and their weights."""
    for batch, rows in loader:
        rows.loss((batch["row"] % 7).to(torch.float32))
        yield batch["row"].tolist(), rows.weights.tolist()


@pytest.mark.parametrize("make_dataset", [make_webdataset, make_iterable_dataset])
@pytest.mark.parametrize("case", STREAM_CASES)
def test_stream_state_resumes_the_rest_of_its_epoch(index, case, make_dataset, tmp_path):  # noqa: F811
    loader = make_loader(index, make_dataset(index.ids, tmp_path), case)
    loader.load_state_dict(case["state"])
    indices, weights = zip(*train_pass(loader), strict=True)
    assert list(indices) == case["indices"]
    np.testing.assert_allclose(weights, case["weights"], rtol=1e-5)


@pytest.mark.parametrize("case", [case for case in CASES if case.id == "3-StratifiedSampler"])
def test_row_order_of_an_earlier_state_lasts_until_a_reset(index, case):  # noqa: F811
    sampler = restore_sampler(index, case | {"state": restore_sampler(index, case).state_dict()})
    assert next(sampler.batches()).indices.tolist() == case["indices"]
    sampler.reset()
    sampler.seek(1, 3)
    shuffled = next(sampler.batches()).indices.tolist()
    assert shuffled != case["indices"]
    assert sorted(shuffled) == sorted(case["indices"])
