"""`Rows.loss` preserves the user's objective for any weights."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from typicality import Batch, InputError
from typicality.samplers.batch import BatchShard
from typicality.torch import Rows

RNG = np.random.default_rng(0)
LOGITS = torch.from_numpy(RNG.normal(size=(6, 3, 5))).float()  # rows, classes, tokens
TOKENS = torch.from_numpy(np.where(np.arange(5) <= np.arange(6)[:, None], RNG.integers(3, size=(6, 5)), -100))
CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 7.0])


def make_rows(weights, feedback=None, scale=1.0):
    weights = np.float32(weights)
    shard = BatchShard(0, 0, Batch(np.arange(len(weights)), weights), scale, weights / len(weights), 0, None)
    return Rows(shard, lambda _, losses, logits: None if feedback is None else feedback.append(losses))


def compute_objectives(logits, tokens):
    """Return for each objective torch's reduced loss, the unreduced losses, and the counts."""
    first_token = logits[..., 0], tokens[:, 0]
    return {
        "mean": (F.cross_entropy(*first_token), F.cross_entropy(*first_token, reduction="none"), None),
        "class weights": (
            F.cross_entropy(*first_token, CLASS_WEIGHTS),
            F.cross_entropy(*first_token, CLASS_WEIGHTS, reduction="none"),
            CLASS_WEIGHTS[first_token[1]],
        ),
        "tokens": (
            F.cross_entropy(logits, tokens),
            F.cross_entropy(logits, tokens, reduction="none"),
            tokens >= 0,
        ),
        "several outputs": (logits.square().mean(), logits.square(), None),
    }


@pytest.mark.parametrize("name", ["mean", "class weights", "tokens", "several outputs"])
@pytest.mark.parametrize("copies", [[1, 1, 1, 1, 1, 1], [1, 4, 2, 1, 1, 3]])
def test_weights_cancel_oversampling(name, copies):
    logits = LOGITS.clone().requires_grad_()
    drawn = np.repeat(np.arange(6), copies)
    _, losses, counts = compute_objectives(logits[drawn], TOKENS[drawn])[name]
    actual = make_rows(np.mean(copies) / np.array(copies)[drawn]).loss(losses, counts=counts)
    expected = compute_objectives(logits, TOKENS)[name][0]
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, logits), torch.autograd.grad(expected, logits))


def test_total_combines_accumulated_batches_and_uneven_shards():
    expected, losses, counts = compute_objectives(LOGITS, TOKENS)["tokens"]
    shards = [
        (make_rows([0.5, 0.5], scale=0.5), [0, 1]),
        (make_rows([2, 2, 2, 1, 1], scale=2), [2, 3, 4, 5, 5]),  # row 5 twice, at half the weight
        (make_rows([0], scale=0), [0]),
    ]
    total = sum(rows.count(counts[indices]) for rows, indices in shards)
    torch.testing.assert_close(
        sum(rows.loss(losses[indices], total=total) for rows, indices in shards), expected
    )


def test_padding_only_shard_has_zero_gradient():
    losses = torch.ones(2, requires_grad=True)
    for options in ({}, {"counts": torch.ones(2)}, {"mixup": ([1, 0], 0.3)}):
        assert not torch.autograd.grad(make_rows([0, 0], scale=0).loss(losses, **options), losses)[0].any()


def test_mixup_is_unbiased_for_pairs_of_rows():
    rng = np.random.default_rng(0)
    probabilities = np.array([0.7, 0.2, 0.1])
    pair_loss = torch.tensor([[0.0, 1, 2], [1, 3, 5], [4, 6, 20]])
    drawn, partner = rng.choice(3, 200_000, p=probabilities), rng.permutation(200_000)
    rows = make_rows(1 / (3 * probabilities[drawn]))
    losses = pair_loss[drawn, drawn[partner]]
    assert rows.loss(losses, mixup=(partner, 0.6)).item() == pytest.approx(42 / 9, rel=0.04)
    assert rows.loss(losses) < 0.7 * pair_loss.mean()


def test_mixup_loss_is_attributed_to_both_rows():
    feedback = []
    make_rows([1, 1, 1], feedback).loss(torch.tensor([8.0, 0, 4]), mixup=(torch.tensor([1, 2, 0]), 0.75))
    assert feedback[0].tolist() == [7, 2, 3]


def test_unweighted_losses_or_scores_are_reported_once():
    feedback = []
    rows = make_rows([2, 3], feedback)
    rows.loss(torch.tensor([[1.0, 2], [3, 4]]))
    rows.loss(torch.zeros(2))
    make_rows([2, 3], feedback).loss(torch.zeros(2), scores=torch.tensor([5, 6]))
    assert [scores.tolist() for scores in feedback] == [[3, 7], [5, 6]]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_neither_overflows_nor_rounds_the_weights(dtype):
    with torch.autocast("cpu", dtype):
        loss = make_rows([1.001, 1.001]).loss(torch.full((2, 1000), 1024, dtype=dtype))
    assert loss.item() == pytest.approx(1025.024)


@pytest.mark.parametrize(
    ("losses", "options", "message"),
    [
        (torch.tensor(1.0), {}, 'reduction="none"'),
        (torch.ones(6), {}, "do not flatten"),
        ([1.0, 1.0], {}, "not list"),
        (torch.ones(2), {"counts": torch.ones(3)}, "counts must"),
        (torch.ones(2), {"counts": torch.ones(2), "total": 2}, "either counts or total"),
        (torch.ones(2), {"mixup": (0.5, [1, 0])}, r"\(partner, lam\)"),
    ],
)
def test_invalid_losses_raise(losses, options, message):
    with pytest.raises(InputError, match=message):
        make_rows([1, 1]).loss(losses, **options)
