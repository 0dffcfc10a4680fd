"""Convert predicted losses into one round of weighted draws.

Each row has a sampling rate and an objective weight (its emphasis). Both have mean 1, and a draw's weight is
emphasis / rate. The emphasis is 1 for every row unless the user passes `noisy_labels` or `fractions`.
"""

from typing import NamedTuple, Self

import numpy as np

from typicality.core.types import Array
from typicality.index import Index
from typicality.samplers.adaptive.directions import encode_directions, sort_by_direction
from typicality.samplers.adaptive.feedback import FeedbackBatch
from typicality.samplers.adaptive.loss_estimator import LossEstimator
from typicality.samplers.adaptive.schedule import draw_next_rows
from typicality.samplers.batch import Batch, Block, RaggedBlock
from typicality.samplers.draws import count_earlier_occurrences
from typicality.samplers.lengths import LengthGroups
from typicality.samplers.mixture import Mixture
from typicality.samplers.sequences import generate_stride_permutation, sample_weighted_rows
from typicality.samplers.serialization import NamedArrays

MIN_RATE = 0.1
WRONG_LABEL_EMPHASIS = 0.02  # of a label whose error probability is 1
# Rows above this leverage get a higher rate, because a large weight on one could destabilize SGD.
LEVERAGE_THRESHOLD = 3.0


class Round(NamedTuple):
    """The planned batches of a quarter of an epoch."""

    block: Block
    draw_counts: Array  # for each draw, how often its row was drawn before

    def get_arrays(self) -> NamedArrays:
        return self.block._asdict() | {"draw_counts": self.draw_counts}

    @classmethod
    def from_arrays(cls, arrays: NamedArrays) -> Self:
        batch = Batch(arrays["indices"], arrays["weights"])
        block = RaggedBlock(*batch, arrays["bounds"]) if "bounds" in arrays else batch
        return cls(block, arrays.get("draw_counts", np.zeros(len(batch.indices), np.int32)))


class Planner:
    """Plans each round from the feedback so far.

    Attributes:
        rates: Each row's sampling rate in the latest round.
        emphasis: Each row's weight in the objective.
        draw_totals: Each row's number of draws in all rounds planned so far.
        variance_reduction: The factor by which the latest rates divide the predicted gradient variance.
        discounted_fraction: The fraction of rows whose emphasis `noisy_labels` at least halves.
    """

    def __init__(
        self,
        index: Index,
        batch_size: int,
        *,
        noisy_labels: bool,
        independent_rounds: bool,
        length_groups: LengthGroups | None,
        mixture: Mixture | None,
    ) -> None:
        row_count = len(index)
        self._batch_size = batch_size
        self._mixture = mixture
        self._length_groups = length_groups
        self._independent_rounds = independent_rounds
        self._order = index.order
        self._strata = index.arrays["strata"]
        steps_per_epoch = row_count / batch_size if length_groups is None else length_groups.steps_per_epoch
        self._max_rate = max(steps_per_epoch, 2)  # about once per batch
        self.emphasis = np.ones(row_count, np.float32)
        if noisy_labels:
            self.emphasis -= (1 - WRONG_LABEL_EMPHASIS) * index.arrays["doubt"]
        self.discounted_fraction = float(np.mean(self.emphasis <= 0.5))
        self.emphasis /= self.emphasis.mean()
        if mixture is not None:
            self.emphasis = mixture.rescale_rows(self.emphasis)
        leverage = index.arrays.get("leverage", np.zeros(0, np.float32))
        self._high_leverage_rows = np.flatnonzero(leverage > LEVERAGE_THRESHOLD)
        self._leverage_factors = np.sqrt(leverage[self._high_leverage_rows] / LEVERAGE_THRESHOLD)
        self._estimator = LossEstimator(index)
        self.rates = self._convert_to_rates(self._predict_gradient_norms())
        self._clocks = np.zeros(row_count, np.float32)
        self._last_steps = np.zeros(row_count, np.int64)  # the global step of each row's latest draw
        self.draw_totals = np.zeros(row_count, np.int32)
        self._directions = np.zeros(row_count, np.uint32)  # 0 until a row's logits are reported
        self.variance_reduction = 1.0

    def get_arrays(self) -> dict[str, Array]:
        """Return every array that changes during training, without copying."""
        return vars(self._estimator.history) | {
            "rates": self.rates,
            "clocks": self._clocks,
            "last_steps": self._last_steps,
            "draw_totals": self.draw_totals,
            "directions": self._directions,
        }

    def load_arrays(self, arrays: NamedArrays) -> None:
        """Restore `get_arrays` into a new planner. Those that an earlier version lacks stay as they are."""
        for name, array in self.get_arrays().items():
            if name in arrays:
                array[:] = arrays[name]
        self._estimate_variance_reduction(self._predict_gradient_norms())

    def apply_feedback(self, feedback: FeedbackBatch) -> None:
        is_latest_draw = feedback.steps >= self._last_steps.take(feedback.rows)
        is_in_current_cycle = is_latest_draw & (self._clocks.take(feedback.rows) < 0)
        self._estimator.update_estimates(feedback, self.rates, is_withheld=is_in_current_cycle)
        if feedback.outputs is not None:
            is_finite = np.isfinite(feedback.outputs[:, 0])
            rows = feedback.rows[is_finite]
            self._directions[rows] = encode_directions(feedback.outputs[is_finite], self._strata.take(rows))

    def plan_round(self, first_step: int, step_count: int, rng: np.random.Generator) -> Round:
        """Draw the rows and weights of `step_count` batches, from the global step `first_step`."""
        block = self._draw_block(step_count, rng)
        rows = block.indices
        sizes = np.diff(block.bounds) if isinstance(block, RaggedBlock) else self._batch_size
        self._last_steps[rows] = np.repeat(first_step + np.arange(step_count), sizes)  # the last one wins
        has_new_cycle = self._clocks >= 0
        has_new_cycle[rows] = True
        self._estimator.release_losses(has_new_cycle)
        draw_counts = self.draw_totals.take(rows) + count_earlier_occurrences(rows)
        self.draw_totals[rows] = draw_counts + 1
        return Round(block, draw_counts)

    def _draw_block(self, step_count: int, rng: np.random.Generator) -> Block:
        gradient_norms = self._predict_gradient_norms()
        self.rates = self._convert_to_rates(gradient_norms.copy())
        self._estimate_variance_reduction(gradient_norms)
        del gradient_norms
        has_directions = self._directions.any()

        def draw_rows(rows: Array, rates: Array, draw_count: int) -> tuple[Array, Array]:
            if has_directions:
                rows = sort_by_direction(rows, self._strata, self._directions, rates)
            if self._independent_rounds:
                rows, weights = sample_weighted_rows(rows, rates, draw_count, rng)
            else:
                rows, weights = draw_next_rows(self._clocks, rows, rates, draw_count, rng)
            return rows, weights * self.emphasis.take(rows)

        if self._length_groups is not None:
            return self._length_groups.sample_rows(self.rates, step_count, rng, draw_rows)
        draw_count = step_count * self._batch_size
        rows, weights = draw_rows(self._order, self.rates, draw_count)
        positions = generate_stride_permutation(draw_count, int(rng.integers(draw_count)), 0, draw_count)
        return Batch(rows.take(positions).astype(np.int64), weights.take(positions))

    def _predict_gradient_norms(self) -> Array:
        # A smooth loss bounds the squared gradient norm, so its square root is the importance score.
        gradient_norms = mix_with_uniform(np.sqrt(self._estimator.predict_losses()))
        gradient_norms *= self.emphasis
        return gradient_norms

    def _convert_to_rates(self, scores: Array) -> Array:
        scores[self._high_leverage_rows] *= self._leverage_factors
        rates: Array = np.minimum(mix_with_uniform(scores), self._max_rate, out=scores)
        rates += max(1 - rates.mean(), 0)
        return rates if self._mixture is None else self._mixture.rescale_rows(rates)

    def _estimate_variance_reduction(self, gradient_norms: Array) -> None:
        squares = np.square(gradient_norms, out=gradient_norms)
        self.variance_reduction = float(squares.sum() / (squares / self.rates).sum())


def mix_with_uniform(values: Array) -> Array:
    """Rescale `values` in place to mean 1, mixed with a uniform component of `MIN_RATE`."""
    mean = float(values.mean())
    is_positive = mean > 1e-30  # otherwise the result is uniform
    values *= (1 - MIN_RATE) / mean if is_positive else 0
    values += MIN_RATE if is_positive else 1
    return values
