"""Tune and run one arm, keeping every run in a file so that the study can stop and resume."""

import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import typicality

from .arms import ARMS
from .train import make_model, train_model
from .workloads import GENERATED_WORKLOADS, STRESS_WORKLOADS, WORKLOADS, get_step_budget, load_workload

OPTIMIZERS = {"adam": -7.0, "sgd": -4.0}  # the log2 of the learning rate at which the search starts
SHUFFLE_BUDGETS = (0.5, 1, 2, 4)
SCREENED_WORKLOADS = ("mnist-mlp", "letter", "housing")
# The last two have clean labels.
DECLARED_NOISY_WORKLOADS = ("mnist-noisy", "letter-noisy", "mnist-mlp", "letter")

Run = dict[str, float]


def get_arms(name: str) -> list[str]:
    """The arms that a workload runs beside shuffling."""
    if name in STRESS_WORKLOADS:
        return ["stratified", "adaptive"]
    if name in GENERATED_WORKLOADS:
        return ["adaptive", "noisy labels"]
    skipped = {"shuffle"}
    if name not in SCREENED_WORKLOADS:
        skipped.add("screened")
    if name not in DECLARED_NOISY_WORKLOADS:
        skipped.add("noisy labels")
    return [arm for arm in ARMS if arm not in skipped]


class Study:
    """A directory of cached runs. A run that is requested and not cached is computed."""

    def __init__(self, data_directory: Path, output_directory: Path) -> None:
        self.data_directory = data_directory
        self.output_directory = output_directory
        self.file = output_directory / "runs.jsonl"
        output_directory.mkdir(parents=True, exist_ok=True)
        lines = self.file.read_text().splitlines() if self.file.exists() else []
        self.records: dict[tuple[Any, ...], Any] = {
            tuple(key): value for key, value in map(json.loads, lines)
        }
        self._index: dict[str, typicality.Index] = {}

    def get_tuned_runs(
        self, name: str, optimizer: str, arm: str, budget_multiple: float = 1
    ) -> tuple[float, list[Run]]:
        """The log2 of the learning rate with the least validation loss, and each seed's run at it."""
        workload = WORKLOADS[name]
        is_cnn = workload.hidden is None  # too slow to tune finely

        def get_runs(log2_rate: float, seeds: int = workload.seeds) -> list[Run]:
            return [
                self._get_run(name, optimizer, arm, budget_multiple, log2_rate, seed) for seed in range(seeds)
            ]

        def get_validation_loss(log2_rate: float, seeds: int = workload.seeds // 2) -> float:
            return float(np.mean([run["validation"] for run in get_runs(log2_rate, seeds)]))

        # Large class weights cause dead ReLUs at usual rates, and the search could not leave that plateau.
        best = OPTIMIZERS[optimizer] - (4 if workload.positive_fraction else 0)
        if (arm, budget_multiple) != ("shuffle", 1):
            best = self.get_tuned_runs(name, optimizer, "shuffle", 2 if budget_multiple == 4 else 1)[0]
        for step_size in (1,) if is_cnn else (1, 0.5):
            best = search_grid(get_validation_loss, best, step_size)
        if get_validation_loss(best, workload.seeds) > 1.5 * get_validation_loss(
            best
        ):  # unstable on the other seeds, so tune on them all
            best = search_grid(
                lambda log2_rate: get_validation_loss(log2_rate, workload.seeds), best, step_size
            )
        return best, get_runs(best)

    def get_index(self, name: str) -> typicality.Index:
        """The workload's index, built in an empty store the first time so that the build can be timed."""
        path = self.output_directory / f"{name}.index"
        if name not in self._index:
            if not path.exists() or (name, "build") not in self.records:
                index, seconds = build_index(self.data_directory, name, time.process_time)
                index.save(path)
                self._save_record((name, "build"), seconds)
            self._index = {name: typicality.Index.load(path)}
        return self._index[name]

    def get_build_seconds(self, name: str) -> float:
        self.get_index(name)
        return self.records[name, "build"]

    def _get_run(
        self, name: str, optimizer: str, arm: str, budget_multiple: float, log2_rate: float, seed: int
    ) -> Run:
        workload = WORKLOADS[name]
        key = (name, optimizer, arm, workload.epochs * budget_multiple, log2_rate, seed)
        if key not in self.records:
            data = load_workload(self.data_directory, workload)
            steps = round(get_step_budget(data, workload) * budget_multiple)
            sampler = ARMS[arm](
                data.train.y, lambda: self.get_index(name), round(steps / workload.stop_fraction), seed
            )
            model = make_model(data, workload, optimizer, seed)
            self._save_record(key, train_model(data, workload, model, sampler, steps, 2**log2_rate))
        return self.records[key]

    def _save_record(self, key: tuple[Any, ...], value: Any) -> None:
        self.records[key] = value
        with self.file.open("a") as file:
            file.write(json.dumps([key, value]) + "\n")


def build_index(directory: Path, name: str, clock: Callable[[], float]) -> tuple[typicality.Index, float]:
    """Return an index built with the defaults in an empty store, and the seconds taken after warm-up."""
    workload = WORKLOADS[name]
    x, y = load_workload(directory, workload).train
    with tempfile.TemporaryDirectory() as store:
        typicality.build(x[:5000], store=store, progress=False)
        start = clock()
        index = typicality.build(x, y if workload.index_has_labels else None, store=store, progress=False)
        return index, clock() - start


def search_grid(get_loss: Callable[[float], float], start: float, step_size: float) -> float:
    """Move along the grid from `start` until both adjacent points have a higher loss."""
    best = start
    while True:
        # Ties go to the lower rate, which leads out of a range where every run diverges.
        candidate = min((best - step_size, best, best + step_size), key=get_loss)
        if candidate == best:
            return best
        best = candidate
