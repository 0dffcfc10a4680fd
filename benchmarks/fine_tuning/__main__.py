"""Held-out results of the Trainer, TRL and sentence-transformers, with a sampler and with the stock recipe.

The arms of a task share one learning rate, which is not tuned.
"""

import time

import numpy as np

from benchmarks.fine_tuning.tasks import TASKS, parse_arguments
from benchmarks.measuring import print_header, print_row
from typicality import AdaptiveSampler, ContrastiveSampler, StratifiedSampler

GROUPED = {"train_sampling_strategy": "group_by_length"}
PACKED = {"packing": True}
ROW_COUNTS = {"gsm8k": 2000}  # the other tasks use their whole training split
ARMS = {
    "banking77": {
        "stock": (None, {}),
        "stock, `group_by_length`": (None, GROUPED),
        "`AdaptiveSampler`, `group_by_length`": (AdaptiveSampler, GROUPED),
    },
    "gsm8k": {
        "stock": (None, {}),
        "stock, `packing`": (None, PACKED),
        "`StratifiedSampler`, `packing`": (StratifiedSampler, PACKED),
        "`AdaptiveSampler`, `packing`": (AdaptiveSampler, PACKED),
    },
    "multi30k_en_de": {
        "stock, `no_duplicates`": (None, {}),
        "stock, `no_duplicates`, 2 epochs": (None, {"num_train_epochs": 2}),
        "`ContrastiveBatches`": (ContrastiveSampler, {}),
    },
}


def run_arm(task, sampler, options, seed):
    trainer = task.make_trainer(sampler, seed, **options)
    start = time.process_time()
    trainer.train()
    seconds = time.process_time() - start
    return {"steps": trainer.state.global_step, "CPU seconds": seconds} | task.evaluate(trainer)


def main():
    args = parse_arguments(__doc__, seeds=1)
    for name in args.tasks:
        task = TASKS[name](args.data, ROW_COUNTS.get(name))
        start = time.process_time()
        task.build_index()
        print(f"\n{name}: the index took {time.process_time() - start:.0f} CPU seconds")
        for position, (arm, (sampler, options)) in enumerate(ARMS[name].items()):
            runs = [run_arm(task, sampler, options, seed) for seed in range(args.seeds)]
            if position == 0:
                print_header("arm", *runs[0])
            steps, seconds, *results = np.mean([list(run.values()) for run in runs], axis=0)
            print_row(arm, round(steps), round(seconds), *(f"{result:.4f}" for result in results))


if __name__ == "__main__":
    main()
