"""TRL and sentence-transformers in real two-process gloo jobs."""

import signal

import pytest
import torch

from training import pairs, sft, text, toy
from training.launch import launch_job

INITIAL = toy.flatten_parameters(text.make_language_model())


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The results of each rank that was killed, and of each rank that resumed."""
    return launch_job("fine_tuning", tmp_path_factory.mktemp("fine-tuning"), world_size=1)[0]


def test_packed_trl_run_resumes_to_the_same_parameters_after_a_kill(runs):
    for killed, resumed in zip(*runs, strict=True):
        assert (killed["exit_code"], resumed["exit_code"]) == (-signal.SIGKILL, 0)
        assert torch.equal(resumed["trl"], killed["trl"])
        assert not torch.equal(resumed["trl"], INITIAL)


def test_trl_weights_packed_rows_across_ranks(runs):
    expected = text.compute_weighted_step(text.make_language_model(), sft.make_items(), text.WEIGHTS)
    text.assert_same_update(runs[0][0]["weighted"], expected, INITIAL)


def test_ranks_split_the_contrastive_batches_and_resume_within_a_later_epoch(runs):
    anchors = [anchor for rank in runs[0] for batch in rank["pairs"][:5] for anchor, _ in batch]
    assert sorted(anchors) == list(range(pairs.ROW_COUNT))
    for first, resumed in zip(*runs, strict=True):
        assert resumed["pairs"] == first["pairs"][7:]
