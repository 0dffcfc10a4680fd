"""Real two-process gloo jobs with workers, killed twice in one epoch."""

import signal

import pytest
import torch

from training import toy
from training.jobs.ddp import KINDS, TrainingRun
from training.launch import launch_job
from training.toy import collect_reference_batches, merge_shards


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("ddp")


@pytest.fixture(scope="module")
def jobs(directory):
    killed = [
        launch_job("ddp", directory, stage, expected_exit_code=-signal.SIGKILL)
        for stage in ("first", "second")
    ]
    return [*killed, launch_job("ddp", directory, "last")]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("rank", [0, 1])
def test_killed_run_ends_with_the_same_parameters(jobs, kind, rank):
    uninterrupted = jobs[0][rank]["uninterrupted", kind, True]
    stages = [job[rank][kind, True] for job in jobs]
    assert [batch for stage in stages for batch in stage["batches"]] == uninterrupted["batches"]
    assert torch.equal(stages[-1]["parameters"], uninterrupted["parameters"])
    assert not torch.equal(stages[-2]["parameters"], uninterrupted["parameters"])


@pytest.mark.parametrize("kind", KINDS)
def test_two_ranks_match_a_single_process(jobs, kind):
    single_process = TrainingRun(kind, False, workers=0).train_steps()
    ranks = [rank["uninterrupted", kind, False] for rank in jobs[0]]
    assert merge_shards(*(rank["batches"] for rank in ranks)) == merge_shards(single_process["batches"])
    torch.testing.assert_close(ranks[0]["parameters"], single_process["parameters"])


@pytest.mark.parametrize("kind", KINDS)
def test_single_process_resumes_a_two_rank_checkpoint(jobs, directory, kind):
    resumed = TrainingRun(kind, False, workers=0).load(directory / f"{kind}-False.pt").train_steps()
    assert merge_shards(resumed["batches"]) == merge_shards(
        *(rank[kind, False]["batches"] for rank in jobs[2])
    )
    torch.testing.assert_close(resumed["parameters"], jobs[0][0]["uninterrupted", kind, False]["parameters"])


def test_plain_data_loader_gets_its_ranks_shard(jobs):
    sampler = toy.make_sampler("static")
    for epoch in range(2):
        *full, last = sampler
        assert merge_shards(*(rank["plain"][epoch] for rank in jobs[0])) == [*merge_shards(full), last * 2]


def test_manual_loop_exchanges_feedback_between_ranks(jobs):
    assert merge_shards(*(rank["manual loop"] for rank in jobs[0])) == merge_shards(
        collect_reference_batches(toy.make_sampler("adaptive"))
    )


def test_process_group_determines_the_sharding(jobs):
    assert [rank["single-rank group"] for rank in jobs[0]] == [list(toy.make_sampler("static"))] * 2


def test_different_seeds_across_ranks_raise(jobs):
    assert all("InputError: every rank needs the same seed" in rank["per-rank seed"] for rank in jobs[0])
