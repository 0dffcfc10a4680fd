"""The states that each version of each sampler saved still resume.

Every state was saved at step 3 of epoch 1, with batch size 5 and seed 3, on the saved index in `1.zip`.
"""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

import typicality
from typicality import samplers
from typicality.samplers.serialization import STATE_VERSION

DIRECTORY = Path(__file__).parent
CASES = [
    pytest.param(case, id=f"{version}-{case['sampler']}")
    for version in range(1, STATE_VERSION + 1)
    for case in json.loads((DIRECTORY / f"sampler_states_{version}.json").read_text())
]
ADAPTIVE_CASES = [case for case in CASES if case.id.endswith("AdaptiveSampler")]


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    with zipfile.ZipFile(DIRECTORY / "1.zip") as archive:
        return typicality.Index.load(archive.extract("saved.index", tmp_path_factory.mktemp("formats")))


def restore_sampler(index, case, **options):
    sampler = getattr(typicality, case["sampler"])(index, 5, 3, **case["options"] | options)
    sampler.load_state_dict(case["state"])
    return sampler


def test_every_sampler_has_a_state_of_the_current_version():
    names = {name for name in samplers.__all__ if name.endswith("Sampler")} - {"Sampler"}
    assert {f"{STATE_VERSION}-{name}" for name in names} <= {case.id for case in CASES}


@pytest.mark.parametrize("case", CASES)
def test_state_resumes_at_the_same_batch(index, case):
    batch = next(restore_sampler(index, case).batches())
    assert batch.indices.tolist() == case["indices"]
    np.testing.assert_allclose(batch.weights, case["weights"], rtol=1e-6)


@pytest.mark.parametrize("case", ADAPTIVE_CASES)
def test_adaptive_state_keeps_its_loss_history(index, case):
    sampler = restore_sampler(index, case)
    saved, restored = case["state"], sampler.state_dict()
    assert restored["pending"] == saved["pending"]
    for name in ("loss", "belief", "level_loss", "level_rows"):
        assert restored["memory"][name] == saved["memory"][name]
    losses = np.arange(len(index)) % 7  # the feedback that it was given
    assert np.corrcoef(sampler.rates, losses)[0, 1] > 0.3


def test_version_1_state_resumes_with_noisy_labels(index):
    (case,) = ADAPTIVE_CASES[0].values
    batch = next(restore_sampler(index, case, noisy_labels=True).batches())
    assert batch.indices.tolist() == case["indices"]
