"""Test whether a dataset's items are in the index's row order, from their content.

A triplet is a row, one of its nearest neighbours in the index, and a random control with that neighbour's
class. In a shuffled dataset the neighbour is the closer item with probability 1/2, even if the shuffle keeps
the classes. Wald's sequential test compares that hypothesis with `ALIGNED_PROBABILITY`.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import numpy as np

from typicality.core.labels import encode_classes
from typicality.core.types import Array
from typicality.index import Index
from typicality.torch.data.dataset_fields import get_source_rows
from typicality.torch.data.descriptors import Descriptors, View, compute_distances, describe_item

ALIGNED_PROBABILITY = 0.6  # a lower bound: the higher the true value, the sooner the test ends
# Log-likelihood ratios. Their exponentials bound the error rate of each view.
ACCEPT_THRESHOLD = math.log(1e3)
REJECT_THRESHOLD = math.log(1e-4)
PROOF_THRESHOLD = math.log(1e6)
MIN_ROW_COUNT = 50
MAX_TRIPLET_COUNT = 1024
CONTROL_POOL_SIZE = 100_000
TRIPLETS_PER_ROUND = 16
# Tokens and image statistics correlate only weakly with an encoder's neighbours, so their bound is stricter.
MIN_RELOAD_ACCURACY = {"tokens": 0.9, "image": 0.9, "vector": 0.75, "standardized": 0.75}

DescriptorLoader = Callable[[int], Descriptors]


def find_content_mismatch(dataset: Any, index: Index) -> str | None:
    """Return why the items cannot be in the index's order, or None if they are or the test is inconclusive.

    Dissimilar neighbours alone prove nothing, since an index may be built from unrelated features. Either
    the index must be built from content of the items' kind, or the order before a shuffle must match it.
    """
    if len(index) < MIN_ROW_COUNT or "features" not in index.info:
        return None

    def load_descriptors(row: int) -> Descriptors:
        return describe_item(dataset[row])

    describe = cache(load_descriptors)
    source_rows = get_source_rows(dataset)
    if source_rows is None and not any(_is_indexed(view, index) for view in describe(0)):
        return None
    triplets = _draw_triplets(index)
    evidence = _accumulate_evidence(describe, triplets, ACCEPT_THRESHOLD)
    if max(evidence.values(), default=0) >= ACCEPT_THRESHOLD:
        return None
    rejected = [view for view, value in evidence.items() if value <= REJECT_THRESHOLD]
    reason = "rows that are neighbours in the index are no more alike in the dataset than random rows"
    for view in rejected:
        if _is_indexed(view, index) and _survives_reload(view, describe, load_descriptors, triplets):
            return reason
    if rejected and source_rows is not None:
        unshuffled = _accumulate_evidence(describe, np.argsort(source_rows)[triplets], PROOF_THRESHOLD)
        if max(unshuffled.values(), default=0) >= PROOF_THRESHOLD:
            return f"{reason}, and were alike before the dataset was shuffled"
    return None


def _is_indexed(view: View, index: Index) -> bool:
    """Whether the index was built from the kind of content that `view` describes."""
    fields = index.info.get("input", {}).get("fields", ())
    kinds = {field["kind"] for field in fields}
    if kinds & {"text", "image"}:
        return (kinds, view.kind) in (({"text"}, "tokens"), ({"image"}, "image"))
    return view.size > 1 and view.size in (index.info["features"], len(fields))


def _draw_triplets(index: Index) -> Array:
    rng = np.random.default_rng(0)
    row_count = len(index)
    draws = np.arange(2 * MAX_TRIPLET_COUNT)  # oversample, since invalid triplets are dropped
    anchors = np.resize(rng.choice(row_count, min(row_count, len(draws)), replace=False), len(draws))
    nearest = index.neighbours[anchors]
    neighbours = nearest[draws, draws // row_count % min(3, nearest.shape[1])]
    pool = rng.choice(row_count, min(row_count, CONTROL_POOL_SIZE), replace=False)
    labels = index.arrays.get("labels")
    if labels is None or labels.ndim > 1 or encode_classes(labels[pool]) is None:
        labels = np.broadcast_to(0, row_count)
    pool = pool[np.argsort(labels[pool], kind="stable")]
    start, stop = (np.searchsorted(labels[pool], labels[neighbours], side) for side in ("left", "right"))
    controls = pool[np.minimum(rng.integers(start, np.maximum(stop, start + 1)), len(pool) - 1)]
    # A subset marks a missing neighbour with the row's own index.
    is_valid = (start < stop) & (neighbours != anchors) & (controls != anchors)
    is_valid &= (nearest != controls[:, None]).all(axis=1)
    triplets: Array = np.column_stack([anchors, neighbours, controls])[is_valid]
    return triplets[:MAX_TRIPLET_COUNT]


def _accumulate_evidence(describe: DescriptorLoader, triplets: Array, threshold: float) -> dict[View, float]:
    """Sum each view's log-likelihood ratio of aligned to shuffled, until one reaches `threshold`."""
    evidence: dict[View, float] = {}
    for start in range(0, len(triplets), TRIPLETS_PER_ROUND):
        rows = triplets[start : start + TRIPLETS_PER_ROUND].tolist()
        descriptors = [[describe(row) for row in triplet] for triplet in rows]
        for view, wins, losses in _count_outcomes(descriptors):
            gain = wins * math.log(2 * ALIGNED_PROBABILITY) + losses * math.log(2 - 2 * ALIGNED_PROBABILITY)
            evidence[view] = evidence.get(view, 0) + gain
        if max(evidence.values(), default=0) >= threshold:
            break
    return evidence


def _survives_reload(
    view: View, describe: DescriptorLoader, reload: DescriptorLoader, triplets: Array
) -> bool:
    """Whether an item, loaded again, is closer to itself than to a control: augmentation may prevent it."""
    items = [[describe(row), reload(row), describe(control)] for row, _, control in triplets[:128].tolist()]
    counts = {item_view: (wins, losses) for item_view, wins, losses in _count_outcomes(items)}
    wins, losses = counts.get(view, (0, 0))
    return wins > MIN_RELOAD_ACCURACY[view.kind] * (wins + losses)


def _count_outcomes(triplets: list[list[Descriptors]]) -> Iterator[tuple[View, int, int]]:
    """Per view, count how often the second item is closer to the first than the third is, and farther."""
    for view in {view for first, _, _ in triplets for view in first}:
        complete = [triplet for triplet in triplets if all(view in item for item in triplet)]
        if complete:
            descriptors = [[item[view] for item in triplet] for triplet in complete]
            to_second, to_third = compute_distances(view, descriptors).T
            yield view, int((to_second < to_third).sum()), int((to_second > to_third).sum())
