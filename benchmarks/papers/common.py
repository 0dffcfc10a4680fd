"""Shared by the reproductions: command-line arguments, cached results, tables and figures."""

import json
from itertools import count
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image

from .. import measuring


def make_parser(description, seed_count):
    parser = measuring.make_parser(description)
    parser.add_argument(
        "--out", type=Path, default=Path("out/papers"), help="the directory for results and figures"
    )
    parser.add_argument("--seeds", type=int, default=seed_count, help="the number of seeds")
    return parser


def load_or_compute(directory, name, compute):
    """Return the result of `compute`, cached in `directory` as JSON so that an interrupted run can resume."""
    path = directory / f"{name}.json"
    if not path.exists():
        text = json.dumps(compute(), default=lambda array: array.tolist())
        directory.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return json.loads(path.read_text())


def print_table(header, rows):
    print(measuring.format_table(header, rows) + "\n", flush=True)


def format_mean_and_std(values):
    """Format one value per seed as "mean ± std", rounded to two significant digits of the std."""
    std = np.std(values, ddof=1) if len(values) > 1 else 0.0
    decimals = int(np.clip(1 - np.floor(np.log10(std)), 0, 8)) if std > 0 else 4
    return f"{np.mean(values):.{decimals}f} ± {std:.{decimals}f}"


def create_subplots(row_count, column_count, height=2.3):
    figure = Figure(figsize=(3 * column_count, height * row_count), layout="constrained")
    return figure, figure.subplots(row_count, column_count, squeeze=False)


def plot_band(axes, steps, curves, label):
    """Plot the mean of `curves`, one per seed, and shade their range."""
    axes.plot(steps, np.mean(curves, axis=0), label=label)
    axes.fill_between(steps, np.min(curves, axis=0), np.max(curves, axis=0), alpha=0.2)


def save_figure(figure, path):
    """Save a PNG with a 96-color palette, as the figures are committed to the repository."""
    figure.savefig(path, dpi=90)
    Image.open(path).convert("RGB").quantize(96, Image.Quantize.FASTOCTREE).save(path, optimize=True)


def iter_training_steps(objective, sampler, optimizer):
    """Take one optimizer step per iteration, over unlimited epochs, and yield the batch's weighted loss."""
    objective.model.train()
    for epoch in count():
        for rows, weights in sampler.batches(epoch):
            loss = (objective.compute_losses(rows) * torch.from_numpy(weights)).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.detach()
