"""The Mixup and CutMix of timm and torchvision, against the mixing that the images themselves show."""

import weakref
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from timm.data import FastCollateMixup, Mixup
from torch.utils.data import default_collate
from torchvision.transforms import v2

from training import text
from typicality import AdaptiveSampler, InputError
from typicality.torch import Loader
from typicality.torch.data.mixing import Mixing

ROW_COUNT, BATCH_SIZE = text.ROW_COUNT, text.BATCH_SIZE
# Row i's image is 255 in channel i and 0 elsewhere, so a mixed image shows its rows and their coefficients.
IMAGES = (255 * torch.eye(ROW_COUNT, dtype=torch.uint8))[:, :, None, None].repeat(1, 1, 8, 8)
LABELS = torch.arange(ROW_COUNT) % 3  # many rows share a label, so mixed labels do not identify the rows
DATA = [(image.float(), label) for image, label in zip(IMAGES, LABELS, strict=True)]
LOSSES = torch.linspace(1, 2, BATCH_SIZE)
TIMM_OPTIONS = {"num_classes": 3, "cutmix_alpha": 1.0, "prob": 0.8}
MIXERS = {
    **{f"timm-{mode}": Mixup(mode=mode, **TIMM_OPTIONS) for mode in ("batch", "pair", "elem")},
    "torchvision": v2.RandomChoice([v2.MixUp(num_classes=3), v2.CutMix(num_classes=3)]),
}


@pytest.fixture(autouse=True)
def seed_generators():
    torch.manual_seed(0)
    np.random.seed(0)  # noqa: NPY002


def make_loader(data=DATA, **options):
    return Loader(data, text.WeightedSampler(text.WEIGHTS), check=False, **options)


def collate_and_mix(mix, items):
    return mix(*default_collate(items))


def read_coefficients(images, rows):
    """Return the coefficient of each of the batch's rows in each image."""
    return images.double().mean((2, 3))[:, rows.indices] / 255


def compute_expected_weights(images, rows):
    """Return the product of the weights of each image's rows, with the second relative to their mean."""
    weights = torch.tensor(text.WEIGHTS)[rows.indices]
    is_partner = (read_coefficients(images, rows) > 0) & ~torch.eye(BATCH_SIZE, dtype=torch.bool)
    return (weights * torch.where(is_partner, weights / weights.mean(), 1).prod(1)).float()


def check_weights(images, rows, **options):
    expected = compute_expected_weights(images, rows)
    torch.testing.assert_close(rows.loss(LOSSES, **options), (LOSSES * expected).mean())


@pytest.mark.parametrize("name", MIXERS)
def test_mixing_the_batch_weights_both_rows(name):
    for (images, labels), rows in make_loader():
        images, _ = MIXERS[name](images, labels.clone() if rows.step % 2 else labels)
        torch.testing.assert_close(rows.weights, compute_expected_weights(images, rows))
        check_weights(images, rows)


@pytest.mark.parametrize("name", MIXERS)
def test_mixing_in_collate_fn_weights_both_rows(name):
    for (images, _), rows in make_loader(collate_fn=partial(collate_and_mix, MIXERS[name])):
        check_weights(images, rows)


def test_fast_collate_mixup_in_a_worker_weights_both_rows():
    data = [(image.numpy(), int(label)) for image, label in zip(IMAGES, LABELS, strict=True)]
    # With an alpha this large, no coefficient rounds to 0 in eight bits.
    collate_fn = FastCollateMixup(mixup_alpha=10.0, mode="elem", prob=0.8, num_classes=3)
    for (images, _), rows in make_loader(data, collate_fn=collate_fn, num_workers=1):
        check_weights(images, rows)


def test_prefetched_batches_keep_their_own_mixing():
    mix = MIXERS["timm-elem"]
    batches = [(mix(images, labels.clone())[0], rows) for (images, labels), rows in list(make_loader())]
    for images, rows in batches:
        check_weights(images, rows)


@pytest.mark.parametrize("name", MIXERS)
def test_adaptive_sampler_receives_each_rows_share_of_the_losses(name, monkeypatch):
    sampler = AdaptiveSampler(text.INDEX, BATCH_SIZE, epochs=1)
    feedback = []
    monkeypatch.setattr(sampler, "record_feedback", lambda *arguments: feedback.append(arguments))
    batch, rows = next(iter(Loader(DATA, sampler, check=False)))
    images, _ = MIXERS[name](*batch)
    rows.loss(LOSSES, logits=torch.zeros(BATCH_SIZE, 3))
    coefficients = read_coefficients(images, rows).float()
    ((_, scores, logits),) = feedback
    torch.testing.assert_close(torch.tensor(scores), LOSSES @ coefficients / coefficients.sum(0))
    assert logits is None


def test_one_hot_labels_identify_the_batch():
    (images, labels), rows = next(iter(make_loader()))
    check_weights(v2.MixUp()(images, F.one_hot(labels, 3))[0], rows)


def test_unidentified_labels_raise_until_mixup_is_stated():
    (images, labels), rows = next(iter(make_loader()))
    mixed_images, _ = v2.MixUp(num_classes=4)(images, labels + 1)
    with pytest.raises(InputError, match="do not identify this batch"):
        rows.loss(LOSSES)
    check_weights(mixed_images, rows, mixup=True)
    check_weights(images, rows, mixup=False)


def test_mixing_twice_and_reading_weights_first_raise():
    mix = v2.MixUp(num_classes=3)
    batches = iter(make_loader())
    batch, rows = next(batches)
    mix(*mix(*batch))
    with pytest.raises(InputError, match="more than once"):
        rows.loss(LOSSES)
    batch, rows = next(batches)
    with pytest.raises(InputError, match="no Mixup or CutMix"):
        rows.loss(LOSSES, mixup=True)
    _, _ = rows
    with pytest.raises(InputError, match="read it after mixing"):
        mix(*batch)


@pytest.mark.parametrize("mix", [Mixup(num_classes=3, label_smoothing=0), v2.CutMix(num_classes=3)])
def test_observed_libraries_still_mix_the_labels(mix):
    (images, labels), rows = next(iter(make_loader()))
    images, mixed_labels = mix(images, labels)
    expected = read_coefficients(images, rows).float() @ F.one_hot(labels, 3).float()
    torch.testing.assert_close(mixed_labels, expected)


@pytest.mark.parametrize("lam", [0.3, 1.0, np.float32([0, 0.25, 1, 0.5])])
def test_formulas_give_equal_results_for_arrays_and_tensors(lam):
    partner, weights, losses = np.array([3, 0, 1, 2]), np.float32([1, 2, 3, 6]), np.float32([8, 0, 4, 2])
    coefficients = np.eye(4) * lam + (np.eye(4)[partner].T * (1 - lam)).T  # of each row in each input
    expected_weights = weights * np.where(lam == 1, 1, weights[partner] / 3)
    for convert in (np.asarray, torch.as_tensor):
        mixing = Mixing(convert(partner), lam if isinstance(lam, float) else convert(lam))
        np.testing.assert_allclose(mixing.mix_weights(weights).tolist(), expected_weights, rtol=1e-6)
        feedback = mixing.attribute_losses(convert(losses)).tolist()
        np.testing.assert_allclose(feedback, losses @ coefficients / coefficients.sum(0), rtol=1e-6)


@pytest.mark.parametrize("name", [*MIXERS, "explicit"])
def test_losses_on_a_device_are_never_read(name):
    loader = Loader(DATA, AdaptiveSampler(text.INDEX, BATCH_SIZE, epochs=1), check=False)
    batch, rows = next(iter(loader))
    # A meta tensor has no values, so reading one raises.
    losses = torch.empty(BATCH_SIZE, device="meta", requires_grad=True)
    if name == "explicit":
        loss = rows.loss(losses, mixup=(torch.randperm(BATCH_SIZE, device="meta"), 0.3))
    else:
        MIXERS[name](*batch)
        loss = rows.loss(losses)
    assert torch.autograd.grad(loss, losses)[0].is_meta


def test_delivered_batches_are_not_retained():
    for (images, labels), rows in make_loader():
        MIXERS["torchvision"](images, labels)
        rows.loss(LOSSES)
    reference = weakref.ref(images)
    del images, labels, rows
    assert reference() is None
