"""The slides' experiments: strata for multiclass logistic regression, and importance sampling for an SVM.

Several learning rates train at once, so the model's weights `w` have shape (features, rates, outputs).
"""

from collections.abc import Callable
from functools import partial
from itertools import count, islice
from typing import NamedTuple

import numpy as np
from scipy import special

import typicality
from typicality import ImportanceSampler, StratifiedSampler, UniformSampler, lipschitz_bounds

from .common import (
    create_subplots,
    format_mean_and_std,
    load_or_compute,
    make_parser,
    plot_band,
    print_table,
    save_figure,
)
from .tables import load_features

WEIGHT_DECAY = 1e-4
# A coarse grid of learning rates, then a fine grid of factors around the best one.
LEARNING_RATE_GRIDS = 10 ** (np.arange(-5, 5) / 2), 10 ** (np.arange(-3, 4) / 8)
CHECKPOINT_COUNT = 8
MAX_ROWS = 60_000


def compute_softmax_loss(outputs, y):
    """Return the losses, and their derivatives with respect to `outputs` of shape (rows, rates, classes)."""
    log_probabilities = special.log_softmax(outputs, axis=2)
    one_hot = y[:, None, None] == np.arange(outputs.shape[2])
    return -(log_probabilities * one_hot).sum(axis=2), np.exp(log_probabilities) - one_hot


def compute_hinge_loss(outputs, y):
    """Return the losses, and their derivatives with respect to `outputs` of shape (rows, rates, 1)."""
    signs = (2 * y[:, None, None] - 1).astype(outputs.dtype)
    margins = signs * outputs
    return np.maximum(1 - margins, 0)[..., 0], np.where(margins < 1, -signs, 0)


def get_stratified_factories(x):
    return {
        "stratified": StratifiedSampler,
        "Neyman": partial(StratifiedSampler, allocation="neyman", spread=x),
    }


def get_importance_factories(x):
    factory = partial(ImportanceSampler, scores=lipschitz_bounds(x, "hinge", intercept=False))
    return {"importance": partial(factory, stratify=False), "importance, stratified": factory}


class Study(NamedTuple):
    datasets: list[str]
    scale: str
    loss: Callable
    get_sampler_factories: Callable
    batch_size: int
    step_count: int


STUDIES = {
    "stratified": Study(
        datasets=["letter", "mnist", "pendigits", "usps"],
        scale="range",
        loss=compute_softmax_loss,
        get_sampler_factories=get_stratified_factories,
        batch_size=50,
        step_count=1000,
    ),
    "importance": Study(
        datasets=["adult", "covtype_binary", "shuttle", "usps"],
        scale="standardized",
        loss=compute_hinge_loss,
        get_sampler_factories=get_importance_factories,
        batch_size=10,
        step_count=2000,
    ),
}


def iter_batches(sampler):
    return (batch for epoch in count() for batch in sampler.batches(epoch))


def compute_outputs(x, w):
    return (x @ w.reshape(len(w), -1)).reshape(len(x), *w.shape[1:])


def run_sgd(table, study, sampler, learning_rates):
    """Return the weights at each checkpoint of SGD, with each learning rate decayed linearly to zero."""
    output_count = 1 if study.loss is compute_hinge_loss else table.y.max() + 1
    w = np.zeros((table.x.shape[1], len(learning_rates), output_count), np.float32)
    checkpoints = []
    for step, (rows, weights) in enumerate(islice(iter_batches(sampler), study.step_count)):
        x = table.x[rows]
        _, derivatives = study.loss(compute_outputs(x, w), table.y[rows])
        derivatives = derivatives * (weights / sampler.batch_size)[:, None, None]
        gradient = (x.T @ derivatives.reshape(len(x), -1)).reshape(w.shape) + WEIGHT_DECAY * w
        decayed_rates = (learning_rates * (1 - step / study.step_count)).astype(np.float32)
        w = w - decayed_rates[:, None] * gradient
        if (step + 1) % (study.step_count // CHECKPOINT_COUNT) == 0:
            checkpoints.append(w)
    return checkpoints


def compute_objective(table, loss, w):
    losses, _ = loss(compute_outputs(table.x, w), table.y)
    return losses.mean(axis=0) + WEIGHT_DECAY / 2 * (w**2).sum(axis=(0, 2))


def measure_gradient_error(table, loss, sampler, w, batch_count=1000):
    derivatives = loss(compute_outputs(table.x, w), table.y)[1][:, 0]
    full_gradient = table.x.T @ derivatives / len(derivatives)
    full_batches = (batch for batch in iter_batches(sampler) if len(batch.indices) == sampler.batch_size)
    squared_errors = []
    for rows, weights in islice(full_batches, batch_count):
        gradient = table.x[rows].T @ (derivatives[rows] * weights[:, None]) / sampler.batch_size
        squared_errors.append(np.sum((gradient - full_gradient) ** 2))
    return float(np.mean(squared_errors))


def load_table(study, directory, dataset):
    table = load_features(directory, dataset, study.scale, max_rows=MAX_ROWS)
    table = table._replace(x=table.x.astype(np.float32), x_test=table.x_test.astype(np.float32))
    if study.loss is not compute_hinge_loss:
        return table
    # Two classes: the digits 0 to 4 versus the rest for usps, and otherwise class 0 versus the rest.
    threshold = 5 if dataset == "usps" else 1
    return table._replace(
        y=(table.y >= threshold).astype(int), y_test=(table.y_test >= threshold).astype(int)
    )


def run_study(study, dataset, options):
    """Each sampler's learning rate minimizes the training objective on a seed that is not reported."""
    table = load_table(study, options.data, dataset)
    index = typicality.build(table.x, labels=table.y, scale="none")
    baselines = {"random": partial(UniformSampler, independent=True), "shuffle": UniformSampler}
    results = {}
    probe_weights = None
    for name, factory in (baselines | study.get_sampler_factories(table.x)).items():
        make_sampler = partial(factory, index, study.batch_size)
        learning_rate = np.ones(1)
        for factors in LEARNING_RATE_GRIDS:
            final_weights = run_sgd(table, study, make_sampler(options.seeds), learning_rate * factors)[-1]
            best = np.nanargmin(compute_objective(table, study.loss, final_weights))
            learning_rate = learning_rate * factors[best]
        runs = [run_sgd(table, study, make_sampler(seed), learning_rate) for seed in range(options.seeds)]
        if probe_weights is None:  # every sampler's error is measured at the first run's start and end
            probe_weights = [np.zeros_like(runs[0][0]), runs[0][-1]]
        outputs = compute_outputs(table.x_test, np.concatenate([run[-1] for run in runs], axis=1))
        predictions = outputs[..., 0] > 0 if study.loss is compute_hinge_loss else outputs.argmax(axis=2)
        results[name] = {
            "rate": learning_rate[0],
            "objective": [compute_objective(table, study.loss, np.concatenate(run, axis=1)) for run in runs],
            "held-out loss": study.loss(outputs, table.y_test)[0].mean(axis=0),
            "error": 100 * np.mean(predictions != table.y_test[:, None], axis=0),
            "variance": [
                measure_gradient_error(table, study.loss, make_sampler(0), w) for w in probe_weights
            ],
        }
    return results


def main():
    parser = make_parser(__doc__, seed_count=5)
    parser.add_argument("name", choices=STUDIES)
    options = parser.parse_args()
    study = STUDIES[options.name]
    steps = np.arange(1, CHECKPOINT_COUNT + 1) * study.step_count // CHECKPOINT_COUNT
    figure, grid = create_subplots(1, len(study.datasets), height=2.8)
    rows = []
    for dataset, axes in zip(study.datasets, grid[0], strict=True):
        key = f"{options.name}-{dataset}-{options.seeds}"
        results = load_or_compute(options.out, key, partial(run_study, study, dataset, options))
        for name, result in results.items():
            plot_band(axes, steps, result["objective"], name)
            start_alpha, end_alpha = np.divide(result["variance"], results["random"]["variance"])
            alphas = f"{start_alpha:.2f}, {end_alpha:.2f}"
            metrics = np.array(result["objective"])[:, -1], result["held-out loss"], result["error"]
            rows.append([dataset, name, f"{result['rate']:.2g}", alphas, *map(format_mean_and_std, metrics)])
        axes.set(title=dataset, xlabel="steps")
    grid[0, 0].set_ylabel("training objective")
    grid[0, 0].legend(fontsize="small")
    save_figure(figure, options.out / f"slides-{options.name}.png")
    header = [
        "data",
        "sampler",
        "learning rate",
        "alpha: start, end",
        "objective",
        "held-out loss",
        "error, %",
    ]
    print_table(header, rows)


if __name__ == "__main__":
    main()
