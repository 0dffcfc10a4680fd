"""Start a service, index scikit-learn's digits on it, and compare two samplers with shuffling."""

import json
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import typicality
from digits import X, Y, make_model
from typicality.torch import Loader

BATCH_SIZE = 32
EPOCHS = 2
SEEDS = range(5)
LEARNING_RATES = (0.02, 0.04, 0.08, 0.16)
WRONG_LABEL_FRACTION = 0.2
TRAINING_ROWS, VALIDATION_ROWS, TEST_ROWS = np.split(
    np.random.default_rng(0).permutation(len(X)), [1000, 1300]
)


@contextmanager
def run_service(store):
    """Run `typicality serve` on a free port, and yield the URL that it logs."""
    command = [Path(sys.executable).with_name("typicality"), "serve", "--port", "0", "--store", store]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield next(json.loads(line)["url"] for line in process.stderr if '"serving"' in line)
        finally:
            process.terminate()
            process.communicate()


def corrupt_labels(labels):
    """Return `labels` with a random fraction of them replaced by another digit."""
    rng = np.random.default_rng(0)
    shifts = rng.integers(1, 10, len(labels)) * (rng.random(len(labels)) < WRONG_LABEL_FRACTION)
    return (labels + torch.from_numpy(shifts)) % 10


def train_model(dataset, make_sampler, epochs, learning_rate, seed):
    """Train with a `Loader` on `make_sampler(seed=seed)`, or a shuffled `DataLoader` if that is None."""
    model = make_model()
    torch.manual_seed(seed)
    if make_sampler:
        loader = Loader(dataset, make_sampler(seed=seed))
    else:
        loader = DataLoader(dataset, BATCH_SIZE, shuffle=True)
    optimizer = torch.optim.Adam(model.parameters(), learning_rate, fused=True)
    scheduler = torch.optim.lr_scheduler.LinearLR(
        optimizer, start_factor=1, end_factor=0, total_iters=epochs * len(loader)
    )
    for _ in range(epochs):
        for batch in loader:
            if make_sampler:
                (x, y), rows = batch
                logits = model(x)
                loss = rows.loss(F.cross_entropy(logits, y, reduction="none"), logits=logits)
            else:
                x, y = batch
                loss = F.cross_entropy(model(x), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            scheduler.step()
    return model


@torch.no_grad()
def evaluate_models(models, rows):
    """Return the loss and the error rate on `rows`, each averaged over `models`."""
    losses = []
    error_rates = []
    for model in models:
        logits = model(X[rows])
        losses.append(F.cross_entropy(logits, Y[rows]).item())
        error_rates.append((logits.argmax(dim=1) != Y[rows]).float().mean().item())
    return np.mean(losses), np.mean(error_rates)


def compare_samplers(labels, index, noisy_labels):
    """Print each arm's test scores, at the learning rate with the lowest validation loss."""
    dataset = TensorDataset(X[TRAINING_ROWS], labels)
    adaptive = partial(typicality.AdaptiveSampler, index, BATCH_SIZE, noisy_labels=noisy_labels, delay=2)
    arms = [
        ("shuffling", None, EPOCHS),
        ("shuffling", None, 2 * EPOCHS),
        ("TypicalitySampler", partial(typicality.TypicalitySampler, index, BATCH_SIZE), EPOCHS),
        ("AdaptiveSampler", adaptive, EPOCHS),
    ]
    print(f"{'':<18} {'epochs':>6} {'lr':>6} {'test loss':>10} {'error':>6}")
    for name, make_sampler, epochs in arms:
        models_by_rate = {
            rate: [train_model(dataset, make_sampler, epochs, rate, seed) for seed in SEEDS]
            for rate in LEARNING_RATES
        }
        rate = min(LEARNING_RATES, key=lambda rate: evaluate_models(models_by_rate[rate], VALIDATION_ROWS)[0])
        loss, error_rate = evaluate_models(models_by_rate[rate], TEST_ROWS)
        print(f"{name:<18} {epochs:>6} {rate:>6} {loss:>10.3f} {error_rate:>6.1%}", flush=True)


def main():
    labels = Y[TRAINING_ROWS]
    wrong_labels = corrupt_labels(labels)
    print("Building two indexes. The first build also compiles the kernels.", flush=True)
    with tempfile.TemporaryDirectory() as store, run_service(store) as url, typicality.Client(url) as client:
        index = client.build(X[TRAINING_ROWS], labels=labels, name="digits")
        noisy_index = client.build(X[TRAINING_ROWS], labels=wrong_labels, name="noisy-digits")

    print(f"Means of {len(SEEDS)} seeds, with each learning rate tuned on a validation split.")
    print("\nWith the true labels:")
    compare_samplers(labels, index, noisy_labels=False)
    print(f"\nWith {WRONG_LABEL_FRACTION:.0%} of the training labels wrong, and noisy_labels=True:")
    compare_samplers(wrong_labels, noisy_index, noisy_labels=True)

    Path("out").mkdir(exist_ok=True)
    index.plot("label").figure.savefig("out/digits.png", dpi=120)
    print("\nSaved a plot of the embedding to out/digits.png")


if __name__ == "__main__":
    main()
