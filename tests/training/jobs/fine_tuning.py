"""Two ranks train with TRL and are killed, and two new ones resume. All are forked, to import only once."""

import gc
import multiprocessing
import os
import signal
from functools import partial

import torch
import torch.distributed as dist
import transformers

from training import pairs, sft, text
from training.launch import join_process_group, save_results
from typicality import AdaptiveSampler
from typicality.torch.sentence_transformers import ContrastiveBatches

PACKED = {"packing": True, "per_device_train_batch_size": 2}
KILL_STEP = 7


class KillCallback(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == KILL_STEP:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)


def fit_adaptive(directory, **options):
    sampler = partial(AdaptiveSampler, text.INDEX, delay=3)
    options |= {"gradient_accumulation_steps": 2, "num_train_epochs": 3, "optim": "adamw_torch"}
    return sft.fit(directory, sampler, learning_rate=0.01, **PACKED | options)


def fit_pairs(directory, **options):
    dataset = pairs.make_dataset()
    return pairs.fit(directory, dataset, ContrastiveBatches(dataset, pairs.INDEX), **options)[1]


def train_until_killed(directory):
    save_results(
        {
            "weighted": sft.fit(directory, text.WeightedStratifiedSampler(text.WEIGHTS), **PACKED),
            "trl": fit_adaptive(directory),
            "pairs": fit_pairs(directory / "pairs", save_strategy="steps", save_steps=7),
        }
    )
    arguments = {"callbacks": [KillCallback]}
    fit_adaptive(directory / "trl", arguments=arguments, save_strategy="steps", save_steps=KILL_STEP - 1)


def resume_training(directory):
    save_results(
        {
            "trl": fit_adaptive(directory / "trl", resume=True),
            "pairs": fit_pairs(directory / "pairs", resume=str(directory / "pairs" / "checkpoint-7")),
        }
    )


def run_rank(function, job, rank):
    os.environ.update(JOB=job, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", RANK=str(rank), LOCAL_RANK=str(rank))
    function(join_process_group())


def run_ranks(function):
    """Run `function` on two ranks, and return their results and exit codes."""
    job = f"{os.environ['JOB']}-{function.__name__}"
    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=run_rank, args=(function, job, rank)) for rank in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    return [
        torch.load(f"{job}.{rank}") | {"exit_code": process.exitcode}
        for rank, process in enumerate(processes)
    ]


if __name__ == "__main__":
    gc.freeze()  # the Trainer collects garbage before each run, which would scan every imported module
    torch.save([run_ranks(train_until_killed), run_ranks(resume_training)], f"{os.environ['JOB']}.0")
