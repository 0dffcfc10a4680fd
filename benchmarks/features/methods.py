"""Cases that need a model: variance reduction, diagnostics, the loader and pretrained encoders."""

from functools import partial
from importlib.util import find_spec

import torch
from torch.utils.data import TensorDataset

import typicality
import typicality.torch
from benchmarks.features.cases import (
    COLUMN_COUNT,
    build_index,
    generate_rows,
    generate_texts,
    make_reader_case,
    make_rng,
    write_images,
)
from typicality.sdca import SDCAClassifier
from typicality_service.limits import IMAGE_ENCODER, TEXT_ENCODER

LOSS = torch.nn.CrossEntropyLoss(reduction="none")
BATCH_SIZE = 256


def make_method_case(operation):
    """Make a case that times `operation(index, model, x, y)`: a linear model, and noisy binary labels.

    `y` differs from the index's labels, so operations that check alignment need `check=False`.
    """

    def prepare_call(row_count, directory):
        x = generate_rows(row_count) / COLUMN_COUNT**0.5
        y = x @ make_rng(1).normal(size=COLUMN_COUNT) + make_rng(row_count).normal(size=row_count) > 0
        torch.manual_seed(0)
        model = torch.nn.Linear(COLUMN_COUNT, 2)
        index = build_index(row_count, directory.parent / "store")
        return partial(operation, index, model, torch.from_numpy(x), torch.from_numpy(y).long())

    return prepare_call


def run_sgd_epoch(index, model, x, y):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for indices in typicality.UniformSampler(index, BATCH_SIZE):
        optimizer.zero_grad()
        LOSS(model(x[indices]), y[indices]).mean().backward()
        optimizer.step()


def run_loader_epoch(index, model, x, y):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    sampler = typicality.AdaptiveSampler(index, BATCH_SIZE, epochs=1)
    for (inputs, targets), rows in typicality.torch.Loader(TensorDataset(x, y), sampler, check=False):
        optimizer.zero_grad()
        rows.loss(LOSS(model(inputs), targets)).backward()
        optimizer.step()


def run_svrg_epoch(index, model, x, y):
    optimizer = typicality.torch.SVRG(model.parameters(), lr=0.1)
    optimizer.snapshot(lambda: LOSS(model(x), y).mean().backward())
    for indices in typicality.UniformSampler(index, BATCH_SIZE):
        optimizer.step(lambda indices=indices: LOSS(model(x[indices]), y[indices]).mean().backward())


def run_saga_epoch(index, model, x, y):
    optimizer = typicality.torch.SAGA(model.parameters(), lr=0.1, model=model, loss=LOSS, rows=len(x))
    for indices, weights in typicality.UniformSampler(index, BATCH_SIZE).batches(0):
        optimizer.step(indices, x[indices], y[indices], weights)


def run_comparison(index, model, x, y):
    validation = (x[:1000], y[:1000])
    typicality.torch.compare(
        model, LOSS, (x, y), index, validation=validation, steps=len(x) // 2000, seeds=2, check=False
    )


def compute_signed_features(x, y):
    """Return `x` with the rows of class 0 negated."""
    return ((2 * y - 1)[:, None] * x).numpy()


METHOD_CASES = {
    "an epoch of SGD": make_method_case(run_sgd_epoch),
    "an epoch with Loader, adaptive": make_method_case(run_loader_epoch),
    "an epoch of SVRG": make_method_case(run_svrg_epoch),
    "an epoch of SAGA": make_method_case(run_saga_epoch),
    "SDCA": make_method_case(lambda _, __, x, y: SDCAClassifier().fit(x.numpy(), y.numpy())),
    "gradient_norms": make_method_case(
        lambda _, model, x, y: typicality.torch.gradient_norms(model, LOSS, (x, y))
    ),
    "gradient_sketches": make_method_case(
        lambda _, model, x, y: typicality.torch.gradient_sketches(model, LOSS, (x, y))
    ),
    "opposite_pairs": make_method_case(
        lambda _, __, x, y: typicality.opposite_pairs(compute_signed_features(x, y))
    ),
    "representative_rows": make_method_case(
        lambda _, __, x, y: typicality.representative_rows(compute_signed_features(x, y))
    ),
    "lipschitz_bounds": make_method_case(lambda _, __, x, y: typicality.lipschitz_bounds(x, "logistic")),
    "diagnose": make_method_case(
        lambda index, model, x, y: typicality.torch.diagnose(model, LOSS, (x, y), index, check=False)
    ),
    "compare": make_method_case(run_comparison),
}


def make_text_encoder_case(encoder):
    def prepare_call(row_count, directory):
        texts = [" ".join(text.split()[:5]) for text in generate_texts(row_count)]
        return partial(typicality.build, texts, encoder=encoder, embedding="none", store=directory / "store")

    return prepare_call


ENCODER_CASES = {name: make_text_encoder_case(name) for name in ("tfidf", TEXT_ENCODER)}
if find_spec("timm"):  # optional, because timm needs a torchvision build that matches torch
    ENCODER_CASES[IMAGE_ENCODER] = make_reader_case("images", write_images, encoder=IMAGE_ENCODER)
