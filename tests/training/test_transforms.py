"""Antithetic flips and crops: their sequence per row, their distribution, and resuming."""

from collections import defaultdict
from itertools import islice

import numpy as np
import pytest
import torch
from scipy import stats
from torchvision.transforms import v2

from samplers.factories import make_index
from typicality import AdaptiveSampler, StratifiedSampler, TypicalitySampler
from typicality.torch import Loader, transforms

SIZE = 12
IMAGE = torch.arange(SIZE * SIZE, dtype=torch.float32).reshape(1, SIZE, SIZE)
INDEX = make_index(40)


class Images(torch.utils.data.Dataset):
    def __init__(self, transform, row_count):
        self.transform = transform
        self.row_count = row_count

    def __len__(self):
        return self.row_count

    def __getitem__(self, row):
        return self.transform(IMAGE)


class BatchedImages(Images):
    def __getitems__(self, rows):
        return [self.transform(image) for image in IMAGE.expand(len(rows), -1, -1, -1)]


def make_loader(transform, sampler, dataset_type=Images, **options):
    return Loader(dataset_type(transform, len(sampler.index)), sampler, check=False, **options)


def iter_steps(loader, epochs):
    for _ in range(epochs):
        for images, rows in loader:
            rows.loss(rows.indices % 7.0)
            yield images, rows


def collect_images(loader, epochs):
    """Return each row's images, in the order of their draws."""
    images_by_row = defaultdict(list)
    first_count = loader.epoch
    for images, rows in iter_steps(loader, epochs):
        for position in range(len(images)) if rows.draws is None else np.argsort(rows.draws.counts):
            earlier_images = images_by_row[int(rows.indices[position])]
            assert rows.draws is None or rows.draws.counts[position] == first_count + len(earlier_images)
            earlier_images.append(images[position, 0].numpy())
    return [np.array(images) for images in images_by_row.values()]


def find_flips(images):
    return images[:, 0, 0] > images[:, 0, 1]


@pytest.mark.parametrize(
    ("sampler_type", "options"),
    [
        (StratifiedSampler, {}),
        (AdaptiveSampler, {"dataset_type": BatchedImages}),
        (AdaptiveSampler, {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}),
    ],
)
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_flips_alternate_for_each_row(sampler_type, options):
    loader = make_loader(transforms.RandomHorizontalFlip(), sampler_type(INDEX, 5), **options)
    for images in collect_images(loader, 8):
        assert np.diff(find_flips(images)).all()


def test_flips_have_their_probability_within_each_row():
    loader = make_loader(transforms.RandomHorizontalFlip(p=0.25), StratifiedSampler(INDEX, 10))
    assert {find_flips(images).sum() for images in collect_images(loader, 8)} == {2}


def test_crops_of_a_row_average_out_faster_than_random_ones():
    def measure_spread(module):
        torch.manual_seed(0)
        loader = make_loader(module.RandomCrop(4), StratifiedSampler(INDEX, 10))
        return np.std([images[:, 0, 0].mean() for images in collect_images(loader, 16)])

    assert measure_spread(transforms) < 0.5 * measure_spread(v2)


@pytest.mark.parametrize(
    "create_transforms",
    [
        lambda module: [
            module.RandomCrop(10, padding=2),
            module.RandomCrop(6),
            module.RandomHorizontalFlip(),
        ],
        lambda module: [module.RandomResizedCrop(4), module.RandomVerticalFlip(0.3)],
        lambda module: [v2.RandomApply([module.RandomCrop(SIZE, padding=3)]), module.RandomHorizontalFlip()],
    ],
)
def test_each_draw_has_the_distribution_of_torchvision(create_transforms):
    def sample_statistics(module):
        loader = make_loader(v2.Compose(create_transforms(module)), StratifiedSampler(make_index(600), 50))
        loader.set_epoch(3)
        images = np.concatenate(collect_images(loader, 1))
        return [images[:, 0, 0], images[:, -1, -1], images.std(axis=(1, 2))]

    torch.manual_seed(0)
    for actual, expected in zip(sample_statistics(transforms), sample_statistics(v2), strict=True):
        assert stats.ks_2samp(actual, expected, method="asymp").pvalue > 1e-3


def test_augmentation_resumes_exactly_without_the_global_generator():
    def create_loader():
        transform = v2.Compose([transforms.RandomCrop(6), transforms.RandomHorizontalFlip()])
        return make_loader(transform, AdaptiveSampler(INDEX, 5, delay=2))

    original, restored = create_loader(), create_loader()
    steps = iter_steps(original, 4)
    list(islice(steps, 11))
    restored.load_state_dict(original.state_dict())
    actual = torch.stack([images for images, _ in iter_steps(restored, 3)])
    assert torch.equal(actual, torch.stack([images for images, _ in steps]))


def test_transforms_are_random_without_draw_counts():
    torch.manual_seed(0)
    flip = transforms.RandomHorizontalFlip()
    loaded = np.concatenate(collect_images(make_loader(flip, TypicalitySampler(INDEX, 10)), 5))
    direct = np.concatenate([flip(IMAGE) for _ in range(200)])
    assert 0.35 < find_flips(loaded).mean() < 0.65
    assert 0.35 < find_flips(direct).mean() < 0.65
