"""Logits as feedback: stratification by the direction of the error, and the reference prior."""

import json
import tracemalloc
from itertools import chain, islice

import numpy as np
import pytest
import torch
from scipy.special import softmax

from samplers.factories import make_index
from typicality import AdaptiveSampler, Index, InputError
from typicality.samplers.adaptive.outputs import summarize_logits

ROW_COUNT = 4000
BATCH_SIZE = 100
RNG = np.random.default_rng(0)
BASE_INDEX = make_index(ROW_COUNT)
INDEX = Index("one stratum", BASE_INDEX.arrays | {"strata": np.zeros(ROW_COUNT, np.int32)}, {})
CONFUSED_CLASSES = RNG.integers(1, 5, ROW_COUNT)  # independent of the index's order
LOGITS = (2 * np.eye(5)[CONFUSED_CLASSES] + np.eye(5)[0]).astype(np.float32)


def simulate_training(sampler, step_count, logits, convert=np.asarray):
    rows = []
    for batch in islice(chain.from_iterable(sampler.batches() for _ in range(99)), step_count):
        outputs = None if logits is None else convert(logits[batch.indices])
        sampler.update(batch.indices, np.ones(len(batch.indices)), logits=outputs)
        rows.append(batch.indices)
    return np.array(rows)


@pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, torch.from_numpy])
def test_summary_has_the_two_most_probable_classes(convert):
    logits = RNG.normal(size=(20, 7)).astype(np.float32) * 3
    summary = np.asarray(summarize_logits(convert(logits), 20))
    np.testing.assert_array_equal(summary[:, 2:], np.argsort(-logits)[:, :2])
    np.testing.assert_allclose(summary[:, :2], -np.sort(-softmax(logits, axis=1))[:, :2], rtol=1e-4)


@pytest.mark.parametrize(
    "logits", [LOGITS, (CONFUSED_CLASSES > 2) * 1.0, (CONFUSED_CLASSES > 2)[:, None] * 1.0]
)
def test_logits_balance_the_error_directions_of_each_batch(logits):
    def measure_imbalance(logits):
        rows = simulate_training(AdaptiveSampler(INDEX, BATCH_SIZE, delay=1), 120, logits)[40:]
        return (CONFUSED_CLASSES[rows] > 2).sum(axis=1).std()

    assert measure_imbalance(logits) < 0.4 * measure_imbalance(None)


@pytest.mark.parametrize("completed_steps", [7, 55])
def test_state_with_pending_logits_resumes_exactly(completed_steps):
    original, restored, reference = (AdaptiveSampler(INDEX, BATCH_SIZE, delay=5) for _ in range(3))
    simulate_training(original, completed_steps, LOGITS, torch.from_numpy)
    restored.load_state_dict(json.loads(json.dumps(original.state_dict())))
    np.testing.assert_array_equal(
        simulate_training(restored, 100 - completed_steps, LOGITS),
        simulate_training(reference, 100, LOGITS)[completed_steps:],
    )


def test_non_finite_and_omitted_logits_are_ignored():
    sampler = AdaptiveSampler(INDEX, BATCH_SIZE, delay=1)
    values = [None, np.full((BATCH_SIZE, 5), np.nan), np.full((BATCH_SIZE, 5), np.inf)]
    rows = []
    for step, batch in enumerate(sampler.batches(0)):
        sampler.update(batch.indices, np.ones(BATCH_SIZE), logits=values[step % 3])
        rows.append(batch.indices)
    np.testing.assert_array_equal(
        rows, simulate_training(AdaptiveSampler(INDEX, BATCH_SIZE, delay=1), 40, None)
    )


def test_logits_stay_on_their_device():
    sampler = AdaptiveSampler(INDEX, BATCH_SIZE)
    batch = next(sampler.batches())
    # A meta tensor has no values, so reading one raises.
    logits = torch.empty(BATCH_SIZE, 10, device="meta", dtype=torch.bfloat16)
    sampler.update(batch.indices, logits[:, 0], logits=logits)


@pytest.mark.parametrize("logits", [np.ones((3, 5)), np.ones((2, 7, 5)), torch.ones(2, 0), 1.0, ["a", "b"]])
def test_invalid_logits_raise(logits):
    with pytest.raises(InputError, match="logits must"):
        AdaptiveSampler(INDEX, BATCH_SIZE).update([0, 1], [1, 1], logits=logits)


@pytest.mark.parametrize("has_lengths", [False, True])
def test_memory_is_below_100_bytes_per_row_with_many_classes(has_lengths):
    row_count = 200_000
    index = make_index(row_count)
    lengths = RNG.integers(1, 100, row_count) if has_lengths else None
    logits = RNG.normal(size=(128, 200)).astype(np.float32)
    losses = RNG.random(128)
    tracemalloc.start()
    try:
        sampler = AdaptiveSampler(index, 128, lengths=lengths)
        for batch in chain(sampler.batches(0), islice(sampler.batches(1), 500)):
            sampler.update(batch.indices, losses, logits=logits)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes / row_count < 100


def test_reference_probabilities_make_the_first_round_adaptive():
    is_hard = np.arange(ROW_COUNT) % 5 == 0
    arrays = INDEX.arrays | {"reference_probability": np.where(is_hard, 0.2, 0.99).astype(np.float32)}
    rows, weights = next(AdaptiveSampler(Index("reference", arrays, {}), 1000).batches())
    assert is_hard[rows].mean() > 0.3
    assert weights[is_hard[rows]].sum() / weights.sum() == pytest.approx(0.2, abs=0.01)
