"""Speed-ups over shuffling, their intervals, and whether an arm is worse beyond seed noise."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from typicality.core.types import Array

from .runs import SHUFFLE_BUDGETS, Study

DRAW_COUNT = 2000


def get_scores(
    study: Study, name: str, optimizer: str, arm: str, score: str, budget_multiple: float = 1
) -> Array:
    """One score for each seed, at the tuned rate. NaN where there is none, as for a regression's error."""
    return np.array(
        [run.get(score, np.nan) for run in study.get_tuned_runs(name, optimizer, arm, budget_multiple)[1]]
    )


def compute_speedup(study: Study, name: str, optimizer: str, arm: str) -> Array:
    """The speed-up of the mean test loss, then those of means redrawn from the seeds' t distribution."""
    curves = [
        get_scores(study, name, optimizer, "shuffle", "loss", budget_multiple)
        for budget_multiple in SHUFFLE_BUDGETS
    ]
    rng = np.random.default_rng(list(f"{name} {optimizer}".encode()))
    *curve, arm_scores = (
        draw_log_means(losses, rng) for losses in [*curves, get_scores(study, name, optimizer, arm, "loss")]
    )
    return np.array(
        [
            interpolate_budget(loss, shuffled)
            for loss, shuffled in zip(arm_scores, np.transpose(curve), strict=True)
        ]
    )


def interpolate_budget(log_loss: float, shuffled: Array, budgets: Sequence[float] = SHUFFLE_BUDGETS) -> float:
    """The first multiple of the budget at which shuffling has this loss, on log-log lines. It is clipped."""
    best = np.minimum.accumulate(shuffled)
    return float(np.exp(np.interp(-log_loss, -best, np.log(budgets))))


def estimate_probability_no_worse(study: Study, name: str, optimizer: str, arm: str, score: str) -> float:
    """Welch's one-sided p-value: small if the arm's score is above shuffling's at equal steps."""
    arm_scores, shuffle_scores = (
        get_scores(study, name, optimizer, compared, score) for compared in (arm, "shuffle")
    )
    return float(stats.ttest_ind(arm_scores, shuffle_scores, equal_var=False, alternative="greater").pvalue)


def draw_log_means(losses: Array, rng: np.random.Generator) -> Array:
    error = stats.sem(losses) / losses.mean()
    return np.log(losses.mean()) + error * np.append(0, rng.standard_t(len(losses) - 1, DRAW_COUNT))
