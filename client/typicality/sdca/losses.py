"""Per-row computations of each loss: the dual coordinate step, and the row's term of the duality gap.

A classification row has the margin y * w.x and a dual variable in [0, 1]. A regression row's dual variable
equals y - w.x at the optimum. `curvature` is the derivative of the margin with respect to the dual variable.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numba

LOGISTIC, HINGE, SQUARED = range(3)
LOSS_CODES = {"logistic": LOGISTIC, "hinge": HINGE, "squared": SQUARED}
MAX_NEWTON_ITERATIONS = 100


def compile_kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile `function` on its first call, with an on-disk cache if numba finds a writable directory."""
    njit = partial(numba.njit, nogil=True, error_model="numpy", fastmath={"reassoc", "contract"})
    try:
        kernel: Function = njit(function, cache=True)
    except RuntimeError:
        kernel = njit(function)
    return kernel


@compile_kernel
def solve_logistic_step(margin: float, curvature: float, dual: float, logit: float) -> tuple[float, float]:
    """Return the new dual variable and its logit t, the root of t + margin + curvature * (sigmoid(t) - dual).

    The method is Newton's, safeguarded by bisection. Solving for t keeps the dual variable in (0, 1), and
    near the optimum one iteration suffices.
    """
    lower = min(logit, -margin)
    upper = max(logit, -margin)
    new_dual = dual
    residual = logit + margin
    tolerance = 0.1 * min(abs(residual), 1.0) + 1e-14 * (1 + curvature)
    for _ in range(MAX_NEWTON_ITERATIONS):
        candidate = logit - residual / (1 + curvature * new_dual * (1 - new_dual))
        if candidate * logit < 0:
            logit = 0.0  # the inflection point, across which Newton's method could cycle
        elif lower <= candidate <= upper:
            logit = candidate
        else:
            logit = (lower + upper) / 2
        new_dual = 1 / (1 + math.exp(-logit))
        residual = logit + margin + curvature * (new_dual - dual)
        if abs(residual) <= tolerance:
            break
        if residual > 0:
            upper = min(upper, logit)
        else:
            lower = max(lower, logit)
    return new_dual, logit


@compile_kernel
def compute_row_gap(loss: int, output: float, target: float, dual: float, logit: float) -> float:
    """Return the Fenchel-Young gap of the loss at `output` and `dual`, which is zero only at the optimum."""
    if loss == SQUARED:
        return (target - output - dual) ** 2 / 2
    margin = target * output
    if loss == HINGE:
        return max(1 - margin, 0.0) - dual * (1 - margin)
    # softplus(-margin) - softplus(logit), computed with one logarithm
    ratio = (1 + math.exp(-abs(margin))) * max(dual, 1 - dual)
    return math.log(ratio) + max(-margin, 0.0) - max(logit, 0.0) + dual * (logit + margin)
