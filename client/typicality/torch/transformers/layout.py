"""Map a batch's tensors to its rows, whether each row is a sequence or several rows are packed into one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from typicality.errors import InputError
from typicality.torch.data.batch_rows import sum_per_row

TOKEN_ROWS_KEY = "typicality_token_rows"  # added by the collator, and removed before the model gets the batch

type Collator = Callable[[list[Any]], Any]


class Segment(NamedTuple):
    """The tokens from `start` to `stop` of the row at position `row` of a batch."""

    row: int
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class RowLayout:
    """Assigns the elements of a batch's tensors to its rows.

    Attributes:
        token_rows: For a packed batch, each token's row, of shape (sequence_count, width). Otherwise None.
    """

    row_count: int
    token_rows: Tensor | None = None

    def covers_tensor(self, tensor: Tensor) -> bool:
        """Whether every element of `tensor` belongs to one row."""
        return self._get_token_rows(tensor) is not None or tensor.shape[:1] == (self.row_count,)

    def broadcast_to(self, row_values: Tensor, tensor: Tensor) -> Tensor:
        """Return one value per row in a shape that broadcasts against `tensor`, on its device."""
        values = row_values.to(tensor.device)
        if (token_rows := self._get_token_rows(tensor)) is not None:
            values = values[token_rows.to(tensor.device)]
        return values.reshape(*values.shape, *[1] * (tensor.ndim - values.ndim))

    def sum_per_row(self, name: str, tensor: Tensor) -> Tensor:
        """Sum the elements of each row, in at least 32 bits. `name` identifies `tensor` in an error."""
        token_rows = self._get_token_rows(tensor) if isinstance(tensor, Tensor) else None
        if token_rows is None:
            return sum_per_row(name, tensor, self.row_count)
        sums = sum_per_row(name, tensor.flatten(0, 1), token_rows.numel())
        return sums.new_zeros(self.row_count).index_add(0, token_rows.flatten().to(sums.device), sums)

    def unflatten_values(self, values: Tensor) -> Tensor | None:
        """Restore the first axis of flattened per-token or per-row values, or return None if none fits."""
        for count in (self.row_count if self.token_rows is None else len(self.token_rows), self.row_count):
            if values.numel() % count == 0 and self.covers_tensor(candidate := values.reshape(count, -1)):
                return candidate
        return None

    def _get_token_rows(self, tensor: Tensor) -> Tensor | None:
        if self.token_rows is None:
            return None
        sequence_count, width = self.token_rows.shape
        # A next-token loss may omit the last position, which has no target.
        is_per_token = tensor.shape[:2] in ((sequence_count, width), (sequence_count, width - 1))
        return self.token_rows[:, : tensor.shape[1]] if is_per_token else None


def collate_with_token_rows(collate: Collator, items: list[Any]) -> Any:
    """Call `collate`. If it concatenates the rows, as padding-free collators do, record each token's row."""
    inputs = collate(items)
    if "input_ids" in inputs and len(inputs["input_ids"]) != len(items):
        segments = [Segment(row, 0, len(item.get("input_ids", ()))) for row, item in enumerate(items)]
        inputs[TOKEN_ROWS_KEY] = find_token_rows(inputs, [segments])
    return inputs


def find_token_rows(inputs: Any, packs: list[list[Segment]]) -> Tensor:
    """Return each token's row, after checking `packs` against the restarts of the batch's `position_ids`.

    Padding, which has no targets, is assigned to row 0.
    """
    sequence_count, width = inputs["input_ids"].shape
    if sequence_count == 1:
        packs = [[segment for pack in packs for segment in pack]]
    positions = np.asarray(inputs.get("position_ids", ()))
    error = InputError(
        f"the collator made {sequence_count} sequences whose position_ids do not restart at each row, so the "
        "sampler's weights cannot be assigned to tokens: keep the rows whole and in order, return "
        "position_ids, or use a sampler without weights"
    )
    if positions.shape != (len(packs), width):
        raise error
    token_rows = np.zeros(positions.shape, np.int64)
    for sequence, pack in enumerate(packs):
        lengths = np.array([segment.length for segment in pack])
        stops = lengths.cumsum()
        starts = (stops - lengths)[lengths > 0]
        if not 0 < stops[-1] <= width or (positions[sequence, starts] != positions[0, 0]).any():
            raise error
        token_rows[sequence, : stops[-1]] = np.repeat([segment.row for segment in pack], lengths)
    return torch.from_numpy(token_rows)
