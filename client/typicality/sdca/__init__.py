"""Stochastic dual coordinate ascent for L2-regularized linear models. Requires numba and scikit-learn."""

from typicality.errors import TypicalityError

try:
    from typicality.sdca.estimators import SDCAClassifier, SDCARegressor
except ModuleNotFoundError as error:
    raise TypicalityError(f"SDCA needs numba and scikit-learn: install the sdca extra ({error})") from error

__all__ = ["SDCAClassifier", "SDCARegressor"]
