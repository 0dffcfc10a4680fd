"""The scan of the inverted lists, whose centers come from FAISS's k-means.

FAISS's own scan keeps a heap per query, which takes most of its time at k = 90, and reads a list once per
query. This one reads a list once per group of queries, appends every point within a query's limit to a
buffer, and prunes the buffer only when it is full. `benchmarks/inverted_lists.py` compares the two.

Non-negative floats have the order of their bit patterns, so selection and sorting work on int32 views.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from typicality.core.types import Array
from typicality_service.kernels.base import InvertedLists
from typicality_service.kernels.cpu.jit import compile_kernel
from typicality_service.kernels.cpu.panels import (
    PANEL_WIDTH,
    QUERY_GROUP_SIZE,
    PackedLists,
    compute_panel_distances,
    pack_panels,
)

u64 = np.uint64
INITIAL_LIMIT = 1e30  # above the squared distance to any point, and below that to a panel's padding
# Each query's probes are scanned in passes, split at these ranks. The nearest lists then lower its limit
# before most points are visited.
PASS_BOUNDARIES = [1, 4, 16]
FLOAT32_ONE_BITS = 0x3F800000
FLOAT32_INFINITY_BITS = 0x7F800000


class Candidates(NamedTuple):
    """One buffer of candidate neighbours per query."""

    squared_distances: Array  # shape (query_count, capacity)
    slots: Array  # of the same shape; see `PackedLists`
    counts: Array  # the number of candidates in each buffer
    limits: Array  # a point enters a buffer only if its squared distance is below this


class ListScanner:
    """The CPU's `SearchFunction`."""

    def __init__(self, lists: InvertedLists) -> None:
        self.list_count = len(lists.centers)
        self.points = pack_panels(lists.points, lists.offsets)
        self.centers = pack_panels(lists.centers, np.array([0, self.list_count]))  # as a single list

    def __call__(self, queries: Array, k: int, probe_count: int) -> tuple[Array, Array]:
        queries = np.require(queries, requirements=["C", "W"])
        single_list = np.zeros((len(queries), 1), np.int32)
        probed_lists, _ = _search_lists(self.centers, queries, single_list, probe_count)
        indices, squared_distances = _search_lists(self.points, queries, probed_lists, k)
        # Near an outlier, the probed lists can hold fewer than k points.
        is_incomplete = indices[:, -1] < 0
        if is_incomplete.any() and probe_count < self.list_count:
            indices[is_incomplete], squared_distances[is_incomplete] = self(
                queries[is_incomplete], k, min(4 * probe_count, self.list_count)
            )
        return indices, squared_distances


def _search_lists(packed: PackedLists, queries: Array, probed_lists: Array, k: int) -> tuple[Array, Array]:
    """Return the indices and squared distances of each query's `k` nearest points in its `probed_lists`.

    If those hold fewer than `k` points, the remaining indices are -1.
    """
    query_count = len(queries)
    buffer_shape = (query_count, 3 * k + 2 * PANEL_WIDTH)
    candidates = Candidates(
        squared_distances=np.empty(buffer_shape, np.float32),
        slots=np.empty(buffer_shape, np.int32),
        counts=np.zeros(query_count, np.int64),
        limits=np.full(query_count, INITIAL_LIMIT, np.float32),
    )
    for pass_lists in filter(np.size, np.split(probed_lists, PASS_BOUNDARIES, axis=1)):
        # Sort the (query, list) pairs by list. For uint16, numpy's stable sort is a radix sort.
        pair_order = np.argsort(pass_lists.ravel().astype(np.uint16), kind="stable")
        query_indices = pair_order // pass_lists.shape[1]
        list_indices = pass_lists.ravel()[pair_order]
        _scan_lists(queries, query_indices, list_indices, packed.panel_offsets, packed.panels, k, candidates)
    keys = np.full((query_count, _get_max_retained(k)), np.iinfo(np.int64).max)
    _write_sort_keys(candidates, packed.slot_to_point, k, keys)
    keys.sort(axis=1)
    return keys[:, :k].astype(np.int32), (keys[:, :k] >> 32).astype(np.int32).view(np.float32)


@compile_kernel
def _scan_lists(
    queries: Array,
    query_indices: Array,
    list_indices: Array,
    panel_offsets: Array,
    panels: Array,
    k: int,
    candidates: Candidates,
) -> None:
    """Scan list `list_indices[i]` for query `query_indices[i]`. Equal list indices must be adjacent."""
    squared_distances, slots, counts, limits = candidates
    group = np.zeros((queries.shape[1], QUERY_GROUP_SIZE), np.float32)
    group_limits = np.empty(QUERY_GROUP_SIZE, np.float32)
    panel_distances = np.empty(QUERY_GROUP_SIZE * PANEL_WIDTH, np.float32)
    limit_guess = FLOAT32_ONE_BITS
    start = 0
    while start < len(list_indices):
        # Group the next queries of one list. A limit of 0 disables the group's unused members.
        group_size = 0
        group_limits[:] = 0
        while (
            group_size < QUERY_GROUP_SIZE
            and start + group_size < len(list_indices)
            and list_indices[start + group_size] == list_indices[start]
        ):
            query = query_indices[start + group_size]
            for column in range(len(group)):
                group[column, group_size] = queries[query, column]
            group_limits[group_size] = limits[query]
            group_size += 1
        for panel in range(panel_offsets[list_indices[start]], panel_offsets[list_indices[start] + 1]):
            hit_mask = compute_panel_distances(group, group_limits, panels, panel, panel_distances)
            if not hit_mask:
                continue
            for member in range(group_size):
                query = u64(query_indices[start + member])
                count = u64(counts[query])
                lane_mask = (hit_mask >> u64(member * PANEL_WIDTH)) & u64(2**PANEL_WIDTH - 1)
                while lane_mask:
                    lane = u64(trailing_zeros(lane_mask))
                    lane_mask &= lane_mask - u64(1)
                    squared_distances[query, count] = panel_distances[u64(member * PANEL_WIDTH) + lane]
                    slots[query, count] = u64(panel * PANEL_WIDTH) + lane
                    count += u64(1)
                counts[query] = count
                if counts[query] > squared_distances.shape[1] - PANEL_WIDTH:
                    limit_guess = _prune_candidates(candidates, query_indices[start + member], k, limit_guess)
                    group_limits[member] = limits[query]
        start += group_size


@compile_kernel
def _write_sort_keys(candidates: Candidates, slot_to_point: Array, k: int, keys: Array) -> None:
    """A key holds the squared distance in its upper 32 bits, and the point's index in its lower 32."""
    squared_distances, slots, counts, _ = candidates
    bits = squared_distances.view(np.int32)
    limit_guess = FLOAT32_ONE_BITS
    for query in range(len(keys)):
        if counts[query] > keys.shape[1]:
            limit_guess = _prune_candidates(candidates, query, k, limit_guess)
        for i in range(counts[query]):
            keys[query, i] = np.int64(bits[query, i]) << 32 | slot_to_point[slots[query, i]]


@compile_kernel
def _get_max_retained(k: int) -> int:
    """Return how many candidates pruning may retain. Retaining exactly `k` would take more passes."""
    return k + max(8, k // 4)


@compile_kernel
def _prune_candidates(candidates: Candidates, query: int, k: int, limit_guess: int) -> int:
    """Retain at least the `k` nearest candidates of `query`, lower its limit, and return the limit's bits."""
    squared_distances, slots, counts, limits = candidates
    bits = squared_distances[query].view(np.int32)[: counts[query]]
    query_slots = slots[query]
    limit = _find_threshold(bits, k, _get_max_retained(k), limit_guess)
    # Both loops are branch-free, because their comparisons are unpredictable.
    ties_needed = k
    for i in range(len(bits)):
        ties_needed -= bits[i] < limit
    retained_count = u64(0)
    for i in range(len(bits)):
        value = bits[i]
        bits[retained_count], query_slots[retained_count] = value, query_slots[i]
        retained_count += u64((value < limit) | ((value == limit) & (ties_needed > 0)))
        ties_needed -= value == limit
    counts[query] = retained_count
    limits.view(np.int32)[query] = limit
    return limit


@compile_kernel
def _find_threshold(values: Array, min_count: int, max_count: int, guess: int) -> int:
    """Return a threshold that `min_count` to `max_count` of the `values` are below.

    If ties rule that out, fewer are below it, and the tied values equal it. The search is exponential from
    `guess`, then binary. The previous query's limit is a good guess.
    """
    low, high = 0, FLOAT32_INFINITY_BITS
    stride = 1 << 20  # an eighth of the range of one float32 exponent
    while high - low > 1:
        if not low < guess < high:
            guess = (low + high) // 2
        threshold = np.int32(guess)
        count_below = np.int32(0)
        for i in range(len(values)):
            count_below = np.int32(count_below + np.int32(values[i] < threshold))
        if count_below < min_count:
            low = guess
            guess += stride
        elif count_below > max_count:
            high = guess
            guess -= stride
        else:
            return guess
        stride = min(2 * stride, 1 << 31)
    return low
