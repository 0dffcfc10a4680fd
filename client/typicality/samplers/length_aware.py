"""The base class of the samplers that can draw batches of similar length."""

from abc import abstractmethod
from typing import Self

from numpy.typing import ArrayLike

from typicality.core.hashing import digest_array
from typicality.core.types import Array
from typicality.errors import InputError
from typicality.samplers.base import Sampler
from typicality.samplers.lengths import LengthGroups


class LengthAwareSampler(Sampler):
    """A sampler that stratifies along `_order`, and can do so within groups of rows of similar length."""

    _order: Array
    _length_groups: LengthGroups | None = None

    def group_by_length(self, lengths: ArrayLike, max_tokens: int | None = None) -> Self:
        """Do what the constructor's `lengths` and `max_tokens` do. It returns the sampler to epoch 0.

        Args:
            lengths: Each row's number of tokens.
            max_tokens: The most padded tokens per step, summed over all ranks.

        Returns:
            This sampler.

        Raises:
            InputError: If `lengths` is not one integer per row, or a row is longer than `max_tokens`.

        Example:
            sampler.group_by_length([len(ids) for ids in dataset["input_ids"]])
        """
        groups = LengthGroups(self._order, lengths, self.batch_size, max_tokens)
        self._length_groups = groups
        self._lengths = groups.lengths
        self.max_tokens = groups.max_tokens
        self._steps_per_epoch = groups.steps_per_epoch
        if self.max_tokens is not None:
            self.needs_weights = True
            self._config["drop_last"] = False
        elif self._config["drop_last"]:
            self.full_batches()
        self._config |= {"lengths": digest_array(groups.lengths), "max_tokens": self.max_tokens}
        self._choose_block_length()
        self.reset()
        return self

    def _apply_length_options(self, lengths: ArrayLike | None, max_tokens: int | None) -> None:
        if lengths is not None:
            self.group_by_length(lengths, max_tokens)
        elif max_tokens is not None:
            raise InputError("max_tokens needs lengths: pass each row's number of tokens")
        else:
            self._choose_block_length()
            self.reset()

    @abstractmethod
    def _choose_block_length(self) -> None:
        """Set `_steps_per_block`, which depends on the length of an epoch."""
