"""Fixed fractions for the sources of a dataset."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from typicality.core.hashing import digest_arrays
from typicality.core.labels import as_labels
from typicality.core.types import Array
from typicality.core.validation import check_number
from typicality.errors import InputError


class Mixture:
    """Each row's source, and each source's fraction of the draws and of the objective.

    Attributes:
        codes: Each row's source, numbered from 0 in the sorted order of the sources' names.
        fractions: Each source's fraction. They sum to 1.
        digest: A hash of both, for a sampler's config.
    """

    def __init__(self, sources: ArrayLike, fractions: Mapping[Any, float], row_count: int) -> None:
        try:
            names, self.codes = np.unique(as_labels(sources, row_count), return_inverse=True)
        except InputError as error:
            raise InputError(f"sources must name the source of every row: {error}") from error
        if not isinstance(fractions, Mapping) or set(fractions) != set(names.tolist()):
            raise InputError(
                f"fractions must be a dict with one key for each of the {len(names)} sources, such as "
                f"{names[:10].tolist()}, not {fractions!r}. To exclude a source, use index.subset"
            )
        values = np.array(
            [
                check_number(f"fractions[{name!r}]", fractions[name], 0, inclusive=False)
                for name in names.tolist()
            ]
        )
        self.fractions = values / values.sum()
        self.digest = digest_arrays({"sources": self.codes, "fractions": self.fractions})

    def allocate_draws(self, draw_count: int) -> Array:
        """Return each source's number of an epoch's `draw_count` draws."""
        counts: Array = np.diff(np.round(np.cumsum(self.fractions) * draw_count).astype(np.int64), prepend=0)
        if not counts.all():
            raise InputError(
                f"a fraction of {self.fractions[counts == 0][0]:.3g} is less than one of an epoch's "
                f"{draw_count} draws: increase it, or remove that source with index.subset"
            )
        return counts

    def rescale_rows(self, values: Array) -> Array:
        """Scale each source's positive `values`, one per row, to its fraction of a total of one per row."""
        factors = self.fractions * len(values) / np.bincount(self.codes, values)
        scaled: Array = values * factors.astype(values.dtype).take(self.codes)
        return scaled


def make_mixture(
    sources: ArrayLike | None, fractions: Mapping[Any, float] | None, row_count: int
) -> Mixture | None:
    """Return the mixture of a sampler's `sources` and `fractions`, or None if it was given neither."""
    if sources is None and fractions is None:
        return None
    if sources is None or fractions is None:
        raise InputError("a mixture needs both sources, with one name per row, and fractions, by name")
    return Mixture(sources, fractions, row_count)
