"""Pair rows whose centered gradients have a negative inner product, for antithetic sampling."""

import numpy as np
from numpy.typing import ArrayLike

from typicality.core.arrays import as_vectors
from typicality.core.types import Array
from typicality.local import search_neighbours

CHUNK_ROWS = 4096
SWAP_ROUND_COUNT = 256


def opposite_pairs(gradients: ArrayLike, seed: int = 0) -> Array:
    """Pair each row with one whose gradient lies on the opposite side of the mean, for `AntitheticSampler`.

    The best partner of a gradient g is the row nearest to its reflection, 2 * mean - g. One nearest-neighbour
    search over the gradients and their reflections gives candidate pairs, which are matched greedily by
    inner product. The remaining rows are paired arbitrarily, and a fixed number of rounds of partner swaps
    then improves all pairs.

    Args:
        gradients: One vector per row, such as the result of `typicality.torch.gradient_sketches`. For a
            linear classifier with labels of -1 and 1, `labels[:, None] * features` needs no model.
        seed: The seed of the search and of the swaps.

    Returns:
        The index of each row's partner. With an odd number of rows, one row is its own partner.

    Raises:
        InputError: If `gradients` is empty or not finite.
        TypicalityError: If only the client is installed. The search is part of the full package.

    Example:
        ```python
        partners = typicality.opposite_pairs((2 * y - 1)[:, None] * X)
        sampler = typicality.AntitheticSampler(index, 50, partners=partners)
        ```
    """
    vectors = as_vectors(gradients)
    row_count = len(vectors)
    vectors = vectors - vectors.mean(axis=0, dtype=np.float64)
    vectors = (vectors / (np.abs(vectors).max() or 1)).astype(np.float32)
    partners = np.arange(row_count)
    if not vectors.any():
        _pair_remaining_rows(partners)
        return partners
    # Row `row_count + i` of the search is the reflection of row i.
    neighbours, order = search_neighbours(np.concatenate([vectors, -vectors]), seed)
    query_rows, neighbour_ranks = np.nonzero(neighbours[:row_count] >= row_count)
    candidate_rows = neighbours[query_rows, neighbour_ranks] - row_count
    _match_greedily(vectors, partners, query_rows, candidate_rows)
    _pair_remaining_rows(partners)
    _swap_partners(vectors, partners, order[order < row_count], np.random.default_rng(seed))
    return partners


def _match_greedily(vectors: Array, partners: Array, query_rows: Array, candidate_rows: Array) -> None:
    """Write disjoint (query, candidate) pairs to `partners`, in ascending order of their inner product."""
    inner_products = np.empty(len(query_rows), np.float32)
    for start in range(0, len(query_rows), CHUNK_ROWS):
        chunk = slice(start, start + CHUNK_ROWS)
        inner_products[chunk] = np.einsum(
            "ij,ij->i", vectors.take(query_rows[chunk], axis=0), vectors.take(candidate_rows[chunk], axis=0)
        )
    ranking = np.argsort(inner_products, kind="stable")
    is_unpaired = [True] * len(partners)
    for query, candidate in zip(query_rows[ranking].tolist(), candidate_rows[ranking].tolist(), strict=True):
        if is_unpaired[query] and is_unpaired[candidate] and query != candidate:
            is_unpaired[query] = is_unpaired[candidate] = False
            partners[query], partners[candidate] = candidate, query


def _pair_remaining_rows(partners: Array) -> None:
    unpaired_rows = np.flatnonzero(partners == np.arange(len(partners)))
    partners[unpaired_rows] = unpaired_rows[::-1]


def _swap_partners(vectors: Array, partners: Array, order: Array, rng: np.random.Generator) -> None:
    """Swap the partners of two rows, in place, wherever that lowers the sum of the pairs' inner products.

    Each round compares rows within a window of `order`. The window shrinks from all rows to adjacent ones.
    """
    # Renumber the rows by their position in `order`, so that the compared rows are close in memory.
    vectors = vectors[order]
    ordered_partners = np.argsort(order).astype(np.int32)[partners[order]]
    for window_size in np.geomspace(len(order), 1, SWAP_ROUND_COUNT):
        # Select one row per pair at random, so that no two swaps modify the same pair.
        keys = rng.permutation(len(order)).astype(np.int32).take(order)
        selected = np.flatnonzero(keys < keys.take(ordered_partners))
        jittered_positions = np.arange(len(selected)) + window_size * rng.random(len(selected))
        selected = selected.take(np.argsort(jittered_positions))
        for start in range(0, len(selected) - 1, CHUNK_ROWS):
            chunk = selected[start : start + CHUNK_ROWS]
            _apply_improving_swaps(vectors, ordered_partners, chunk[:-1:2], chunk[1::2])
    partners[order] = order[ordered_partners]


def _apply_improving_swaps(vectors: Array, partners: Array, first: Array, second: Array) -> None:
    """Swap the partners a', b' of each a in `first` and b in `second` if (a - b).(a' - b') is positive."""
    row_differences = vectors.take(first, axis=0) - vectors.take(second, axis=0)
    first_partners, second_partners = partners.take(first), partners.take(second)
    partner_differences = vectors.take(first_partners, axis=0) - vectors.take(second_partners, axis=0)
    improving = np.flatnonzero(np.einsum("ij,ij->i", row_differences, partner_differences) > 0)
    first, second = first.take(improving), second.take(improving)
    partners[first], partners[second] = partners[second], partners[first]
    partners[partners[first]], partners[partners[second]] = first, second
