"""L2-regularized logistic regression, and a training loop for the torch optimizers."""

from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn

from typicality.core.types import Array
from typicality.torch import SAGA, SVRG

LOSS = nn.BCEWithLogitsLoss(reduction="none")


def compute_log_loss(x, y, weights):
    return float(np.logaddexp(0, (1 - 2 * y) * (x @ weights)).mean())


@dataclass
class LogisticProblem:
    """The objective mean loss + weight_decay * |w|^2 / 2. Set `minimum` from `compute_minimum`."""

    x: Array
    y: Array
    weight_decay: float
    minimum: float = 0.0

    @property
    def C(self):
        return 1 / (self.weight_decay * len(self.y))

    def compute_objective(self, weights):
        return compute_log_loss(self.x, self.y, weights) + self.weight_decay * float(weights @ weights) / 2

    def compute_minimum(self):
        estimator = LogisticRegression(
            alpha=1 / self.C, fit_intercept=False, solver="newton-cholesky", tol=1e-11
        )
        return self.compute_objective(estimator.fit(self.x, self.y).coef_[0])

    def compute_suboptimality(self, weights):
        return self.compute_objective(weights) - self.minimum


def iter_optimizer_epochs(problem, method, learning_rate, iter_batches, decay_steps=None):
    """Yield the weights after each `iter_batches(epoch)`. SGD's learning rate reaches 0 at `decay_steps`."""
    x = torch.from_numpy(problem.x)
    y = torch.from_numpy(problem.y[:, None].astype(np.float64))
    model = nn.Linear(x.shape[1], 1, bias=False, dtype=x.dtype)
    nn.init.zeros_(model.weight)
    factories = {
        "SGD": torch.optim.SGD,
        "SVRG": SVRG,
        "SAGA": partial(SAGA, model=model, loss=LOSS, rows=len(x)),
    }
    optimizer = factories[method](
        model.parameters(), lr=float(learning_rate), weight_decay=problem.weight_decay
    )
    step_counter = count()

    def compute_gradient(inputs, targets, weights=None):
        row_weights = None if weights is None else torch.from_numpy(weights)[:, None]
        nn.functional.binary_cross_entropy_with_logits(model(inputs), targets, row_weights).backward()

    for epoch in count():
        if method == "SVRG":
            optimizer.snapshot(partial(compute_gradient, x, y))
        for rows, weights in iter_batches(epoch):
            batch = x[rows], y[rows], weights
            if method == "SAGA":
                optimizer.step(rows, *batch)
                continue
            if method == "SGD":
                optimizer.param_groups[0]["lr"] = learning_rate * (1 - next(step_counter) / decay_steps)
                optimizer.zero_grad()
            optimizer.step(partial(compute_gradient, *batch))
        yield model.weight.detach().numpy()[0].copy()
