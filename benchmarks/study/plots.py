"""Each arm's test loss against shuffling's curve."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from .runs import SHUFFLE_BUDGETS, Study
from .speed import compute_speedup, get_scores
from .workloads import MAIN_WORKLOADS

ARM_COLORS = {
    "paper": "tab:gray",
    "stratified": "tab:green",
    "adaptive": "tab:blue",
}


def plot_study(study: Study, optimizer: str, path: Path) -> None:
    figure = Figure((12, 5), layout="constrained")
    for axes, name in zip(figure.subplots(2, len(MAIN_WORKLOADS) // 2).ravel(), MAIN_WORKLOADS, strict=True):
        curve = [
            get_scores(study, name, optimizer, "shuffle", "loss", budget_multiple)
            for budget_multiple in SHUFFLE_BUDGETS
        ]
        axes.errorbar(
            SHUFFLE_BUDGETS, np.mean(curve, 1), np.std(curve, 1), c="k", marker=".", label="shuffle"
        )
        for arm, color in ARM_COLORS.items():
            losses = get_scores(study, name, optimizer, arm, "loss")
            axes.errorbar(1, losses.mean(), losses.std(), c=color, marker="o", label=arm)
        speedup = compute_speedup(study, name, optimizer, "adaptive")[0]
        axes.hlines(losses.mean(), 1, speedup, ARM_COLORS["adaptive"], "dotted")
        axes.set(title=f"{name}: {speedup:.1f}x", xscale="log")
        axes.set_xticks(SHUFFLE_BUDGETS, map(str, SHUFFLE_BUDGETS))
        axes.minorticks_off()
    figure.supxlabel(f"steps, as a multiple of the budget ({optimizer})")
    figure.supylabel("test loss")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=len(ARM_COLORS) + 1)
    figure.savefig(path, dpi=75)
