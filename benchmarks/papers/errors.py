"""Each sampler's gradient error on a small MNIST network, early and late in training."""

from itertools import islice

import numpy as np
import torch
from torch import nn

import typicality
from typicality.torch import diagnose
from typicality.torch.diagnostics.objective import Objective

from .common import iter_training_steps, make_parser, print_table
from .tables import read_dataset

ROW_COUNT = 10_000
CHECKPOINTS = [20, 1_000]
BATCH_COUNT = 1_000


def main():
    options = make_parser(__doc__, seed_count=1).parse_args()
    mnist = read_dataset(options.data, "mnist")
    images, labels = mnist.x[:ROW_COUNT], mnist.y[:ROW_COUNT]
    index = typicality.build(images, labels=labels)
    dataset = images.astype(np.float32) / 255, labels
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 10))
    loss = nn.CrossEntropyLoss(reduction="none")
    training_steps = iter_training_steps(
        Objective(model, loss, dataset),
        typicality.UniformSampler(index, 50),
        torch.optim.Adam(model.parameters()),
    )
    cells = {}
    for step_count in np.diff(CHECKPOINTS, prepend=0):
        list(islice(training_steps, step_count))
        report = diagnose(model, loss, dataset, index, batches=BATCH_COUNT)
        print(f"mean_gap {report.mean_gap:.2f}, sum_gap {report.sum_gap:.2f}")
        for name, result in report.samplers.items():
            alpha = f"{result.alpha:.2f} ± {result.alpha_margin:.2f}"
            bias_fraction = f"{result.squared_bias / result.error:.0%}"
            cells.setdefault(name, []).extend([alpha, bias_fraction, f"{result.beta:.2f}"])
    header = [column for step in CHECKPOINTS for column in (f"alpha, step {step:,}", "bias² / error", "beta")]
    print_table(["sampler", *header], [[name, *row] for name, row in cells.items()])


if __name__ == "__main__":
    main()
