"""Small linear problems, with reference optima from scikit-learn."""

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression, Ridge
from torch import nn

ROW_COUNT, WEIGHT_DECAY = 120, 0.05
_rng = np.random.default_rng(0)
X = _rng.normal(size=(ROW_COUNT, 4)) * _rng.uniform(0.3, 1.2, size=(ROW_COUNT, 1))
_scores = X @ _rng.normal(size=(4, 3)) + _rng.normal(size=(ROW_COUNT, 3)) + [0.5, 0, -0.5]
TARGETS = {
    "logistic": (_scores[:, :1] > 0) * 1.0,
    "softmax": _scores.argmax(axis=1),
    "squared": _scores[:, :1],
}
LOSSES = {
    "logistic": nn.BCEWithLogitsLoss(reduction="none"),
    "softmax": nn.CrossEntropyLoss(reduction="none"),
    "squared": lambda outputs, targets: (outputs - targets) ** 2 / 2,
}


def make_tensors(loss_name):
    return torch.from_numpy(X), torch.from_numpy(TARGETS[loss_name])


def make_linear_model(loss_name):
    torch.manual_seed(0)
    return nn.Linear(4, 3 if loss_name == "softmax" else 1, dtype=torch.float64)


def compute_optimum(loss_name):
    """Return the weights that minimize mean loss + WEIGHT_DECAY * |w|^2 / 2, with an unpenalized bias."""
    if loss_name == "squared":
        estimator = Ridge(WEIGHT_DECAY * ROW_COUNT)
    else:
        estimator = LogisticRegression(alpha=WEIGHT_DECAY * ROW_COUNT, solver="newton-cg", tol=1e-12)
    return estimator.fit(X, TARGETS[loss_name].ravel()).coef_


def compute_reference_gradients(model, loss, inputs, targets):
    """Return each row's flat gradient, from one backward pass per row."""
    losses = (loss(model(x[None]), y[None]).mean() for x, y in zip(inputs, targets, strict=True))
    gradients = (torch.autograd.grad(row_loss, list(model.parameters())) for row_loss in losses)
    return torch.stack([torch.cat([tensor.ravel() for tensor in row]) for row in gradients]).numpy()
