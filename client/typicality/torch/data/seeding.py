"""Seed worker processes from each batch's position, so that random augmentation resumes exactly."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from typicality.core.hashing import digest_json
from typicality.samplers.batch import BatchShard
from typicality.samplers.draws import Draws
from typicality.torch.data.current_draws import set_current_draws


class SeededIndices(list[int]):
    """Row indices that seed a worker when it unpickles them, which happens just before it loads the rows.

    Wrapping the dataset could do the same, but `worker_init_fn` would then no longer see the user's dataset.
    """

    def __init__(self, shard: BatchShard, rank: int) -> None:
        super().__init__(shard.batch.indices.tolist())
        self._key = [shard.seed, rank, shard.epoch, shard.step]
        self._draws = shard.draws

    def __reduce__(self) -> tuple[Any, ...]:
        return _seed_worker, (list(self), self._key, self._draws)


@contextmanager
def fork_random_state() -> Iterator[None]:
    """Seed the global CPU generators identically in every process, and restore their states on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=[]):
            _seed_generators([])
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


def _seed_worker(rows: list[int], key: list[int], draws: Draws | None) -> list[int]:
    _seed_generators(key)
    set_current_draws(draws)
    return rows


def _seed_generators(key: list[int]) -> None:
    seed = int(digest_json(key)[:24], 16)
    # Three seeds, since all three generators are Mersenne Twisters and would produce the same stream.
    torch.default_generator.manual_seed(seed >> 64)
    np.random.seed(seed & 0xFFFFFFFF)  # noqa: NPY002
    random.seed(seed)
