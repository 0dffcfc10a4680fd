"""A short ResNet-9 run on CIFAR-10 with each sampler, at one learning rate and seed.

It shows that each sampler trains on a GPU, and what a step costs. `benchmarks.real` measures the gains.
"""

import tempfile
from collections import deque

import numpy as np
import torch

import typicality
from benchmarks.measuring import measure_time, print_header, print_row
from benchmarks.real.images import Cifar10
from benchmarks.real.train import Run
from benchmarks.real.workload import Setup

BUDGET = 1 / 8  # of the study's 16 epochs
# Each function takes the index and the batch size. The other arms are the study's.
OTHER_SAMPLERS = {
    "uniform": typicality.UniformSampler,
    "typicality": typicality.TypicalitySampler,
    "representative": lambda index, size: typicality.RepresentativeSampler(index, size, high=index.high),
    "importance": lambda index, size: typicality.ImportanceSampler(
        index, size, scores=index.arrays["leverage"]
    ),
    "antithetic pairs": lambda index, size: typicality.AntitheticSampler(
        index, size, partners=np.arange(len(index))[::-1]
    ),
}
ARMS = ("shuffle", "stratified", "adaptive", "adaptive, antithetic", "noisy labels", *OTHER_SAMPLERS)


def time_samplers(directory):
    workload = Cifar10(Setup(directory, is_full_size=True, device="cuda"))
    with tempfile.TemporaryDirectory() as store:
        index = workload.build_index(store)

    def create_run(arm, budget):
        study_arm = "shuffle" if arm in OTHER_SAMPLERS else arm
        run = Run(workload, lambda: index, study_arm, budget, workload.initial_log2_rate, seed=0)
        if arm in OTHER_SAMPLERS:
            run.sampler = OTHER_SAMPLERS[arm](index, workload.batch_size)
        return run

    print_header("sampler", "ms per step", "test error")
    deque(create_run("adaptive", BUDGET).steps, maxlen=0)  # warm-up
    for arm in ARMS:
        run = create_run(arm, BUDGET)
        seconds, _ = measure_time(deque, run.steps, maxlen=0)
        seconds += measure_time(torch.cuda.synchronize)[0]
        print_row(arm, 1000 * seconds / run.step_count, run.compute_scores()["metric"])
