"""Streams of WebDataset and of Hugging Face's `datasets`, against the same samplers on map-style data."""

import gc
import json
import signal
from collections import Counter
from itertools import islice
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import webdataset as wds
from datasets.distributed import split_dataset_by_node

import typicality
from training import toy
from training.launch import launch_job
from training.shards import (
    IDS,
    INDEX,
    SHARDS,
    open_iterable_dataset,
    open_webdataset,
    write_parquet_shards,
    write_tar_shards,
)
from typicality import AdaptiveSampler, InputError, StratifiedSampler
from typicality.torch import Loader, Stream

SCORES = np.where(np.arange(toy.ROW_COUNT) % 5, 1, 20)  # drops most rows and repeats the others
SAMPLERS = {
    "uniform": lambda: typicality.UniformSampler(INDEX, 10),
    "stratified": lambda: StratifiedSampler(INDEX, 10),
    "full batches": lambda: StratifiedSampler(INDEX, 10).full_batches(),
    "mixture": lambda: StratifiedSampler(INDEX, 10, sources=SCORES, fractions={1: 0.5, 20: 0.5}),
    "typicality": lambda: typicality.TypicalitySampler(INDEX, 10, unbiased=True),
    "importance": lambda: typicality.ImportanceSampler(INDEX, 10, scores=SCORES),
}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_tar_shards(tmp_path_factory.mktemp("tar"))


@pytest.fixture(scope="module")
def iterable_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("parquet")
    write_parquet_shards(directory)
    return open_iterable_dataset(directory)


def count_draws(batches):
    """Return each row's number of draws and its total weight."""
    indices, weights = (np.concatenate(parts) for parts in zip(*batches, strict=True))
    return np.array([np.bincount(indices, values, toy.ROW_COUNT) for values in (None, weights)])


def read_epoch(loader):
    """Return the row indices and weights of each batch, after checking that its items are those rows."""
    batches = []
    for (_, loaded_rows), rows in loader:
        assert IDS[loaded_rows.numpy()].tolist() == loader.sampler.index.ids[rows.indices.numpy()].tolist()
        rows.loss(torch.tensor(SCORES)[loaded_rows].float())
        batches.append((rows.indices.tolist(), rows.weights.tolist()))
    return batches


@pytest.mark.parametrize("name", SAMPLERS)
def test_epoch_has_the_samplers_draws_and_weights(paths, name):
    loader = Loader(Stream(open_webdataset(paths), buffer_size=40), SAMPLERS[name]())
    reference = SAMPLERS[name]()
    epochs = [read_epoch(loader) for _ in range(2)]
    assert epochs[0] != epochs[1]
    for epoch, batches in enumerate(epochs):
        assert len(batches) == len(loader)
        expected = count_draws(reference.batches(epoch))
        if name in ("typicality", "importance"):  # their random streams depend on the block's length
            assert count_draws(batches).sum(axis=1) == pytest.approx(expected.sum(axis=1), rel=0.1)
        else:
            np.testing.assert_allclose(count_draws(batches), expected)


@pytest.mark.parametrize("passes_per_epoch", [1, 4])
def test_adaptive_sampler_repeats_hard_rows_and_weights_them_down(paths, passes_per_epoch):
    stream = Stream(open_webdataset(paths), passes_per_epoch=passes_per_epoch)
    loader = Loader(stream, AdaptiveSampler(INDEX, 10, epochs=12, delay=1))
    draws, weights = count_draws([batch for _ in range(12) for batch in read_epoch(loader)])
    is_hard = SCORES > 1
    assert draws[is_hard].mean() > 1.5 * draws[~is_hard].mean()
    assert weights[is_hard].mean() == pytest.approx(weights[~is_hard].mean(), rel=0.1)


@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_ranks_split_the_draws_and_open_each_shard_once(paths, world_size):
    batches = []
    open_counts = Counter()
    for rank in range(world_size):
        dataset = open_webdataset(paths)
        opened = []
        dataset.pipeline.insert(5, wds.map(lambda shard, opened=opened: opened.append(shard["url"]) or shard))
        loader = Loader(Stream(dataset, buffer_size=30), StratifiedSampler(INDEX, 10).shard(rank, world_size))
        opened.clear()
        rank_batches = read_epoch(loader)
        assert len(rank_batches) == len(loader)
        batches += [
            (np.compress(weights, rows), np.compress(weights, weights)) for rows, weights in rank_batches
        ]
        open_counts += Counter(opened)
    assert (count_draws((rows.astype(int), weights) for rows, weights in batches)[0] == 1).all()
    # Two adjacent ranks share a shard, and a rank without a row of the last batch loads another's.
    assert len(paths) <= open_counts.total() <= len(paths) + 2 * (world_size - 1)


def test_batches_interleave_shards_and_are_stratified(tmp_path):
    class_shards = [np.flatnonzero(label == toy.LABELS) for label in range(3)]
    dataset = open_webdataset(write_tar_shards(tmp_path, class_shards))
    batches = read_epoch(Loader(Stream(dataset, buffer_size=69), StratifiedSampler(INDEX, 12)))
    class_counts = np.array([np.bincount(toy.LABELS[rows], minlength=3) for rows, _ in batches[:-1]])
    assert class_counts.var() < 12 * (1 / 3) * (2 / 3) / 2  # half of the variance under shuffling


def test_webdataset_decodes_only_the_drawn_rows(paths):
    decoded = []
    dataset = open_webdataset(paths).map(lambda item: decoded.append(item[1]) or item)
    drawn = [row for rows, _ in read_epoch(Loader(dataset, SAMPLERS["importance"]())) for row in rows]
    assert decoded == drawn
    assert len(set(drawn)) < 0.5 * toy.ROW_COUNT


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # the stage leaves files open
def test_data_pipeline_is_read_like_a_webdataset(paths):
    stages = [wds.detshuffle(10), wds.split_by_worker, wds.tarfile_to_samples(), wds.shuffle(10)]
    pipeline = wds.DataPipeline(wds.SimpleShardList(paths), *stages, wds.decode(), wds.to_tuple("npy", "cls"))
    epochs = [
        read_epoch(Loader(data, SAMPLERS["importance"]())) for data in (pipeline, open_webdataset(paths))
    ]
    assert epochs[0] == epochs[1]
    gc.collect()


def test_iterable_dataset_decodes_only_the_drawn_rows(iterable_dataset, monkeypatch):
    decode_example = datasets.Image.decode_example
    decoded = []
    monkeypatch.setattr(
        datasets.Image,
        "decode_example",
        lambda *args, **kwargs: decoded.append(1) or decode_example(*args, **kwargs),
    )
    stream = Stream(iterable_dataset, lambda item: (0, item["image"].getpixel((0, 0))))
    drawn = [row for rows, _ in read_epoch(Loader(stream, SAMPLERS["importance"]())) for row in rows]
    assert len(decoded) == len(drawn) > 2 * len(set(drawn))


def add_square(item):
    return {"square": item["row"] ** 2}


@pytest.mark.parametrize("is_mapped", [False, True])
def test_iterable_dataset_yields_its_own_items_with_or_without_shuffle(iterable_dataset, is_mapped):
    def finish(dataset):
        return (dataset.map(add_square) if is_mapped else dataset).with_format("torch")

    expected = torch.utils.data.default_collate(list(finish(iterable_dataset)))
    loader = Loader(finish(iterable_dataset.shuffle(seed=0)), StratifiedSampler(INDEX, 70))
    for batch, rows in loader:
        assert batch.pop("id") == IDS[rows.indices.numpy()].tolist()
        torch.testing.assert_close(
            batch, {name: expected[name][rows.indices] for name in expected.keys() - {"id"}}
        )


def test_open_readers_can_be_sent_to_workers(paths, iterable_dataset):
    for dataset, field in [(open_webdataset(paths), 1), (iterable_dataset.with_format("torch"), "row")]:
        reader = Loader(dataset, StratifiedSampler(INDEX, 10)).dataset
        assert reader[40][field] == 40
        assert ForkingPickler.loads(ForkingPickler.dumps(reader))[35][field] == 35


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["stratified", "importance"])
def test_gradient_is_the_weighted_sum_of_row_gradients(paths, name, dtype):
    (x, loaded_rows), rows = next(iter(Loader(open_webdataset(paths), SAMPLERS[name]())))
    model = toy.make_model()

    def compute_gradient(compute_loss):
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            loss = compute_loss()
        return torch.cat([part.flatten() for part in torch.autograd.grad(loss, model.parameters())])

    actual = compute_gradient(
        lambda: rows.loss(F.cross_entropy(model(x), toy.Y[loaded_rows], reduction="none"))
    )
    if name == "stratified":
        expected = compute_gradient(lambda: F.cross_entropy(model(toy.X[rows.indices]), toy.Y[rows.indices]))
    else:
        weights = torch.tensor(SCORES.mean() / SCORES)[rows.indices].float()
        expected = sum(
            weight / 10 * compute_gradient(lambda row=row: F.cross_entropy(model(toy.X[row]), toy.Y[row]))
            for row, weight in zip(rows.indices, weights, strict=True)
        )
    is_exact = name == "stratified" or dtype == torch.float32
    torch.testing.assert_close(actual, expected, **({} if is_exact else {"atol": 0.01, "rtol": 0.02}))


@pytest.mark.parametrize("step_count", [7, 21, 33, 41])
def test_state_resumes_at_the_next_batch_and_only_in_the_same_layout(paths, step_count):
    def make_loader(**options):
        stream = Stream(open_webdataset(paths), **{"buffer_size": 30} | options)
        return Loader(stream, AdaptiveSampler(INDEX, 10, epochs=3, delay=3))

    def iter_steps(loader):
        for _ in range(loader.epoch, 3):
            for (_, loaded_rows), rows in loader:
                rows.loss(loaded_rows.float() % 7)
                yield loaded_rows.tolist(), rows.weights.tolist()

    loader, resumed = make_loader(), make_loader()
    steps = iter_steps(loader)
    list(islice(steps, step_count))
    state = json.loads(json.dumps(loader.state_dict()))
    resumed.load_state_dict(state)
    assert list(iter_steps(resumed)) == list(steps)
    with pytest.raises(InputError, match=r"another stream.*buffer_size=30"):
        make_loader(buffer_size=31).load_state_dict(state)


@pytest.mark.parametrize("rows", [np.arange(toy.ROW_COUNT)[::-1], np.arange(150), np.arange(0, 201, 2)])
def test_index_in_another_order_or_of_a_subset_is_matched_by_id(paths, rows):
    stream = Stream(open_webdataset(paths[::-1]), skip_unindexed=len(rows) < toy.ROW_COUNT)
    batches = read_epoch(Loader(stream, StratifiedSampler(INDEX.subset(rows), 10)))
    assert sorted(row for indices, _ in batches for row in indices) == list(range(len(rows)))


def test_index_built_from_the_shards_needs_no_scan(paths, monkeypatch):
    index = typicality.build(Path(paths[0]).parent, labels=toy.LABELS)
    monkeypatch.delattr("typicality.torch.streams.stream.scan_layout")
    batches = read_epoch(Loader(open_webdataset(paths[::-1]), StratifiedSampler(index, 10)))
    assert (count_draws(batches) == 1).all()


def test_rows_swapped_late_in_a_shard_raise_unless_it_is_scanned(tmp_path):
    shards = [np.r_[0:20, 21, 20, 22:30], *SHARDS[1:]]
    dataset = open_webdataset(write_tar_shards(tmp_path, shards))
    with pytest.raises(InputError, match="the id 'row021' where the index implies the id 'row020'"):
        read_epoch(Loader(dataset, StratifiedSampler(INDEX, 10)))
    assert len(read_epoch(Loader(Stream(dataset, scan=True), StratifiedSampler(INDEX, 10)))) == 21


@pytest.mark.parametrize(
    ("shards", "row_count", "message"),
    [
        ([0, 1, 2, 3, 4, 5], 200, "'row200' where the index implies its end"),
        ([0, 1, 2, 3, 4, 5], 160, "'row160', which is not in the index"),
        ([0, 1, 2, 3, 4], 201, "its end where the index implies the id 'row160'"),
        ([1, 2, 3, 4, 5], 201, "30 of the index's ids, such as 'row000', are not in the stream"),
        ([0, 1, 2, 3, 4, 5, 5], 201, "row160"),
    ],
)
def test_stream_with_other_rows_raises(paths, shards, row_count, message):
    sampler = StratifiedSampler(INDEX.subset(range(row_count)), 10)
    with pytest.raises(InputError, match=message):
        read_epoch(Loader(open_webdataset([paths[shard] for shard in shards]), sampler))


def test_unsupported_streams_and_samplers_raise(paths, iterable_dataset):
    dataset = open_webdataset(paths)
    sampler = StratifiedSampler(INDEX, 10)
    for stream, other_sampler, message in [
        (dataset, StratifiedSampler(toy.INDEX, 10), "built with ids"),
        (dataset, StratifiedSampler(INDEX, 10, lengths=toy.LENGTHS), "nor lengths"),
        (dataset.batched(10), None, "remove the pipeline's batched stage"),
        (dataset.select(lambda item: item[1] % 2), None, "made 0 items"),
        (wds.DataPipeline([{"__key__": "a"}]), None, "fixed list of tar files"),
        (iterable_dataset.remove_columns("id"), None, "id_column"),
        (split_dataset_by_node(iterable_dataset, 0, 2), None, "remove split_dataset_by_node"),
    ]:
        with pytest.raises(InputError, match=message):
            read_epoch(Loader(stream, other_sampler or sampler))


def test_killed_two_process_run_resumes_to_the_same_parameters(tmp_path):
    write_tar_shards(tmp_path)
    write_parquet_shards(tmp_path)
    killed = launch_job("streams", tmp_path, "start", expected_exit_code=-signal.SIGKILL)
    resumed = launch_job("streams", tmp_path, "resume")
    for name in ("webdataset", "datasets"):
        for before, after in zip(killed, resumed, strict=True):
            uninterrupted = before["uninterrupted", name]
            assert before[name]["batches"] + after[name]["batches"] == uninterrupted["batches"]
            assert torch.equal(after[name]["parameters"], uninterrupted["parameters"])
            assert not torch.equal(before[name]["parameters"], uninterrupted["parameters"])
        first_epoch_rows = [row for rank in killed for batch in rank[name]["batches"][:21] for row in batch]
        assert len(set(first_epoch_rows)) > 0.9 * toy.ROW_COUNT
