"""The study's tables."""

import numpy as np
from scipy import stats

from benchmarks.measuring import format_table
from benchmarks.study.speed import draw_log_means, interpolate_budget


def compute_speedups(study, arm, score, rng):
    """Return the speed-up in steps of the mean score, then those of means redrawn from the seeds' spread."""
    budgets = study.get_shuffle_budgets()
    curves = np.transpose([draw_log_means(study.get_scores("shuffle", score, b), rng) for b in budgets])
    means = draw_log_means(study.get_scores(arm, score), rng)
    return np.array(
        [interpolate_budget(mean, curve, budgets) for mean, curve in zip(means, curves, strict=True)]
    )


def format_interval(speedups):
    low, high = np.quantile(speedups[1:], [0.05, 0.95])
    return f"{speedups[0]:.2f} ({low:.2f} to {high:.2f})"


def format_mean(values):
    return "" if np.isnan(values).any() else f"{values.mean():.4f} ± {stats.sem(values):.4f}"


def format_speedups(studies):
    """The recommended sampler against the stock recipe, and against it or the public method if faster."""
    rng = np.random.default_rng(0)
    rows, ratios = [], []
    for study in studies:
        public_arm, arm = study.workload_type.arms[:2]
        timings = study.get_timings()
        stock_seconds = timings["shuffle"][0]
        steps, public_steps = (compute_speedups(study, name, "metric", rng) for name in (arm, public_arm))
        seconds = steps * stock_seconds / timings[arm][0]
        public_seconds = np.maximum(public_steps * stock_seconds / timings[public_arm][0], 1)
        ratios.append([steps, seconds, seconds / public_seconds])
        saved_seconds = (seconds[0] - 1) * timings[arm][0]
        build_seconds = study.get_build_seconds()
        repaid = f"{build_seconds / saved_seconds:.1f}" if saved_seconds > 0 else "never"
        costs = [f"{timings[arm][0]:.0f} s", f"{timings[arm][1]:.1%}", f"{build_seconds:.0f} s", repaid]
        rows.append([study.name, *map(format_interval, ratios[-1]), *costs])
    rows.append(["Geometric mean", *map(format_interval, stats.gmean(ratios)), "", "", "", ""])
    header = ["Workload", "Steps", "Seconds", "Seconds, against the best public method"]
    return format_table([*header, "One run", "Sampler's share", "Index build", "Runs to repay it"], rows)


def format_scores(studies):
    """Every arm's test scores. Bold marks one that is worse than shuffling's by Welch's test at 5%."""
    rng = np.random.default_rng(0)
    rows = []
    for study in studies:
        settings = [("shuffle", budget) for budget in study.get_shuffle_budgets()]
        for arm, budget in settings + [(arm, 1) for arm in study.workload_type.arms]:
            row = [study.name, arm if budget == 1 else f"{arm}, {budget:g}x", study.tune_rate(arm, budget)]
            for score in ("metric", "loss", "ece"):
                values, shuffled = study.get_scores(arm, score, budget), study.get_scores("shuffle", score)
                test = stats.ttest_ind(values, shuffled, equal_var=False, alternative="greater")
                row.append(
                    f"**{format_mean(values)}**"
                    if budget == 1 and test.pvalue < 0.05
                    else format_mean(values)
                )
            padding = study.get_scores(arm, "padding", budget).mean()
            row.append("" if np.isnan(padding) else f"{padding:.2f}")
            row.append("" if arm == "shuffle" else f"{compute_speedups(study, arm, 'metric', rng)[0]:.2f}")
            rows.append(row)
    header = [
        "Workload",
        "Arm",
        "log2 rate",
        "Metric",
        "Loss",
        "Calibration error",
        "Padding",
        "Speed-up in steps",
    ]
    return format_table(header, rows)
