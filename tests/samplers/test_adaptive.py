"""`AdaptiveSampler`: its response to feedback, its saved state and its input validation."""

import json
from collections import deque
from itertools import chain, islice

import numpy as np
import pytest
import torch

from samplers.factories import make_index
from typicality import AdaptiveSampler, Index, InputError

ROW_COUNT = 1200
RNG = np.random.default_rng(0)
POSITIONS = np.arange(ROW_COUNT) / ROW_COUNT
CLASSES = (POSITIONS * 4).astype(np.int64)
INDEX = make_index(ROW_COUNT, labels=CLASSES, line=POSITIONS)
LOSSES = (RNG.exponential(size=ROW_COUNT) ** 4).astype(np.float32)
IS_HARD = np.quantile(LOSSES, 0.9) < LOSSES


def make_sampler(index=INDEX, **options):
    return AdaptiveSampler(index, 30, **{"epochs": 4, "delay": 5} | options)


def simulate_training(sampler, steps=120, losses=LOSSES, prefetch=0, convert=lambda array: array):
    """Return the rows and weights of a training loop whose loader prefetches `prefetch` batches."""
    stream = chain.from_iterable(sampler.batches() for _ in range(steps))
    queue = deque(islice(stream, prefetch))
    trained = []
    for _ in range(steps):
        queue.append(next(stream))
        batch = queue.popleft()
        trained.append(batch)
        sampler.update(convert(batch.indices), convert(losses[batch.indices]))
    return tuple(np.array(part) for part in zip(*trained, strict=True))


@pytest.mark.parametrize("labels", [CLASSES, POSITIONS + 0.5, None])
def test_high_loss_rows_are_drawn_more_often_with_smaller_weights(labels):
    rows, weights = (
        part[60:]
        for part in simulate_training(make_sampler(make_index(ROW_COUNT, labels=labels, line=POSITIONS)))
    )
    assert IS_HARD[rows].mean() > 0.18  # 0.1 under uniform sampling
    assert weights[IS_HARD[rows]].mean() < weights[~IS_HARD[rows]].mean()


def test_batches_stay_stratified():
    rows, _ = simulate_training(make_sampler(), losses=np.ones(ROW_COUNT))
    assert (CLASSES[rows] == 0).sum(axis=1).std() < 1  # shuffled: 2.4


def test_equal_losses_give_unit_weights_and_each_row_once_per_epoch():
    rows, weights = simulate_training(make_sampler(make_index(ROW_COUNT)), 120, np.zeros(ROW_COUNT))
    assert [len(np.unique(epoch_rows)) for epoch_rows in rows.reshape(3, -1)] == [ROW_COUNT] * 3
    np.testing.assert_allclose(weights, 1, rtol=1e-5)


@pytest.mark.parametrize(
    "options", [{"prefetch": 4}, {"convert": torch.from_numpy}, {"convert": np.ndarray.tolist}]
)
def test_batches_do_not_depend_on_prefetching_or_array_type(options):
    np.testing.assert_array_equal(
        simulate_training(make_sampler(), **options), simulate_training(make_sampler())
    )


def test_step_uses_feedback_only_up_to_delay():
    def get_step_10_weights(perturbed_step):
        sampler = make_sampler()
        for step, batch in enumerate(islice(sampler.batches(0), 11)):
            sampler.update(batch.indices, LOSSES[batch.indices] if step == perturbed_step else np.ones(30))
        return batch.weights.tolist()

    assert get_step_10_weights(5) != get_step_10_weights(6) == get_step_10_weights(None)


@pytest.mark.parametrize("completed_steps", [0, 3, 10, 40, 57])
def test_state_resumes_exactly_with_pending_feedback(completed_steps):
    original, restored = make_sampler(), make_sampler()
    if completed_steps:
        simulate_training(original, completed_steps)
    restored.load_state_dict(json.loads(json.dumps(original.state_dict())))
    np.testing.assert_array_equal(
        simulate_training(restored, 120 - completed_steps),
        [part[completed_steps:] for part in simulate_training(make_sampler())],
    )


@pytest.mark.parametrize(("scale", "offset"), [(2.0**-60, 0), (2.0**60, 0), (1, 0.5), (1, -3)])
def test_batches_are_invariant_to_loss_scale_and_offset(scale, offset):
    losses = np.round(np.minimum(LOSSES, 100) * 256) / 256  # so that float32 shifts them exactly
    np.testing.assert_array_equal(
        simulate_training(make_sampler(), losses=losses * scale + offset)[0],
        simulate_training(make_sampler(), losses=losses)[0],
    )


@pytest.mark.parametrize("outlier", [np.nan, np.inf, -np.inf, 1e35])
def test_outlier_loss_does_not_affect_other_rows(outlier):
    rows, weights = simulate_training(
        make_sampler(), losses=np.where(np.arange(ROW_COUNT) == 7, outlier, LOSSES)
    )
    assert np.isfinite(weights).all()
    assert IS_HARD[rows[60:]].mean() > 0.15  # 0.1 under uniform sampling


def test_sampling_continues_when_all_losses_are_nan():
    rows, weights = simulate_training(make_sampler(), losses=np.full(ROW_COUNT, np.nan))
    assert np.isfinite(weights).all()
    assert len(np.unique(rows)) > 0.9 * ROW_COUNT


def test_rates_are_bounded_below_and_above():
    sampler = make_sampler(epochs=40)
    rows, _ = simulate_training(sampler, 1200, np.where(np.arange(ROW_COUNT) < 3, 1e6, 0))
    assert sampler.rates.min() > 0.099
    assert len(np.unique(rows[400:])) == ROW_COUNT
    assert (rows == 0).sum(axis=1).mean() < 1.5


def test_scores_override_losses_and_are_copied():
    sampler = make_sampler()
    scores = np.empty(30, np.float32)
    for batch in chain(sampler.batches(0), sampler.batches(1), sampler.batches(2)):
        scores[:] = LOSSES[batch.indices]
        sampler.update(batch.indices, np.ones(30), scores=scores)
    np.testing.assert_array_equal(batch.indices, simulate_training(make_sampler())[0][-1])


def test_update_leaves_tensors_on_their_device():
    sampler = make_sampler()
    batch = next(sampler.batches())
    # A meta tensor has no values, so reading one raises.
    sampler.update(torch.from_numpy(batch.indices).to("meta"), torch.empty(30, device="meta"))


def test_missing_feedback_warns():
    with pytest.warns(UserWarning, match="missing feedback"):
        list(make_sampler().batches(0))
    sampler = make_sampler(delay=1000)
    list(sampler.batches(0))
    with pytest.warns(UserWarning, match="missing feedback"):
        next(sampler.batches(1))
    with pytest.warns(UserWarning, match="increase delay"):
        simulate_training(make_sampler(), prefetch=6)


def test_upweighted_rare_class_is_drawn_often_but_keeps_its_prior():
    is_rare = np.arange(ROW_COUNT) % 100 == 0
    sampler = make_sampler(make_index(ROW_COUNT, labels=is_rare.astype(np.int64)))
    rows, weights = simulate_training(
        sampler, 80, RNG.uniform(0.3, 1, ROW_COUNT) * np.where(is_rare, 50, 0.5)
    )
    assert sampler.rates[is_rare].mean() > 4
    assert weights[is_rare[rows]].sum() / weights.sum() == pytest.approx(0.01, rel=0.15)


@pytest.mark.parametrize(("noisy_labels", "low", "high"), [(False, 0.95, 1.05), (True, 0.02, 0.3)])
def test_wrong_labels_are_discounted_only_if_declared(noisy_labels, low, high):
    is_wrong = RNG.random(ROW_COUNT) < 0.1
    index = make_index(
        ROW_COUNT,
        labels=np.where(is_wrong, (CLASSES + RNG.integers(1, 4, ROW_COUNT)) % 4, CLASSES),
        line=POSITIONS,
    )
    sampler = make_sampler(index, noisy_labels=noisy_labels)
    rows, weights = simulate_training(sampler, losses=np.where(is_wrong, 4, RNG.exponential(0.1, ROW_COUNT)))
    assert low < weights[is_wrong[rows]].sum() / weights.sum() / is_wrong.mean() < high
    assert low < sampler.emphasis[is_wrong].mean() < high


def test_reset_discards_the_loss_history():
    sampler = make_sampler()
    simulate_training(sampler, 57)
    sampler.reset()
    np.testing.assert_array_equal(simulate_training(sampler), simulate_training(make_sampler()))


def test_length_of_training_is_optional_and_may_be_fractional():
    np.testing.assert_array_equal(
        simulate_training(make_sampler(epochs=None)), simulate_training(make_sampler(epochs=4.0))
    )
    assert make_sampler(epochs=0.5).steps == 20


def test_default_delay_follows_the_loader_and_the_state():
    original, restored = make_sampler(delay=None), make_sampler(delay=None)
    original.allow_prefetching(40)
    restored.load_state_dict(original.state_dict())
    assert original.delay == restored.delay == 41
    restored.allow_prefetching(50)
    restored.load_state_dict(original.state_dict())
    assert restored.delay == 51


def test_state_records_noisy_labels():
    with pytest.raises(InputError, match="another noisy_labels"):
        make_sampler().load_state_dict(make_sampler(noisy_labels=True).state_dict())


@pytest.mark.parametrize(
    "fields", [{"memory": {"loss": "no dtype"}}, {"pending": None}, {"rounds": {"x": {}}}]
)
def test_corrupt_state_raises(fields):
    with pytest.raises(InputError, match="corrupt"):
        make_sampler().load_state_dict(make_sampler().state_dict() | fields)


def test_high_leverage_rows_get_small_weights():
    rows, weights = simulate_training(
        make_sampler(Index("high leverage", INDEX.arrays | {"leverage": np.where(IS_HARD, 48, 1)}, {})), 10
    )
    assert weights[IS_HARD[rows]].mean() < 0.4 * weights[~IS_HARD[rows]].mean()


@pytest.mark.parametrize("row_count", [1, 2, 5, 31])
def test_tiny_datasets_get_full_batches(row_count):
    drawn, weights = simulate_training(
        make_sampler(make_index(row_count, labels=np.arange(row_count) % 2), delay=1), 10
    )
    assert drawn.shape == (10, 30)
    assert weights.mean() == pytest.approx(1, abs=0.2)


def test_screen_selects_high_loss_rows():
    sampler = make_sampler()
    selected = []
    for batch in islice(sampler.batches(0), 10):
        positions, _ = sampler.screen(batch, torch.from_numpy(LOSSES[batch.indices]), keep=8)
        selected.append(batch.indices[positions])
    assert np.shape(selected) == (10, 8)
    assert IS_HARD[np.array(selected)].mean() > 0.3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "epochs must be"),
        ({"steps": 9}, "epochs or steps"),
        ({"delay": 0}, "delay"),
        ({"noisy_labels": True, "unbiased": True}, "excludes unbiased"),
        ({"noisy_labels": True, "index": make_index(ROW_COUNT, labels=POSITIONS + 0.5)}, "class labels"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(InputError, match=message):
        make_sampler(**options)


@pytest.mark.parametrize(
    ("indices", "losses", "message"),
    [
        ([0, 1], 0.5, "reduction"),
        ([0, 1], torch.ones(3), "one loss per row"),
        ([0, ROW_COUNT], [1, 1], "row indices"),
        ([0, -1], [1, 1], "row indices"),
        ([0.5, 1], [1, 1], "float64"),
        ([0, 1], None, "losses, or scores"),
    ],
)
def test_invalid_feedback_raises(indices, losses, message):
    with pytest.raises(InputError, match=message):
        make_sampler().update(indices, losses)
