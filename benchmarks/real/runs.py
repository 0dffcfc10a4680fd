"""Tune and run arms. Each result is a file, so the study resumes, and processes can share a directory."""

import json
import tempfile
import time
from collections import deque
from functools import cached_property
from importlib import import_module

import numpy as np
import torch
from filelock import FileLock

import typicality
from benchmarks.study.runs import search_grid

from .train import Run

# Imported on demand, since transformers takes seconds to import.
WORKLOADS = {
    "CIFAR-10": ("images", "Cifar10"),
    "CIFAR-10N": ("images", "Cifar10N"),
    "Banking77": ("texts", "Banking77"),
    "GoEmotions": ("texts", "GoEmotions"),
    "Multi30k en-de": ("pairs", "Translations"),
    "Multi30k captions": ("pairs", "Captions"),
    "GSM8K": ("language", "Gsm8k"),
}
TIMED_EPOCHS = 0.5


class Study:
    """One workload's runs. A budget is a multiple of the workload's number of steps."""

    def __init__(self, name, setup, output_directory, seed_count):
        module, class_name = WORKLOADS[name]
        self.name = name
        self.workload_type = getattr(import_module(f".{module}", __package__), class_name)
        self.setup = setup
        self.seed_count = seed_count * self.workload_type.seed_factor
        self.directory = output_directory / name
        self.directory.mkdir(parents=True, exist_ok=True)

    @cached_property
    def workload(self):
        return self.workload_type(self.setup)

    def get_index(self):
        self.get_build_seconds()
        return typicality.Index.load(self.directory / "index")

    def get_build_seconds(self):
        def build_index():
            workload = self.workload
            with tempfile.TemporaryDirectory() as store:
                start = time.perf_counter()
                workload.build_index(store).save(self.directory / "index")
                return time.perf_counter() - start

        return self._get_cached("build", build_index)

    def tune_rate(self, arm, budget=1):
        """Return the log2 of a rate that is better on the validation split than half and twice that rate."""
        if (arm, budget) == ("shuffle", 1):
            start = self.workload.initial_log2_rate
        else:
            start = self.tune_rate("shuffle", max(budget // 2, 1))

        def get_validation_score(log2_rate):
            return self.get_run(arm, budget, log2_rate, seed=0)["validation"]

        start = min([start, *self.workload_type.scanned_log2_rates], key=get_validation_score)
        return search_grid(get_validation_score, start, 1)

    def get_scores(self, arm, score, budget=1):
        """Return each seed's test score at the tuned rate. It is NaN if the workload has no such score."""
        rate = self.tune_rate(arm, budget)
        runs = [self.get_run(arm, budget, rate, seed) for seed in range(self.seed_count)]
        return np.array([run.get(score, np.nan) for run in runs])

    def get_shuffle_budgets(self):
        """Return the budgets at which shuffling's mean metric brackets every arm's, as far as allowed."""
        means = [self.get_scores(arm, "metric").mean() for arm in self.workload_type.arms]
        budgets = [0.5, 1] if max(means) > self.get_scores("shuffle", "metric").mean() else [1]
        for budget in self.workload_type.longer_budgets:
            if min(means) < self.get_scores("shuffle", "metric", budgets[-1]).mean():
                budgets.append(budget)
        return budgets

    def get_run(self, arm, budget, log2_rate, seed):
        def train_model():
            run = Run(self.workload, self.get_index, arm, budget, log2_rate, seed)
            deque(run.steps, maxlen=0)
            return run.compute_scores()

        return self._get_cached(f"{arm}; budget {budget:g}; rate {log2_rate:g}; seed {seed}", train_model)

    def get_timings(self):
        """Return each arm's seconds per run and the sampler's share of them, with the stock padded model.

        The arms take turns step by step for `TIMED_EPOCHS`, so that they see the same machine.
        """

        def time_arms():
            workload = self.workload
            runs = {
                arm: Run(workload, self.get_index, arm, 1, self.tune_rate(arm), seed=0, is_timed=True)
                for arm in ("shuffle", *workload.arms)
            }
            next(Run(workload, self.get_index, "shuffle", 1, -20, seed=0, is_timed=True).steps)  # warm-up
            seconds = dict.fromkeys(runs, 0)
            timed_steps = round(TIMED_EPOCHS * workload.row_count / workload.batch_size)
            for _ in range(timed_steps):
                for arm, run in runs.items():
                    start = time.perf_counter()
                    next(run.steps)
                    if workload.device == "cuda":
                        torch.cuda.synchronize()
                    seconds[arm] += time.perf_counter() - start
            return {
                arm: (seconds[arm] * run.step_count / timed_steps, run.sampler_seconds / seconds[arm])
                for arm, run in runs.items()
            }

        return self._get_cached("timings", time_arms)

    def _get_cached(self, key, compute):
        path = self.directory / f"{key}.json"
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                start = time.perf_counter()
                result = compute()
                path.write_text(json.dumps(result))
                print(f"{self.name}; {key}: {result} in {time.perf_counter() - start:.0f} s", flush=True)
        return json.loads(path.read_text())
