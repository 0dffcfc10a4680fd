"""CPU time to reach a suboptimality of 1e-6 on L2-regularized logistic regression, versus scikit-learn.

scikit-learn's solvers stop at the first pass that meets the tolerance, which an untimed search finds
beforehand. SDCA runs until its own duality gap certifies the tolerance.
"""

import time
import warnings
from functools import partial
from itertools import islice, product

import numpy as np
import torch
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from typicality import smoothness_bounds
from typicality.sdca import SDCAClassifier

from .common import create_subplots, load_or_compute, make_parser, plot_band, print_table, save_figure
from .logistic import LogisticProblem, iter_optimizer_epochs
from .tables import load_features

TOLERANCE = 1e-6
MAX_PASSES = {"adult": 256, "covtype_binary": 32}
MAX_OPTIMIZER_EPOCHS = 60
MAX_BATCH_SIZE = 256
# Each setting's column scaling and weight decay. None is 1 / rows, which equals C = 1.
SETTINGS = {
    "C = 1": ("range", None),
    "lambda = 1e-4": ("range", 1e-4),
    "standardized": ("standardized", None),
}
SKLEARN_SOLVERS = {"saga": {"solver": "saga"}, "liblinear": {"solver": "liblinear", "dual": True}}


def make_sklearn_estimator(problem, solver, pass_count):
    options = {"fit_intercept": False, "tol": 1e-15, "max_iter": pass_count, "random_state": 0}
    return LogisticRegression(alpha=1 / problem.C, **options, **SKLEARN_SOLVERS[solver])


def find_min_passes(problem, x, solver, max_passes):
    """Bisect for the number of passes that meets TOLERANCE. Return `max_passes` if that many do not."""

    def meets_tolerance(pass_count):
        estimator = make_sklearn_estimator(problem, solver, pass_count).fit(x, problem.y)
        return problem.compute_suboptimality(estimator.coef_[0]) <= TOLERANCE

    lower, upper = 0, 8
    while not meets_tolerance(upper):
        if upper == max_passes:
            return max_passes
        lower, upper = upper, min(2 * upper, max_passes)
    while upper - lower > max(1, upper // 16):
        middle = (lower + upper) // 2
        if meets_tolerance(middle):
            upper = middle
        else:
            lower = middle
    return upper


def time_estimator(problem, estimator, matrices):
    """Fit each of `matrices` repeatedly for 0.5 s. Return the minimum time, the passes and suboptimality."""
    durations = []
    for x in matrices:
        deadline = time.process_time() + 0.5
        while time.process_time() < deadline:
            start = time.process_time()
            estimator.fit(x, problem.y)
            durations.append(time.process_time() - start)
    return min(durations), int(np.max(estimator.n_iter_)), problem.compute_suboptimality(estimator.coef_[0])


def time_optimizer(problem, method):
    """Return the training time and the suboptimality per epoch, whose evaluation is not timed.

    The batches are shuffled, and the learning rate is 1 / L for the mean smoothness constant L.
    """
    rng = np.random.default_rng(0)
    row_count = len(problem.y)
    batch_size = min(MAX_BATCH_SIZE, row_count // 1000)

    def iter_batches(epoch):
        return ((rows, None) for rows in np.array_split(rng.permutation(row_count), row_count // batch_size))

    learning_rate = 1 / smoothness_bounds(problem.x, intercept=False).mean()
    epochs = iter_optimizer_epochs(problem, method, learning_rate, iter_batches)
    seconds = 0.0
    suboptimalities = []
    start = time.process_time()
    for weights in islice(epochs, MAX_OPTIMIZER_EPOCHS):
        seconds += time.process_time() - start
        suboptimalities.append(problem.compute_suboptimality(weights))
        if suboptimalities[-1] <= TOLERANCE:
            break
        start = time.process_time()
    return seconds, suboptimalities


def time_estimators(problem, matrices, pass_counts):
    for x in matrices:  # compile the kernels before timing
        SDCAClassifier(max_iter=1).fit(x[:100], np.arange(100) % 2)
    sdca = SDCAClassifier(C=problem.C, fit_intercept=False, tol=TOLERANCE)
    results = {"SDCA": time_estimator(problem, sdca, matrices)}
    for solver, pass_count in pass_counts.items():
        # liblinear converts a dense matrix to a sparse one, so it gets only the last form.
        solver_matrices = matrices[-1:] if solver == "liblinear" else matrices
        estimator = make_sklearn_estimator(problem, solver, pass_count)
        results[solver] = time_estimator(problem, estimator, solver_matrices)
    return results


def main():
    parser = make_parser(__doc__, seed_count=1)
    parser.add_argument("--untimed", action="store_true", help="only find the minima and the pass counts")
    options = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    warnings.filterwarnings("ignore", ".*(liblinear|dual). was deprecated", FutureWarning)
    torch.set_num_threads(1)
    figure, grid = create_subplots(1, 2, height=2.8)
    rows = []
    for (dataset, axes), setting in product(zip(MAX_PASSES, grid[0], strict=True), SETTINGS):
        scale, weight_decay = SETTINGS[setting]
        key = f"solvers-{dataset}-{scale}-{weight_decay}"
        table = load_features(options.data, dataset, scale)
        problem = LogisticProblem(table.x, table.y, weight_decay or 1 / len(table.y))
        problem.minimum = load_or_compute(options.out, f"{key}-optimum", problem.compute_minimum)
        matrices = [table.x, sparse.csr_matrix(table.x)] if scale == "range" else [table.x]
        pass_counts = {}
        for solver in SKLEARN_SOLVERS:
            compute = partial(find_min_passes, problem, matrices[-1], solver, MAX_PASSES[dataset])
            pass_counts[solver] = load_or_compute(options.out, f"{key}-{solver}", compute)
        if options.untimed:
            continue
        compute = partial(time_estimators, problem, matrices, pass_counts)
        results = load_or_compute(options.out, f"{key}-times", compute)
        if weight_decay is not None:
            for method in ["SVRG", "SAGA"]:
                compute = partial(time_optimizer, problem, method)
                seconds, curve = load_or_compute(options.out, f"{key}-{method}-times", compute)
                results[method] = seconds, len(curve), curve[-1]
                plot_band(axes, np.arange(len(curve)) + 1, [curve], method)
            axes.set(title=dataset, xlabel="epochs", ylabel="objective - optimum", yscale="log")
        for solver, (seconds, pass_count, suboptimality) in results.items():
            rows.append([dataset, setting, solver, f"{seconds:.3g}", pass_count, f"{suboptimality:.0e}"])
    if rows:
        grid[0, 0].legend()
        save_figure(figure, options.out / "solvers.png")
        print_table(["data", "setting", "solver", "seconds", "passes", "above the optimum"], rows)


if __name__ == "__main__":
    main()
