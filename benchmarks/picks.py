"""Compare the held-out accuracy of logistic regression trained on `index.pick(k)` and on k random rows."""

import tempfile

import numpy as np
from sklearn.linear_model import LogisticRegression

import typicality
from benchmarks.measuring import load_dataset, make_parser, print_header, print_row

DATASETS = ("mnist", "usps", "pendigits", "letter", "adult")
INDEX_SEEDS = range(3)
RANDOM_SEEDS = range(10)


def standardize_features(x, x_train):
    """Standardize and flatten `x`. Images share one standard deviation, and tables have one per column."""
    std = x_train.std() if x_train.ndim > 2 else x_train.std(axis=0)
    return ((x - x_train.mean(axis=0)) / std).reshape(len(x), -1)


def compare_selections(data_directory, name, store):
    x_train, y_train, x_test, y_test = load_dataset(
        data_directory, name, "x_train", "y_train", "x_test", "y_test"
    )
    indexes = [typicality.build(x_train, store=store, seed=seed) for seed in INDEX_SEEDS]
    train_features = standardize_features(x_train, x_train)
    test_features = standardize_features(x_test, x_train)

    def summarize_accuracy(selections):
        accuracies = []
        for rows in selections:
            model = LogisticRegression(max_iter=500).fit(train_features[rows], y_train[rows])
            accuracies.append(model.score(test_features, y_test))
        return f"{np.mean(accuracies):.1%} ± {100 * np.std(accuracies, ddof=1):.1f}"

    for k in (30, 100, 300):
        random_selections = [
            np.random.default_rng(seed).choice(len(x_train), k, replace=False) for seed in RANDOM_SEEDS
        ]
        picked_selections = [index.pick(k) for index in indexes]
        print_row(name, k, summarize_accuracy(random_selections), summarize_accuracy(picked_selections))


def main():
    args = make_parser(__doc__).parse_args()
    print_header("data", "k", "random rows", "picked rows")
    with tempfile.TemporaryDirectory() as store:
        for name in DATASETS:
            compare_selections(args.data, name, store)


if __name__ == "__main__":
    main()
