"""Cases for fine-tuning: batches by length, mixtures, contrastive batches, metrics, streams and adapters."""

import os
import tarfile
from functools import cache, partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils.data import TensorDataset, default_collate

import typicality
import typicality.torch
from benchmarks.features.cases import build_index, make_index_case, make_rng, make_sampler_case
from benchmarks.features.methods import BATCH_SIZE, LOSS, make_method_case
from typicality import AdaptiveSampler, StratifiedSampler
from typicality.torch import Loader

MAX_LENGTH = 1024
MAX_TOKENS = 16 * MAX_LENGTH
COPIES_PER_TEXT = 5
LOGGING_STEPS = 10
SHARD_ROWS = 2000


def generate_lengths(index):
    """Return log-normal token counts, with a median of 100."""
    return make_rng(0).lognormal(np.log(100), 0.8, len(index)).clip(1, MAX_LENGTH).astype(int)


def make_length_case(sampler_class, **options):
    return make_sampler_case(
        lambda index: sampler_class(index, BATCH_SIZE, lengths=generate_lengths(index), **options)
    )


def make_mixture_sampler(sampler_class, index):
    sources = make_rng(0).choice(["web", "books", "code"], len(index), p=[0.9, 0.09, 0.01])
    return sampler_class(index, BATCH_SIZE, sources=sources, fractions={"web": 5, "books": 3, "code": 2})


def make_contrastive_sampler(index):
    """Return a sampler of pairs, whose first text is the same in `COPIES_PER_TEXT` similar rows."""
    positions = np.argsort(index.arrays["feature_order"])
    hashes = 1 + np.column_stack([positions // COPIES_PER_TEXT, len(index) + positions])
    pair_index = typicality.Index(index.id, index.arrays | {"text_hashes": hashes}, index.info)
    return typicality.ContrastiveSampler(pair_index, BATCH_SIZE)


def run_epochs_with_logits(index, _):
    sampler = AdaptiveSampler(index, BATCH_SIZE)
    losses = make_rng(1).random(BATCH_SIZE)
    logits = make_rng(1).normal(size=(BATCH_SIZE, 10)).astype(np.float32)
    for epoch in range(10):
        for indices, _ in sampler.batches(epoch):
            sampler.update(indices, losses, logits=logits)


def run_epochs_with_metrics(index, _):
    sampler = StratifiedSampler(index, BATCH_SIZE, lengths=generate_lengths(index))
    for epoch in range(10):
        for step, _ in enumerate(sampler.batches(epoch)):
            if step % LOGGING_STEPS == 0:
                sampler.get_metrics()


SAMPLER_CASES = {
    "stratified, `lengths`": make_length_case(StratifiedSampler),
    "stratified, `max_tokens`": make_length_case(StratifiedSampler, max_tokens=MAX_TOKENS),
    "adaptive, `lengths`": make_length_case(AdaptiveSampler),
    "adaptive, `max_tokens`": make_length_case(AdaptiveSampler, max_tokens=MAX_TOKENS),
    "adaptive, `logits`": make_index_case(run_epochs_with_logits),
    "stratified, a mixture": make_sampler_case(partial(make_mixture_sampler, StratifiedSampler)),
    "adaptive, a mixture": make_sampler_case(partial(make_mixture_sampler, AdaptiveSampler)),
    "contrastive, each text in 5 rows": make_sampler_case(make_contrastive_sampler),
    "`lengths`, and `get_metrics` every 10 steps": make_index_case(run_epochs_with_metrics),
}


def run_mixup_epoch(index, model, x, y):
    from torchvision.transforms.v2 import MixUp

    mix = MixUp(num_classes=2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    dataset = TensorDataset(x[:, :, None, None], y)
    for batch, rows in Loader(dataset, AdaptiveSampler(index, BATCH_SIZE), check=False):
        images, soft_targets = mix(*batch)
        optimizer.zero_grad()
        rows.loss(LOSS(model(images.flatten(1)), soft_targets)).backward()
        optimizer.step()


def read_keras_epoch(index, _, x, y):
    os.environ["KERAS_BACKEND"] = "torch"
    from typicality.keras import PyDataset

    dataset = PyDataset(x, y, StratifiedSampler(index, BATCH_SIZE), check=False)
    for step in range(len(dataset)):
        dataset[step]


def plan_packed_epoch(index, _):
    from typicality.torch.transformers.layout import Segment
    from typicality.torch.trl.packing import pack_segments

    lengths = generate_lengths(index)
    for indices, _ in StratifiedSampler(index, MAX_TOKENS, lengths=lengths, max_tokens=MAX_TOKENS).batches():
        segments = [Segment(row, 0, length) for row, length in enumerate(lengths[indices].tolist())]
        pack_segments(segments, MAX_LENGTH)


def compare_by_accuracy(index, model, x, y):
    typicality.torch.compare(
        model,
        LOSS,
        TensorDataset(x, y),
        index,
        validation=TensorDataset(x[:100], y[:100]),
        steps=len(x) // 2000,
        seeds=2,
        learning_rate=0.01,
        collate_fn=default_collate,
        metric=lambda logits, targets: (logits.argmax(1) == targets).float().mean(),
        check=False,
    )


def write_parquet_shard(ids, path):
    pq.write_table(pa.table({"id": ids, "label": np.arange(len(ids)) % 10}), path)


def write_tar_shard(ids, path):
    """Write one file per row, which holds a class label. `TarFile.addfile` is several times slower."""
    with path.open("wb") as file:
        for key in ids:
            member = tarfile.TarInfo(f"{key}.cls")
            member.size = 1
            file.write(member.tobuf(tarfile.USTAR_FORMAT) + b"1".ljust(tarfile.BLOCKSIZE, b"\0"))
        file.write(bytes(2 * tarfile.BLOCKSIZE))


@cache
def write_shards(write_shard, row_count, group_directory):
    """Write the ids of the group's index into shards of `SHARD_ROWS` rows, and return their paths."""
    ids = build_index(row_count, group_directory / "store").ids.tolist()
    paths = []
    for start in range(0, row_count, SHARD_ROWS):
        paths.append(group_directory / f"{write_shard.__name__}-{row_count}-{start}")
        write_shard(ids[start : start + SHARD_ROWS], paths[-1])
    return list(map(str, paths))


def open_iterable_dataset(paths, directory):
    import datasets

    return datasets.IterableDataset.from_parquet(paths, cache_dir=str(directory))


def open_webdataset(paths, _):
    import webdataset

    return webdataset.WebDataset(paths, shardshuffle=False).decode().to_tuple("cls")


def make_stream_case(write_shard, open_stream):
    """Make a case that times a `Loader` of a stream, from its creation to the end of an epoch."""

    def read_epoch(stream, index):
        for _ in Loader(stream, StratifiedSampler(index, BATCH_SIZE)):
            pass

    def prepare_call(row_count, directory):
        stream = open_stream(write_shards(write_shard, row_count, directory.parent), directory)
        return partial(read_epoch, stream, build_index(row_count, directory.parent / "store"))

    return prepare_call


METHOD_CASES = {
    "an epoch with Loader, adaptive, MixUp": make_method_case(run_mixup_epoch),
    "reading an epoch of Keras's `PyDataset`": make_method_case(read_keras_epoch),
    "reading an epoch of an `IterableDataset`": make_stream_case(write_parquet_shard, open_iterable_dataset),
    "reading an epoch of a WebDataset": make_stream_case(write_tar_shard, open_webdataset),
    "planning an epoch of TRL's packs": make_index_case(plan_packed_epoch),
    "compare, with `collate_fn` and `metric`": make_method_case(compare_by_accuracy),
}
