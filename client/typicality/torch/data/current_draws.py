"""The draws of the batch that this process is loading, which `Loader` passes to the dataset's transforms."""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from typicality.core.types import Array
from typicality.samplers.draws import Draws

# From the draws and a stream number, to one entry per row.
type Generator = Callable[[Draws, int], Array]

# The draws, and for each consumer's id the entries that it has not yet taken.
_current: ContextVar[tuple[Draws, dict[int, Iterator[Any]]] | None] = ContextVar("draws", default=None)


def set_current_draws(draws: Draws | None) -> None:
    _current.set(None if draws is None else (draws, {}))


def take_next_entry(consumer: object, generate: Generator) -> Any:
    """Return the entry of `generate` for the row that `consumer` is called on, or None if there is none.

    Datasets load a batch's rows in order, so a consumer's k-th call is for the k-th row. If it is not, as for
    a transform that is applied to some rows only, each call still gets its own uniformly distributed entry.
    """
    current = _current.get()
    if current is None:
        return None
    draws, entries = current
    if id(consumer) not in entries:
        entries[id(consumer)] = iter(generate(draws, len(entries)).tolist())
    return next(entries[id(consumer)], None)
