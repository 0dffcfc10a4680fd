"""Lightning, Accelerate and the Hugging Face Trainer, in a real two-process gloo job with workers."""

import pytest
import torch

from training import text, toy
from training.launch import launch_job
from training.test_trainer import compute_reference_parameters

FRAMEWORKS = ["lightning", "accelerate", "trainer"]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return launch_job("frameworks", tmp_path_factory.mktemp("frameworks"))


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_unit_weights_give_the_stock_gradients_on_unequal_lengths(ranks, framework):
    for rank in ranks:
        torch.testing.assert_close(rank[framework]["typicality"], rank[framework]["stock"])
        initial = toy.flatten_parameters(text.make_language_model())
        assert (rank[framework]["stock"] - initial).abs().max() > 0.01


@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("kind", toy.KINDS)
def test_checkpoint_resumes_at_the_next_batch(ranks, framework, kind):
    for rank in ranks:
        uninterrupted, resumed = rank[framework][kind]
        assert len(uninterrupted["batches"]) == 21
        for batch_count, run in resumed.items():
            assert run["batches"] == uninterrupted["batches"][batch_count:]
            assert torch.equal(run["parameters"], uninterrupted["parameters"])


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_unsharded_sampler_raises(ranks, framework):
    assert all("between 1 ranks, but the model has 2" in rank[framework]["unsharded"] for rank in ranks)


def test_trainer_weights_tokens_across_ranks_and_accumulated_batches(ranks):
    torch.testing.assert_close(ranks[0]["trainer"]["weighted"], compute_reference_parameters(text.WEIGHTS))


def test_trainer_keeps_a_router_loss_under_ddp(ranks):
    stock, actual = ranks[0]["trainer"]["experts"]
    torch.testing.assert_close(actual, stock)


def test_padding_only_rank_does_not_affect_the_trainer(ranks):
    stream = [row for batch in text.make_uneven_sampler() for row in batch]
    torch.testing.assert_close(
        ranks[0]["trainer"]["uneven"], compute_reference_parameters([1.0] * text.ROW_COUNT, stream)
    )


def test_plain_data_loader_under_lightning_raises_or_matches_stock(ranks):
    runs = ranks[0]["lightning"]
    assert "use_distributed_sampler=False" in runs["plain, by default"]
    torch.testing.assert_close(runs["plain"], runs["stock"])


def test_lightning_overfit_batches_raises(ranks):
    assert "InputError: overfit_batches" in ranks[0]["lightning"]["overfit"]


def test_accelerate_double_sharding_and_missing_split_batches_raise(ranks):
    for rank in ranks:
        assert "Accelerate would split them again" in rank["accelerate"]["plain, by default"]
        assert rank["accelerate"]["unchanged by prepare"]
        assert "split_batches=True" in rank["accelerate"]["without split_batches"]
