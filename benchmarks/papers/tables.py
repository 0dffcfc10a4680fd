"""Feature matrices for the linear models."""

from typing import NamedTuple

import numpy as np

from typicality.core.types import Array

from ..measuring import ADULT_CATEGORIES, load_dataset


class Table(NamedTuple):
    x: Array
    y: Array
    x_test: Array
    y_test: Array


def read_dataset(directory, name):
    return Table(*load_dataset(directory, name, "x_train", "y_train", "x_test", "y_test"))


def load_features(directory, name, scale="range", max_rows=None):
    """Return a dataset with scaled columns, followed by a column of ones for the intercept.

    `scale` is "range", for 0 to 1, or "standardized". Adult's categorical columns are one-hot encoded.
    `max_rows` selects a random sample of each split.
    """
    x, y, x_test, y_test = read_dataset(directory, name)
    if max_rows:
        x, y = sample_rows(x, y, max_rows)
        x_test, y_test = sample_rows(x_test, y_test, max_rows)
    features = np.concatenate([x, x_test]).reshape(len(x) + len(x_test), -1).astype(np.float64)
    if name == "adult":
        indicators = [features[:, [column]] == np.unique(x[:, column]) for column in ADULT_CATEGORIES]
        features = np.hstack([np.delete(features, ADULT_CATEGORIES, axis=1), *indicators])
    train_features = features[: len(x)]
    if scale == "range":
        offset, divisor = train_features.min(axis=0), np.ptp(train_features, axis=0)
    else:
        offset, divisor = train_features.mean(axis=0), train_features.std(axis=0)
    scaled = (features - offset) / np.where(divisor > 0, divisor, 1)
    features = np.ascontiguousarray(np.hstack([scaled, np.ones((len(features), 1))]))
    return Table(features[: len(x)], y, features[len(x) :], y_test)


def sample_rows(x, y, max_rows):
    rows = np.random.default_rng(0).permutation(len(y))[:max_rows]
    return x[rows], y[rows]
