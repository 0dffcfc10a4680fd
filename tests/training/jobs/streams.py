"""DDP on streams with workers: an uninterrupted run, a killed run and a resumed run."""

import os
import signal
import sys

import torch.distributed as dist

from training import shards, toy
from training.jobs.ddp import TrainingRun
from training.launch import join_process_group, save_results
from typicality.torch import Loader, Stream

STEPS_BEFORE_SAVE = 26  # in epoch 1
NOISY_DATA = toy.NoisyDataset(toy.X, toy.Y)


def augment_tar_item(item):
    return NOISY_DATA[item[1]]


def augment_parquet_item(item):
    return NOISY_DATA[item["row"]]


def make_runs(directory):
    streams = {
        "webdataset": Stream(
            shards.open_webdataset(f"{directory}/{{0..5}}.tar"), augment_tar_item, buffer_size=20
        ),
        "datasets": Stream(shards.open_iterable_dataset(directory), augment_parquet_item, buffer_size=20),
    }
    runs = {name: TrainingRun("adaptive", noise=True, workers=0) for name in streams}
    for name, run in runs.items():
        sampler = toy.make_sampler("adaptive", shards.INDEX)
        run.loader = Loader(streams[name], sampler, num_workers=2, multiprocessing_context="fork")
    return runs


def main():
    directory = join_process_group()
    is_resuming = sys.argv[2] == "resume"
    results = {}
    if not is_resuming:
        results = {("uninterrupted", name): run.train_steps() for name, run in make_runs(directory).items()}
    for name, run in make_runs(directory).items():
        path = directory / f"{name}.pt"
        if is_resuming:
            results[name] = run.load(path).train_steps()
        else:
            results[name] = run.train_steps(STEPS_BEFORE_SAVE)
            run.save(path)
            run.train_steps(2)  # steps after the checkpoint, which the kill discards
    save_results(results)
    if not is_resuming:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
