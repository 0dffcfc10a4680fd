"""The study's tables, in Markdown."""

from collections.abc import Iterable, Sequence
from itertools import product

import numpy as np
from scipy.stats import gmean

from benchmarks import measuring
from typicality.core.types import Array

from .arms import ARMS
from .runs import DECLARED_NOISY_WORKLOADS, OPTIMIZERS, SCREENED_WORKLOADS, Study, get_arms
from .speed import compute_speedup, estimate_probability_no_worse, get_scores
from .workloads import (
    GENERATED_WORKLOADS,
    MAIN_WORKLOADS,
    STRESS_WORKLOADS,
    WORKLOADS,
    get_step_budget,
    load_workload,
)

CELLS = list(product(MAIN_WORKLOADS, OPTIMIZERS))
COMPARED_ARMS = [arm for arm in ARMS if arm not in ("shuffle", "noisy labels", "screened")]
GROUPS = {
    "all": list(MAIN_WORKLOADS),
    "clean": [
        name
        for name, workload in MAIN_WORKLOADS.items()
        if not (workload.label_noise or workload.positive_fraction)
    ],
    "confirming": ["mnist-cnn", "shuttle", "covtype", "mnist-noisy", "rare"],
}


def format_section(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return f"### {title}\n\n{measuring.format_table(header, rows)}\n"


def format_interval(draws: Array) -> str:
    return "{:.2f} ({:.2f} to {:.2f})".format(draws[0], *np.quantile(draws[1:], [0.025, 0.975]))


def format_mean(study: Study, cell: tuple[str, str], arm: str, score: str) -> str:
    """A score's mean and standard error, in bold if it is worse than shuffling's beyond seed noise."""
    seed_scores = get_scores(study, *cell, arm, score) * (100 if score == "error" else 1)
    if np.isnan(seed_scores).all():
        return ""
    digits = 2 if score == "error" else 4
    text = (
        f"{seed_scores.mean():.{digits}f} ± {seed_scores.std(ddof=1) / np.sqrt(len(seed_scores)):.{digits}f}"
    )
    is_worse = score != "pr_auc" and estimate_probability_no_worse(study, *cell, arm, score) < 0.05
    return f"**{text}**" if is_worse else text


def format_report(study: Study) -> str:
    speedups = {
        (cell, arm): compute_speedup(study, *cell, arm) for cell in CELLS for arm in get_arms(cell[0])
    }

    def format_geometric_mean(arm: str, names: list[str]) -> str:
        return format_interval(gmean([speedups[cell, arm] for cell in product(names, OPTIMIZERS)]))

    def format_scores(title: str, cells: Iterable[tuple[str, str]], arms: list[str], kinds: list[str]) -> str:
        columns = list(product(kinds, ["shuffle", *arms]))
        header = [arm if len(kinds) == 1 else f"{kind}: {arm}" for kind, arm in columns]
        rows = ([*cell, *(format_mean(study, cell, arm, kind) for kind, arm in columns)] for cell in cells)
        return format_section(title, ["workload", "optimizer", *header], (row for row in rows if row[2]))

    def format_times(cell: tuple[str, str]) -> list[str]:
        shuffle, adaptive = (
            np.median(get_scores(study, *cell, arm, "seconds")) for arm in ("shuffle", "adaptive")
        )
        shuffle_to_same_loss, build = (
            shuffle * speedups[cell, "adaptive"][0],
            study.get_build_seconds(cell[0]),
        )
        return [
            f"{value:.2f}"
            for value in (
                shuffle,
                adaptive,
                build,
                shuffle_to_same_loss / adaptive,
                shuffle_to_same_loss / (adaptive + build),
            )
        ]

    def format_settings(name: str) -> list[object]:
        workload = WORKLOADS[name]
        data = load_workload(study.data_directory, workload)
        rates = [
            " / ".join(
                f"{study.get_tuned_runs(name, optimizer, arm)[0]:g}" for arm in ("shuffle", "adaptive")
            )
            for optimizer in OPTIMIZERS
        ]
        return [
            name,
            len(data.train.y),
            workload.epochs,
            get_step_budget(data, workload),
            workload.seeds,
            *rates,
        ]

    others = COMPARED_ARMS[:-1]
    by_cell = (
        [
            *cell,
            *(f"{speedups[cell, arm][0]:.2f}" for arm in others),
            format_interval(speedups[cell, "adaptive"]),
        ]
        for cell in CELLS
    )
    screened = (
        [*cell, format_interval(speedups[cell, "screened"])]
        for cell in product(SCREENED_WORKLOADS, OPTIMIZERS)
    )
    declared = (
        [*cell, format_interval(speedups[cell, "adaptive"]), format_interval(speedups[cell, "noisy labels"])]
        for cell in product(DECLARED_NOISY_WORKLOADS, OPTIMIZERS)
    )
    times = ["shuffle s", "adaptive s", "build s", "speed-up", "with the build"]
    return "\n".join(
        [
            format_section(
                "Geometric means",
                ["arm", *GROUPS],
                (
                    [arm, *(format_geometric_mean(arm, names) for names in GROUPS.values())]
                    for arm in COMPARED_ARMS
                ),
            ),
            format_section("Speed-up in steps", ["workload", "optimizer", *COMPARED_ARMS], by_cell),
            format_scores("Test loss", CELLS, COMPARED_ARMS, ["loss"]),
            format_scores("Test error, %", CELLS, COMPARED_ARMS, ["error"]),
            format_scores("PR-AUC", product(["rare"], OPTIMIZERS), COMPARED_ARMS, ["pr_auc"]),
            format_scores("Calibration error", CELLS, COMPARED_ARMS, ["ece"]),
            format_scores(
                "Harder conditions",
                product(STRESS_WORKLOADS, OPTIMIZERS),
                ["stratified", "adaptive"],
                ["loss", "error", "ece"],
            ),
            format_scores(
                "Correct labels that look like noise",
                product(GENERATED_WORKLOADS, OPTIMIZERS),
                ["adaptive", "noisy labels"],
                ["loss", "error", "ece"],
            ),
            format_section(
                "Declared noisy labels", ["workload", "optimizer", "adaptive", "noisy labels"], declared
            ),
            format_section("Screening", ["workload", "optimizer", "speed-up in steps"], screened),
            format_section(
                "Time", ["workload", "optimizer", *times], ([*cell, *format_times(cell)] for cell in CELLS)
            ),
            format_section(
                "Settings",
                ["workload", "rows", "epochs", "steps", "seeds", *OPTIMIZERS],
                map(format_settings, MAIN_WORKLOADS | GENERATED_WORKLOADS),
            ),
        ]
    )
