"""Every sampler with SGD, SVRG, SAGA and SDCA, on logistic regression with similar and varying row norms."""

import warnings
from functools import partial
from itertools import islice

import numpy as np
from sklearn.exceptions import ConvergenceWarning

import typicality
from typicality.sdca import SDCAClassifier

from .common import load_or_compute, make_parser, print_table
from .logistic import LogisticProblem, compute_log_loss, iter_optimizer_epochs
from .tables import load_features

ROW_COUNT = 5_000
BATCH_SIZE = 50
EPOCH_COUNT = 10
WEIGHT_DECAY = 1e-3
METHODS = ["SGD", "SVRG", "SAGA", "SDCA"]


def create_sampler_factories(table, method):
    """Return functions from a seed to a sampler, by name."""
    index = typicality.build(table.x, labels=table.y, scale="none")
    partners = typicality.opposite_pairs((2 * table.y - 1)[:, None] * table.x)
    compute_bounds = typicality.lipschitz_bounds if method == "SGD" else typicality.smoothness_bounds
    factories = {
        "random": partial(typicality.UniformSampler, independent=True),
        "shuffle": typicality.UniformSampler,
        "stratified": typicality.StratifiedSampler,
        "Neyman": partial(typicality.StratifiedSampler, allocation="neyman", spread=table.x),
        "importance": partial(typicality.ImportanceSampler, scores=compute_bounds(table.x, intercept=False)),
        "antithetic": partial(typicality.AntitheticSampler, partners=partners),
        "typicality": typicality.TypicalitySampler,
    }
    return {name: partial(factory, index, BATCH_SIZE) for name, factory in factories.items()}


def fit_weights(problem, method, sampler, learning_rate=None):
    if method == "SDCA":
        estimator = SDCAClassifier(C=problem.C, fit_intercept=False, tol=0, max_iter=EPOCH_COUNT)
        return estimator.fit(problem.x, problem.y, sampler=sampler).coef_[0]
    epochs = iter_optimizer_epochs(
        problem, method, learning_rate, sampler.batches, EPOCH_COUNT * len(sampler)
    )
    return next(islice(epochs, EPOCH_COUNT - 1, None))


def tune_learning_rate(problem, method, sampler):
    """Halve or double the learning rate until neither lowers the final objective."""
    best_rate = 0.5
    suboptimalities = {}
    while True:
        new_rates = [
            rate for rate in (best_rate / 2, best_rate, best_rate * 2) if rate not in suboptimalities
        ]
        if not new_rates:
            return best_rate
        for rate in new_rates:
            suboptimalities[rate] = problem.compute_suboptimality(fit_weights(problem, method, sampler, rate))
        best_rate = min(suboptimalities, key=suboptimalities.get)


def measure_samplers(problem, table, method, seed_count):
    """Return the suboptimality and the test loss per seed, by sampler. Tuning uses an additional seed."""
    results = {}
    for name, make_sampler in create_sampler_factories(table, method).items():
        rate = None if method == "SDCA" else tune_learning_rate(problem, method, make_sampler(seed_count))
        results[name] = []
        for seed in range(seed_count):
            weights = fit_weights(problem, method, make_sampler(seed), rate)
            test_loss = compute_log_loss(table.x_test, table.y_test, weights)
            results[name].append([problem.compute_suboptimality(weights), test_loss])
    return results


def main():
    options = make_parser(__doc__, seed_count=3).parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    for scale in ["range", "standardized"]:
        table = load_features(options.data, "adult", scale, max_rows=ROW_COUNT)
        problem = LogisticProblem(table.x, table.y, WEIGHT_DECAY)
        problem.minimum = problem.compute_minimum()
        cells = {}
        for method in METHODS:
            key = f"combinations-{scale}-{method}-{options.seeds}"
            compute = partial(measure_samplers, problem, table, method, options.seeds)
            for name, runs in load_or_compute(options.out, key, compute).items():
                suboptimalities, test_losses = np.transpose(runs)
                geometric_mean = np.exp(np.log(np.maximum(suboptimalities, 1e-16)).mean())
                cells.setdefault(name, []).append(f"{geometric_mean:.1e} ({test_losses.mean():.4f})")
        print_table([scale, *METHODS], [[name, *row] for name, row in cells.items()])


if __name__ == "__main__":
    main()
