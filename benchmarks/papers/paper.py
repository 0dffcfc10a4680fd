"""The paper's experiments: typicality sampling versus simple random sampling, with SGD and Adam."""

from functools import partial
from itertools import islice, product

import numpy as np
import torch

from typicality import TypicalitySampler, UniformSampler
from typicality.torch.diagnostics.objective import Objective

from .common import (
    create_subplots,
    format_mean_and_std,
    iter_training_steps,
    load_or_compute,
    make_parser,
    plot_band,
    print_table,
    save_figure,
)
from .networks import EXPERIMENTS, reconstruct_curves

BATCH_SIZE = 50
OPTIMIZER_NAMES = ["SGD", "Adam"]
SAMPLER_NAMES = ["random", "typicality"]
LOSS_NAMES = ["batch loss", "full training loss", "validation loss"]
RECONSTRUCTION_STEPS = [2_000, 10_000, 50_000]
EVALUATION_ROW_COUNT = 5_000  # without --full, the full training loss is estimated on this many rows


def get_checkpoints(name, step_count, full_length):
    if name == "pwl":
        checkpoint_count = 25
    elif full_length:
        checkpoint_count = 40
    else:
        checkpoint_count = 5 if name == "mnist" else 8
    return [step_count * number // checkpoint_count for number in range(1, checkpoint_count + 1)]


def train_model(experiment, checkpoints, optimizer_name, sampler_name, seed, options):
    """Return the three losses per checkpoint, and for PWL the model's outputs for four validation curves."""
    torch.manual_seed(seed)
    model = experiment.make_model()
    x, y = experiment.train
    rows = (
        slice(None) if options.full else np.random.default_rng(0).permutation(len(x))[:EVALUATION_ROW_COUNT]
    )
    evaluation_objectives = [
        Objective(model, experiment.loss, split) for split in [(x[rows], y[rows]), experiment.validation]
    ]
    if optimizer_name == "SGD":
        optimizer = torch.optim.SGD(model.parameters(), float(experiment.sgd_learning_rate), fused=True)
    else:
        optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    if sampler_name == "random":
        sampler = UniformSampler(experiment.index, BATCH_SIZE, seed, independent=True)
    else:
        sampler = TypicalitySampler(experiment.index, BATCH_SIZE, seed, gamma=options.gamma)
    batch_losses = iter_training_steps(
        Objective(model, experiment.loss, experiment.train), sampler, optimizer
    )
    losses = []
    outputs = []
    for step_count in np.diff(checkpoints, prepend=0):
        batch_loss = np.mean([loss.item() for loss in islice(batch_losses, step_count)])
        losses.append(
            [batch_loss, *(objective.compute_all_losses().mean() for objective in evaluation_objectives)]
        )
        if options.name == "pwl":
            outputs.append(model(torch.from_numpy(experiment.validation[0][:4])).detach().numpy())
    return {"losses": losses, "outputs": outputs}


def report_losses(results, checkpoints, figure_path):
    figure, grid = create_subplots(2, 3)
    rows = []
    for (optimizer_name, sampler_name), runs in results.items():
        losses = np.array([run["losses"] for run in runs]).transpose(2, 0, 1)  # (loss, seed, checkpoint)
        grid_row = grid[OPTIMIZER_NAMES.index(optimizer_name)]
        for axes, loss_name, curves in zip(grid_row, LOSS_NAMES, losses, strict=True):
            plot_band(axes, checkpoints, curves, sampler_name)
            axes.set(title=f"{optimizer_name}: {loss_name}", xlabel="steps")
            if curves.max() > 20 * curves.min():
                axes.set_yscale("log")
        validation_losses = losses[2]
        columns = [*losses[:, :, -1], validation_losses[:, 0], validation_losses.min(axis=1)]
        rows.append([optimizer_name, sampler_name, *map(format_mean_and_std, columns)])
    grid[0, 0].legend()
    save_figure(figure, figure_path)
    header = [
        "optimizer",
        "sampler",
        *LOSS_NAMES,
        f"validation at step {checkpoints[0]:,}",
        "lowest validation",
    ]
    print_table(header, rows)


def plot_reconstructions(results, checkpoints, original_curves, figure_path):
    figure, grid = create_subplots(4, 3, height=1.6)
    for (example, column), axes in np.ndenumerate(grid):
        step = RECONSTRUCTION_STEPS[column]
        axes.plot(original_curves[example], "k", label="original")
        for sampler_name, line_style in zip(SAMPLER_NAMES, ["-", "--"], strict=True):
            slope_changes = results["SGD", sampler_name][0]["outputs"][checkpoints.index(step)][example]
            axes.plot(reconstruct_curves(np.array(slope_changes)), line_style, label=sampler_name)
        if example == 0:
            axes.set_title(f"{step:,} steps of SGD")
    grid[0, 0].legend(fontsize="small")
    save_figure(figure, figure_path)


def main():
    parser = make_parser(__doc__, seed_count=3)
    parser.add_argument("name", choices=EXPERIMENTS)
    parser.add_argument("--full", action="store_true", help="run the paper's length, and evaluate every row")
    parser.add_argument("--gamma", type=float, default=0.5, help="the fraction of the rows in H")
    options = parser.parse_args()
    torch.set_flush_denormal(True)
    experiment = EXPERIMENTS[options.name](options.data, options.full)
    checkpoints = get_checkpoints(options.name, experiment.step_count, options.full)
    prefix = f"{options.name}-full" if options.full else options.name
    results = {}
    for optimizer_name, sampler_name, seed in product(OPTIMIZER_NAMES, SAMPLER_NAMES, range(options.seeds)):
        sampler_key = "random" if sampler_name == "random" else options.gamma
        compute = partial(train_model, experiment, checkpoints, optimizer_name, sampler_name, seed, options)
        run = load_or_compute(options.out, f"{prefix}-{optimizer_name}-{sampler_key}-{seed}", compute)
        results.setdefault((optimizer_name, sampler_name), []).append(run)
    report_losses(results, checkpoints, options.out / f"{prefix}.png")
    if options.name == "pwl":
        plot_reconstructions(results, checkpoints, experiment.validation[0], options.out / "pwl-rebuilt.png")


if __name__ == "__main__":
    main()
