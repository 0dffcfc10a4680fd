"""The CPU time per step of each trainer with a sampler, and of the stock trainer on the same batches.

The two take turns of a few steps, so that a change in the machine's speed affects both. A step includes
drawing and loading the batch.
"""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate, chain, pairwise, repeat
from unittest import mock

import datasets
import numpy as np
import transformers
from torch.utils.data import DataLoader

from benchmarks.adapters import format_overhead
from benchmarks.allocator import retain_freed_memory
from benchmarks.fine_tuning.tasks import TASKS, parse_arguments
from benchmarks.measuring import print_header, print_row
from typicality import AdaptiveSampler, ContrastiveSampler

CASES = [
    (
        "banking77",
        "Trainer, `group_by_length`",
        AdaptiveSampler,
        {"train_sampling_strategy": "group_by_length"},
    ),
    ("gsm8k", "TRL, padded", AdaptiveSampler, {}),
    ("gsm8k", "TRL, `packing`", AdaptiveSampler, {"packing": True}),
    ("multi30k_en_de", "sentence-transformers", ContrastiveSampler, {}),
]
ROW_COUNTS = {"banking77": 960, "gsm8k": 256, "multi30k_en_de": 12800}  # a run is one epoch
STEPS_PER_TURN = 5


class Turns:
    """Lets one of several threads run at a time, in rotation."""

    def __init__(self, timers):
        self.queue = list(timers)  # the first is running
        self.condition = threading.Condition()

    def wait_for_turn(self, timer):
        with self.condition:
            self.condition.wait_for(lambda: self.queue[0] is timer)

    def end_turn(self, *, is_finished=False):
        with self.condition:
            timer, *others = self.queue
            self.queue = others if is_finished else [*others, timer]
            self.condition.notify_all()


class StepTimer(transformers.TrainerCallback):
    """Records the CPU seconds of each step of a trainer that shares the process with others."""

    def time_training(self, trainer, turns):
        self.turns = turns
        self.seconds = []
        turns.wait_for_turn(self)
        try:
            trainer.add_callback(self)
            trainer.train()
        finally:
            turns.end_turn(is_finished=True)
        return np.mean(self.seconds)

    def on_train_begin(self, *_, **__):
        self.start = time.process_time()

    def on_step_end(self, *_, **__):
        self.seconds.append(time.process_time() - self.start)
        if len(self.seconds) % STEPS_PER_TURN == 0:
            self.turns.end_turn()
            self.turns.wait_for_turn(self)
        self.start = time.process_time()


def time_steps(trainers):
    """Train with each of `trainers` in its own thread, and return their mean CPU seconds per step."""
    timers = [StepTimer() for _ in trainers]
    with ThreadPoolExecutor(len(trainers)) as executor:
        return list(executor.map(StepTimer.time_training, timers, trainers, repeat(Turns(timers))))


def record_batches(trainer):
    """Train, and return the items of each call of the collator: rows, or with packing, packs."""
    collator_class = type(trainer.data_collator)
    with mock.patch.object(
        collator_class, "__call__", autospec=True, side_effect=collator_class.__call__
    ) as spy:
        trainer.train()
    return [call.args[1] for call in spy.call_args_list]


def replay_batches(trainer, batches):
    """Make a stock trainer load `batches` from a dataset, through its usual collator and Accelerate."""
    dataset = datasets.Dataset.from_list(list(chain.from_iterable(batches)))
    indices = [list(range(*bounds)) for bounds in pairwise(accumulate(map(len, batches), initial=0))]
    loader = DataLoader(dataset, batch_sampler=indices, collate_fn=trainer.data_collator)
    trainer.get_train_dataloader = lambda: trainer.accelerator.prepare(loader)
    return trainer


def main():
    args = parse_arguments(__doc__, repeats=4)
    retain_freed_memory()
    print_header("trainer", "data", "stock, ms", "with a sampler, ms", "overhead")
    for name, label, sampler, options in CASES:
        if name not in args.tasks:
            continue
        task = TASKS[name](args.data, ROW_COUNTS[name])
        task.build_index(encoder="tfidf")
        batches = record_batches(task.make_trainer(sampler, **options))
        seconds = []
        for number in range(args.repeats):
            stock_trainer = replay_batches(task.make_trainer(None, **options), batches)
            direction = -1 if number % 2 else 1  # each trainer starts in every other repeat
            trainers = [stock_trainer, task.make_trainer(sampler, **options)]
            seconds.append(time_steps(trainers[::direction])[::direction])
        stock, adapted = 1000 * np.transpose(seconds)
        print_row(
            label, name, f"{stock.mean():.1f}", f"{adapted.mean():.1f}", format_overhead(adapted, stock)
        )


if __name__ == "__main__":
    main()
