"""Validation of arguments, index names and index ids."""

import math
import re
from numbers import Integral, Real
from typing import Any

import numpy as np

from typicality.core.types import Array
from typicality.errors import InputError, NotFoundError

ID_PATTERN = r"[0-9a-f]{32}"
NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}"


def check_name(name: Any) -> str:
    """Return `name` if it is safe in a URL and a file name, and is distinguishable from an id."""
    if not isinstance(name, str) or not re.fullmatch(NAME_PATTERN, name) or re.fullmatch(ID_PATTERN, name):
        raise InputError(
            f"invalid name {name!r}: a name is up to 128 letters, digits, dots, dashes and underscores, "
            "starts with a letter or digit, and is not 32 hex digits like an id"
        )
    return name


def check_reference(reference: Any) -> str:
    """Return `reference` if it is a syntactically valid index name or id."""
    if not isinstance(reference, str) or not re.fullmatch(NAME_PATTERN, reference):
        raise NotFoundError(f"there is no index {reference!r}")
    return reference


def check_number(
    name: str, value: Any, low: float, high: float = math.inf, *, inclusive: bool = True
) -> float:
    """Return `value` as a float if it is between `low` and `high`, or equals one with `inclusive`."""
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if is_number and abs(value) < 1e300:
        is_in_range = low <= value <= high if inclusive else low < value < high
        if is_in_range:
            return float(value)
    interval = f"from {low:g} to {high:g}" if inclusive else f"above {low:g} and below {high:g}"
    raise InputError(f"{name} must be a number {interval}, not {value!r}")


def check_integer(name: str, value: Any, low: int, high: int = 2**63 - 1) -> int:
    """Return `value` as an int if it is an integer from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"{name} must be an integer from {low} to {high}, not {value!r}")
    return int(value)


def check_flag(name: str, value: Any) -> bool:
    """Return `value` as a bool if it is one. Truthy values such as the string "false" are rejected."""
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def format_row_indices(rows: Array) -> str:
    """Format row indices for a message: the first ten, and the count of the rest."""
    noun = "rows" if len(rows) > 1 else "row"
    remainder = f" and {len(rows) - 10} more" if len(rows) > 10 else ""
    return f"{noun} {', '.join(map(str, rows[:10]))}{remainder}"


def check_finite(subject: str, is_finite: Array) -> None:
    """Raise InputError for the rows where `is_finite` is False. `subject` is like "the vectors are"."""
    if not is_finite.all():
        raise InputError(f"{subject} NaN or infinite in {format_row_indices(np.flatnonzero(~is_finite))}")
