"""Plain DDP with workers: uninterrupted runs, killed runs and resumed runs."""

import os
import signal
import sys
from itertools import islice

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from training import toy
from training.launch import capture_error, join_process_group, save_results
from typicality import StratifiedSampler
from typicality.torch import Loader

KINDS = [*toy.KINDS, "budget"]
STEPS_BEFORE_SAVE = {"first": 26, "second": 9}  # per stage; both save in epoch 1


class TrainingRun:
    """With `noise`, it has dropout and augmentation, which make its result depend on the number of ranks."""

    def __init__(self, kind, noise, workers=2):
        self.model = toy.make_model(dropout=0.2 * noise)
        self.optimizer = toy.make_optimizer(self.model)
        data = toy.NoisyDataset(toy.X, toy.Y) if noise else toy.DATA
        self.loader = Loader(
            data, toy.make_sampler(kind), num_workers=workers, persistent_workers=workers > 0
        )
        self.rng_state = torch.get_rng_state()
        self.batches = []
        self.step_iterator = self._iter_steps()

    def _iter_steps(self):
        model = DistributedDataParallel(self.model) if dist.is_initialized() else self.model
        for _ in range(self.loader.epoch, toy.EPOCHS):
            for (x, y), rows in self.loader:
                torch.set_rng_state(self.rng_state)
                self.optimizer.zero_grad()
                rows.loss(F.cross_entropy(model(x), y, reduction="none")).backward()
                self.optimizer.step()
                self.rng_state = torch.get_rng_state()
                self.batches.append(rows.indices[rows.weights > 0].tolist())
                yield

    def train_steps(self, steps=None):
        list(islice(self.step_iterator, steps))
        return {"batches": list(self.batches), "parameters": toy.flatten_parameters(self.model)}

    def save(self, path):
        rng_states = [None] * dist.get_world_size()  # they differ after shards of unequal size
        dist.all_gather_object(rng_states, self.rng_state)
        if dist.get_rank() == 0:
            states = {name: getattr(self, name).state_dict() for name in ("model", "optimizer", "loader")}
            torch.save(states | {"rng_states": rng_states}, path)

    def load(self, path):
        states = torch.load(path)
        self.rng_state = states.pop("rng_states")[dist.get_rank() if dist.is_initialized() else 0]
        for name, state in states.items():
            getattr(self, name).load_state_dict(state)
        return self


def run_default_scenarios():
    """Run code that is written without regard to ranks, or that relies on the defaults."""
    sampler = toy.make_sampler("static")
    loader = DataLoader(range(toy.ROW_COUNT), batch_sampler=sampler, collate_fn=list, num_workers=1)
    per_rank_seed_loader = Loader(
        toy.DATA, StratifiedSampler(toy.INDEX, toy.BATCH_SIZE, seed=dist.get_rank())
    )
    single_rank_group = [dist.new_group([rank]) for rank in range(dist.get_world_size())][dist.get_rank()]
    return {
        "plain": [list(loader), list(loader)],
        "manual loop": toy.collect_reference_batches(toy.make_sampler("adaptive")),
        "per-rank seed": capture_error(lambda: list(per_rank_seed_loader)),
        "single-rank group": list(toy.make_sampler("static").shard(group=single_rank_group)),
    }


def main():
    directory = join_process_group(backend=None)  # selects gloo, since no GPU is visible
    stage = sys.argv[2]
    runs = {(kind, noise): TrainingRun(kind, noise, 2 * noise) for kind in KINDS for noise in (True, False)}
    results = {}
    if stage == "first":
        results = run_default_scenarios() | {
            ("uninterrupted", *key): TrainingRun(*key, workers=int(key[1])).train_steps() for key in runs
        }
    for key, run in runs.items():
        path = directory / "{}-{}.pt".format(*key)
        if stage != "first":
            run.load(path)
        results[key] = run.train_steps(STEPS_BEFORE_SAVE.get(stage))
        if stage in STEPS_BEFORE_SAVE:
            run.save(path)
            run.train_steps(2)  # steps after the checkpoint, which the kill discards
    save_results(results)
    if stage in STEPS_BEFORE_SAVE:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
