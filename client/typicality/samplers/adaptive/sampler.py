"""Importance sampling from the losses that training already computes."""

import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from numpy.typing import ArrayLike

from typicality.core.types import Array
from typicality.core.validation import check_flag, check_integer, check_number
from typicality.errors import InputError
from typicality.index import Index
from typicality.samplers.adaptive.feedback import FeedbackBatch, FeedbackQueue, concatenate_to_numpy
from typicality.samplers.adaptive.outputs import summarize_logits
from typicality.samplers.adaptive.planner import Planner, Round
from typicality.samplers.adaptive.screening import ScreenedBatch, screen_batch
from typicality.samplers.batch import Batch, Block, RaggedBlock
from typicality.samplers.distributed import DistributedContext
from typicality.samplers.length_aware import LengthAwareSampler
from typicality.samplers.mixture import make_mixture
from typicality.samplers.serialization import (
    AdaptiveArrays,
    SamplerState,
    add_adaptive_arrays,
    read_adaptive_arrays,
)

ROUNDS_PER_EPOCH = 4  # or in total, if training is shorter than one epoch
DEFAULT_DELAY = 32
MAX_EPOCHS = 1e12


class AdaptiveSampler(LengthAwareSampler):
    """Draws rows with a high loss more often, and lowers their weights to compensate.

    Four times per epoch it predicts each row's loss from the index and the feedback so far, and plans a round
    of draws along the index's order, at rates in proportion to the prediction's square root. Unless
    `max_tokens` is set, every batch is full, and an epoch has as many batches as with shuffling.

    The weights cancel the sampling rates, so the objective is the unweighted mean loss at every stage of
    training. Only `noisy_labels=True` and `fractions` change the objective.

    Args:
        index: The index of the dataset.
        batch_size: Rows per step, summed over all ranks.
        seed: The random seed. See `Sampler`.
        epochs: The length of training in epochs. It matters only below one epoch, which gets shorter rounds.
        steps: The length of training in batches, in place of `epochs`.
        unbiased: Draw each round independently, so that a weight is exactly 1 / (n p) given all earlier
            batches. By default a row is drawn without replacement, as in shuffling, and the gradient is
            unbiased on average over the earlier batches, up to a term of order 1 / n.
        noisy_labels: Declare that some class labels are wrong. Each row's weight in the objective is then the
            probability that its label is right. See `emphasis`. Do not set it if the labels are samples of
            true probabilities, such as clicks: predicted probabilities would become too extreme.
        delay: Step t uses feedback only up to step t - delay. Batches then do not depend on prefetching,
            provided that the loader runs fewer than `delay` batches ahead of `update`. By default it is 32,
            or that of a loaded state, and `Loader` raises it as far as its workers need.
        lengths: Each row's number of tokens. Each batch then holds rows of similar length, which reduces
            padding, and consecutive batches have different lengths.
        max_tokens: With `lengths`, the most padded tokens per step, summed over all ranks. `batch_size` is
            then an upper bound, and each weight is multiplied by its batch's size over the mean size.
        sources: The name of each row's source, for `fractions`.
        fractions: Each source's relative share of the draws and of the objective, by name. Rows are
            repeated or skipped to meet them, and an epoch keeps its length.

    Raises:
        InputError: If an argument is invalid, if both `epochs` and `steps` are given, if
            `noisy_labels` is combined with `unbiased` or with an index without class labels, or if a row is
            longer than `max_tokens`.

    Example:
        sampler = AdaptiveSampler(index, batch_size=50, epochs=3)
        for epoch in range(3):
            for batch in sampler.batches(epoch):
                logits = model(X[batch.indices])
                losses = loss_fn(logits, y[batch.indices])  # shape (batch_size,)
                sampler.update(batch.indices, losses.detach(), logits=logits)
                (losses * torch.from_numpy(batch.weights)).mean().backward()
    """

    needs_weights = True

    def __init__(
        self,
        index: Index,
        batch_size: int,
        seed: int | None = None,
        *,
        epochs: float | None = None,
        steps: int | None = None,
        unbiased: bool = False,
        noisy_labels: bool = False,
        delay: int | None = None,
        lengths: ArrayLike | None = None,
        max_tokens: int | None = None,
        sources: ArrayLike | None = None,
        fractions: Mapping[Any, float] | None = None,
    ) -> None:
        super().__init__(index, batch_size, seed)
        if epochs is not None and steps is not None:
            raise InputError("pass the length of training as either epochs or steps")
        self._epochs = (
            None if epochs is None else check_number("epochs", epochs, 0, MAX_EPOCHS, inclusive=False)
        )
        self._steps = None if steps is None else check_integer("steps", steps, 1)
        self.unbiased = check_flag("unbiased", unbiased)
        self.noisy_labels = check_flag("noisy_labels", noisy_labels)
        if self.noisy_labels and self.unbiased:
            raise InputError("noisy_labels=True changes the objective, so it excludes unbiased=True")
        if self.noisy_labels and "doubt" not in index.arrays:
            raise InputError("noisy_labels=True needs an index that was built with class labels")
        if delay is None:
            self._adopted_settings.add("delay")
        self._min_delay = 1
        self._config["noisy_labels"] = self.noisy_labels
        self._config["delay"] = DEFAULT_DELAY if delay is None else check_integer("delay", delay, 1)
        self._order = index.order
        self._mixture = make_mixture(sources, fractions, len(index))
        if self._mixture is not None:
            self._config["mixture"] = self._mixture.digest
        self._apply_length_options(lengths, max_tokens)

    @property
    def steps(self) -> int | None:
        """The length of training in batches, if `epochs` or `steps` was given."""
        return self._steps if self._epochs is None else math.ceil(self._epochs * len(self))

    @property
    def delay(self) -> int:
        """Step t uses feedback only up to step t - delay."""
        return self._config["delay"]

    def allow_prefetching(self, depth: int) -> None:
        """Prepare for a loader that draws `depth` batches ahead of training, by raising the default delay.

        Raises:
            InputError: If the constructor was given a `delay` of at most `depth`.
        """
        if depth >= self.delay and "delay" not in self._adopted_settings:
            raise InputError(
                f"batches are drawn {depth} steps ahead of training, but the sampler's delay is "
                f"{self.delay}: pass delay={depth + 1}, or reduce num_workers or prefetch_factor"
            )
        self._min_delay = depth + 1
        self._config["delay"] = max(self.delay, self._min_delay)

    def fit_rounds(self, step_count: int) -> None:
        """Fit the rounds to a run of `step_count` batches, unless `epochs` or `steps` was given."""
        round_length = -(-min(len(self), self.steps or step_count or len(self)) // ROUNDS_PER_EPOCH)
        self._steps_per_block = self._config["round_length"] = round_length  # one block is one round

    def _choose_block_length(self) -> None:
        self.fit_rounds(len(self))

    def reset(self, default_seed: int | None = None) -> None:
        """Return to epoch 0 and discard the loss history. See `Sampler.reset`."""
        super().reset(default_seed)
        self._planner = self._create_planner()
        self._feedback = FeedbackQueue(len(self.index))
        # The rounds from which a loader may still hold batches, keyed by their first global step.
        self._rounds: dict[int, Round] = {}
        # Global steps, which are counted across epochs.
        self._next_sample_step = 0
        self._next_feedback_step = 0
        self._has_feedback = False
        # Cached per pass, since querying torch costs more than the rest of `record_feedback`.
        self._pass_ranks: DistributedContext | None = None

    def update(
        self,
        indices: ArrayLike,
        losses: ArrayLike | None = None,
        *,
        logits: ArrayLike | None = None,
        scores: ArrayLike | None = None,
    ) -> None:
        """Report one batch's losses. Call it once per step, in order, and on every rank.

        Arrays, lists and tensors on any device are accepted. NaN and infinite values are ignored.

        Args:
            indices: `batch.indices`. Each rank passes its own shard, and receives those of the others.
            losses: One loss per row, before multiplication by `batch.weights`.
            logits: The model's outputs, of shape (batch_size, class_count), or one per row for a binary or
                regression model. Batches are then also stratified by the direction of each row's error.
            scores: One importance score per row, to use in place of `losses`.

        Raises:
            InputError: If there is not one loss and one row of logits per row, an index is out of range,
                or the ranks have no means to exchange their losses.

        Example:
            sampler.update(batch.indices, F.cross_entropy(logits, targets, reduction="none"))
        """
        if losses is None and scores is None:
            raise InputError("update needs the batch's losses, or scores")
        indices, scores = self._feedback.validate_and_copy(indices, losses if scores is None else scores)
        self.record_feedback(indices, scores, logits)

    def screen(self, batch: Batch, losses: ArrayLike, keep: int) -> ScreenedBatch:
        """Subsample a batch by its losses in a forward pass. Call it in place of `update`.

        Unlike `update`, this synchronizes with the device.

        Args:
            batch: A batch from `batches`.
            losses: One loss per row of `batch`.
            keep: The number of rows to select.

        Returns:
            The selected positions within `batch`, and their weights. Their weighted mean is an unbiased
            estimate of the whole batch's.

        Raises:
            InputError: If `keep` is below 1, or for the same reasons as `update`.

        Example:
            for batch in sampler.batches(epoch):  # for example, of 200 rows
                with torch.no_grad():
                    positions, weights = sampler.screen(batch, compute_losses(batch.indices), keep=50)
                (compute_losses(batch.indices[positions]) * torch.from_numpy(weights)).mean().backward()
        """
        keep = check_integer("keep", keep, 1)
        self.update(batch.indices, losses)
        rows = concatenate_to_numpy((batch.indices,), "int64")
        weights = concatenate_to_numpy((batch.weights,), "float32")
        host_losses = concatenate_to_numpy((losses,), "float32").ravel()
        offset = self._make_rng(self._next_feedback_step, self.ranks.rank, keep).random()
        return screen_batch(self.index.arrays["strata"].take(rows), weights, host_losses, keep, offset)

    @property
    def rates(self) -> Array:
        """Each row's expected number of draws per `len(index)` draws. The mean is 1 and the minimum 0.1."""
        return self._planner.rates.copy()

    @property
    def emphasis(self) -> Array:
        """Each row's weight in the objective, with mean 1. Only `noisy_labels` and `fractions` vary it."""
        return self._planner.emphasis.copy()

    def get_metrics(self) -> dict[str, float]:
        """Return figures to log. See `Sampler.get_metrics`."""
        return super().get_metrics() | {
            "variance_reduction": self._planner.variance_reduction,
            "discounted_fraction": self._planner.discounted_fraction,
        }

    def state_dict(self) -> SamplerState:
        """Return the position, the loss history and the pending feedback. See `Sampler.state_dict`.

        The state can also resume from up to `delay` steps earlier, which a prefetching loader requires.
        """
        state = super().state_dict()
        arrays = AdaptiveArrays(
            planner=self._planner.get_arrays(),
            pending_feedback=self._feedback.peek_all().get_arrays(),
            rounds={step: draws.get_arrays() for step, draws in self._rounds.items()},
        )
        add_adaptive_arrays(state, arrays)
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore the position, the loss history and the pending feedback. See `Sampler.load_state_dict`."""
        super().load_state_dict(state)
        arrays = read_adaptive_arrays(state)
        self._planner = self._create_planner()
        self._planner.load_arrays(arrays.planner)
        self._feedback.replace_all(FeedbackBatch(**arrays.pending_feedback))
        self._rounds = {step: Round.from_arrays(draws) for step, draws in arrays.rounds.items()}
        self._statistics.is_drawn = self._planner.draw_totals > 0
        self._config["delay"] = max(check_integer("delay", state.get("delay"), 1), self._min_delay)
        self._next_sample_step = self.cursor.epoch * len(self) + self.cursor.step
        self._next_feedback_step = self._next_sample_step
        self._has_feedback = True

    def record_feedback(self, indices: Any, scores: Any, logits: Any = None) -> None:
        """Do what `update` does, without validation or copying. Used by `Loader`.

        The caller must not modify `indices` or `scores` afterwards.
        """
        outputs = None if logits is None else summarize_logits(logits, len(indices))
        ranks = self._pass_ranks or self.ranks
        step = min(self._next_feedback_step, self._next_sample_step - 1)
        if ranks.world_size > 1:  # gather on every step, so that any one rank can save the whole state
            columns = [scores] if outputs is None else [scores, *outputs.T]
            if self.max_tokens is not None and self._is_shard_padding(step, ranks):
                indices = indices[:0]  # another rank reports the same row
                columns = [column[:0] for column in columns]
            max_size = self.batch_size if self._length_groups is None else self._length_groups.max_batch_size
            width = ranks.get_max_shard_size(max_size, self.group_size)
            indices, values = ranks.all_gather_columns(indices, columns, width)
            scores = values[0]
            outputs = None if outputs is None else values[1:].T
        self._feedback.enqueue(step, indices, scores, outputs)
        self._next_feedback_step = step + 1
        self._has_feedback = True

    def _create_planner(self) -> Planner:
        return Planner(
            self.index,
            self.batch_size,
            noisy_labels=self.noisy_labels,
            independent_rounds=self.unbiased,
            length_groups=self._length_groups,
            mixture=self._mixture,
        )

    def _is_shard_padding(self, global_step: int, ranks: DistributedContext) -> bool:
        """Whether the batch of `global_step` has too few rows to give this rank one of its own."""
        for start, (block, _) in self._rounds.items():
            offset = global_step - start
            if isinstance(block, RaggedBlock) and 0 <= offset < len(block.bounds) - 1:
                shard = ranks.get_shard_slice(
                    block.bounds[offset + 1] - block.bounds[offset], self.group_size
                )
                return bool(shard.start == shard.stop)
        return False

    def _iter_batch_slices(self, epoch: int | None) -> Iterator[tuple[Block, slice]]:
        if self._next_sample_step and not self._has_feedback:  # an epoch can be shorter than the delay
            self._warn_missing_feedback()
        self._pass_ranks = self.ranks
        cursor = self.cursor
        for block_and_slice in super()._iter_batch_slices(epoch):
            self._align_step_counters(cursor.epoch * self._steps_per_epoch + cursor.step - 1)
            self._next_sample_step += 1
            yield block_and_slice

    def _align_step_counters(self, global_step: int) -> None:
        # They differ if a pass was abandoned or repeated. No more feedback will arrive for that pass.
        if global_step != self._next_sample_step:
            self._next_sample_step = global_step
            self._next_feedback_step = global_step

    def _draw_block(self, epoch: int, first_step: int, step_count: int) -> Block:
        start = epoch * len(self) + first_step
        if start not in self._rounds:
            self._align_step_counters(start)
            self._apply_feedback_before(start - self.delay + 1)
            expired = start - self.delay - self._steps_per_block
            self._rounds = {step: draws for step, draws in self._rounds.items() if expired < step < start}
            self._rounds[start] = self._planner.plan_round(start, step_count, self._make_rng(start))
        return self._rounds[start].block

    def _count_earlier_draws(self, epoch: int, first_step: int, block: Block) -> Array:
        return self._rounds[epoch * len(self) + first_step].draw_counts

    def _apply_feedback_before(self, global_step: int) -> None:
        if self._next_feedback_step < global_step:
            self._warn_missing_feedback()
        self._planner.apply_feedback(self._feedback.dequeue_before(global_step))

    def _warn_missing_feedback(self) -> None:
        warnings.warn(
            "AdaptiveSampler is missing feedback: call update(batch.indices, losses) once per step. "
            f"If you already do, the loader runs {self.delay} or more batches ahead: increase delay",
            stacklevel=2,
        )
