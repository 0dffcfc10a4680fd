"""`Loader` in a single process: the batches that it yields, and the position at which it resumes."""

import json
import subprocess
import sys
from itertools import islice

import datasets
import numpy as np
import pytest
import torch
from torch.utils.data import Subset, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

from samplers.factories import make_index
from training import toy
from typicality import AdaptiveSampler, InputError, StratifiedSampler, TypicalitySampler
from typicality.torch import Loader

INDEXED_ITEMS = [{"row": row, "label": int(label)} for row, label in enumerate(toy.LABELS)]
WORKER_OPTIONS = [{}, {"num_workers": 1, "prefetch_factor": 4, "persistent_workers": True}]


def make_loader(kind="static", data=INDEXED_ITEMS, **options):
    return Loader(data, toy.make_sampler(kind), **options)


def train(loader, epochs=toy.EPOCHS):
    """Yield each batch's rows and weights after reporting its losses."""
    for _ in range(loader.epoch, epochs):
        for batch, rows in loader:
            rows.loss((batch["row"] * (rows.step + 1) % 11).float())
            yield batch["row"].tolist(), rows.weights.tolist()


def restore_loader(loader, kind="static", **options):
    other = make_loader(kind, **options)
    other.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    return other


@pytest.mark.parametrize(
    ("data", "options", "get_indices"),
    [
        (INDEXED_ITEMS, {}, lambda batch: batch["row"].tolist()),
        (INDEXED_ITEMS, {"num_workers": 2}, lambda batch: batch["row"].tolist()),
        (list(enumerate(toy.LABELS)), {}, lambda batch: batch[0].tolist()),
        (datasets.Dataset.from_list(INDEXED_ITEMS), {"num_workers": 1}, lambda batch: batch["row"].tolist()),
        (INDEXED_ITEMS, {"collate_fn": tuple}, lambda batch: [item["row"] for item in batch]),
    ],
)
def test_each_batch_arrives_with_its_rows_and_weights(data, options, get_indices):
    sampler, reference_sampler = (TypicalitySampler(toy.INDEX, 10, unbiased=True) for _ in range(2))
    loader = Loader(data, sampler, **options)
    for epoch in range(2):
        for (batch, (indices, weights)), expected in zip(
            loader, reference_sampler.batches(epoch), strict=True
        ):
            assert get_indices(batch) == indices.tolist()
            assert dict(zip(indices.tolist(), weights.tolist(), strict=True)) == dict(
                zip(*expected, strict=True)
            )


@pytest.mark.parametrize("workers", [0, 1])
def test_tensor_dataset_batches_match_default_collation(workers):
    data = Subset(Subset(toy.DATA, range(-1, -202, -1)), torch.arange(200, -1, -1))
    for batch, rows in make_loader(data=data, num_workers=workers):
        torch.testing.assert_close(batch, default_collate([data[row] for row in rows.indices]))


def test_drop_last_drops_a_different_row_each_epoch():
    loader = make_loader(drop_last=True)
    loaded = [{row for batch, _ in loader for row in batch["row"].tolist()} for _ in range(2)]
    assert len(loader) == 20
    assert [len(rows) for rows in loaded] == [200, 200]
    assert loaded[0] != loaded[1]
    with pytest.raises(InputError, match="another drop_last"):
        restore_loader(loader)


def test_adjacent_rows_cover_all_class_pairs():
    labels = np.arange(5000) % 10
    loader = Loader(labels, StratifiedSampler(make_index(5000, labels=labels), 50))
    assert len({pair for batch, _ in loader for pair in (batch * 10 + batch.roll(1)).tolist()}) == 100


@pytest.mark.parametrize("kind", toy.KINDS)
@pytest.mark.parametrize("options", WORKER_OPTIONS)
def test_repeated_resumes_continue_at_the_next_batch(kind, options):
    loader = make_loader(kind, **options)
    loaded = []
    for steps in (0, 3, 16, 2, 0, 7, None):  # the fourth stop is at an epoch's last batch
        loaded += islice(train(loader), steps)
        loader = restore_loader(loader, kind, **options)
    assert loaded == list(train(make_loader(kind)))


def test_batch_that_was_fetched_but_not_trained_on_is_repeated():
    loader = make_loader()
    batches = iter(loader)
    (_, first), (_, second) = next(batches), next(batches)
    first.loss(first.weights)
    assert torch.equal(next(iter(restore_loader(loader)))[1].indices, second.indices)


def test_resume_at_epoch_end_neither_repeats_nor_adds_an_epoch():
    loader = make_loader()
    for _ in loader:
        saved_inside_loop = restore_loader(loader)
    assert (saved_inside_loop.epoch, len(list(saved_inside_loop)), saved_inside_loop.epoch) == (0, 0, 1)
    saved_after_loop = restore_loader(loader)
    assert (saved_after_loop.epoch, len(list(saved_after_loop))) == (1, 21)


@pytest.mark.parametrize("options", WORKER_OPTIONS)
def test_abandoned_pass_does_not_affect_the_next(options):
    loader = make_loader(**options)
    abandoned = iter(loader)
    next(abandoned)
    assert [(rows.epoch, rows.indices.tolist()) for _, rows in loader] == [
        (1, indices) for indices, _ in list(train(make_loader(), 2))[21:]
    ]
    with pytest.raises(InputError, match="iterator invalidated"):
        next(abandoned)


def test_worker_augmentation_depends_only_on_position_and_rank():
    def collect_noise(epoch, step, rank=0, workers=1):
        loader = make_loader(data=toy.NoisyDataset(0 * toy.X, toy.Y), num_workers=workers)
        loader.sampler.shard(rank, 2).seek(epoch, step)
        return [x[0, 0].item() for (x, _), _ in loader]

    full_epoch = collect_noise(0, 0)
    assert collect_noise(0, 5, workers=2) == full_epoch[5:]
    assert len({*full_epoch, *collect_noise(1, 0), *collect_noise(0, 0, rank=1)}) == 3 * 21


def test_loader_leaves_global_random_state_unchanged():
    before = torch.get_rng_state()
    list(make_loader())
    assert torch.equal(torch.get_rng_state(), before)


def test_adaptive_sampler_warns_when_state_is_not_restored():
    loader = make_loader("adaptive")
    loader.set_epoch(1)
    with pytest.warns(UserWarning, match="without its loss history"):
        next(iter(loader))


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize("workers", [0, 1])
def test_sampler_resumes_in_stateful_data_loader(workers):
    def make_stateful_loader():
        return StatefulDataLoader(
            range(toy.ROW_COUNT), batch_sampler=toy.make_sampler("static"), num_workers=workers
        )

    first, second = make_stateful_loader(), make_stateful_loader()
    sampler = toy.make_sampler("static")
    loaded = list(islice(first, 8))
    second.load_state_dict(first.state_dict())
    assert [batch.tolist() for batch in [*loaded, *second, *second]] == [*sampler, *sampler]


@pytest.mark.parametrize(
    ("sampler", "options", "message"),
    [
        (range(5), {}, "not range"),
        (toy.make_sampler("static"), {"shuffle": True, "batch_size": 4}, "no batch_size or shuffle"),
        (toy.make_sampler("static"), {"in_order": False}, "in_order"),
        (AdaptiveSampler(toy.INDEX, 10, epochs=1, delay=4), {"num_workers": 2}, "delay=5"),
    ],
)
def test_invalid_options_raise(sampler, options, message):
    with pytest.raises(InputError, match=message):
        Loader(INDEXED_ITEMS, sampler, **options)


def test_import_loads_no_training_framework():
    code = (
        "import sys, typicality.torch; print({'lightning', 'accelerate', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_feedback_is_copied_when_reported():
    loaders = make_loader("adaptive"), make_loader("adaptive")
    for loader, mutate in zip(loaders, (torch.Tensor.clone, torch.Tensor.zero_), strict=True):
        for batch, rows in loader:
            losses = batch["row"].float()
            rows.loss(losses)
            mutate(losses)
    assert loaders[0].state_dict() == loaders[1].state_dict()
