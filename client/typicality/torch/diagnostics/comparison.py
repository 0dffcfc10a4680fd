"""The result of `compare`, with its table and its plot."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from typicality.core.types import Array
from typicality.errors import TypicalityError
from typicality.torch.diagnostics.speedup import Speedup

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class SamplerRuns(NamedTuple):
    """The training runs of one sampler.

    Attributes:
        learning_rate: The selected learning rate.
        is_at_boundary: Whether it is the smallest or largest candidate, so that a better one may lie outside.
        losses: The validation losses, of shape (seeds, checkpoints).
    """

    learning_rate: float
    is_at_boundary: bool
    losses: Array


@dataclass(frozen=True)
class Comparison:
    """The result of `compare`. It prints as a table.

    Attributes:
        steps: The step of each checkpoint.
        samplers: Each sampler's runs, by name.
        metrics: Each sampler's metric, of shape (seeds, checkpoints). It is empty without `metric`.
        seconds: Each sampler's training time per seed, without validation and the index's build.
        step_speedups: The speed-up in steps of each sampler but the baseline.
        time_speedups: The same in seconds.
    """

    steps: list[int]
    samplers: dict[str, SamplerRuns]
    metrics: dict[str, Array]
    seconds: dict[str, Array]
    step_speedups: dict[str, Speedup]
    time_speedups: dict[str, Speedup]

    def __str__(self) -> str:
        columns: dict[str, Mapping[str, object]] = {
            "sampler": {name: name for name in self.samplers},
            f"validation loss after {self.steps[-1]} steps": {
                name: _format_final_scores(runs.losses) for name, runs in self.samplers.items()
            },
            "metric": {name: _format_final_scores(values) for name, values in self.metrics.items()},
            "speed-up in steps": self.step_speedups,
            "speed-up in seconds": self.time_speedups,
            "learning rate": {
                name: f"{rate:g}{' (at the boundary of rates=)' * is_at_boundary}"
                for name, (rate, is_at_boundary, _) in self.samplers.items()
            },
        }
        cells = [
            [header, *(str(values.get(name, "baseline")) for name in self.samplers)]
            for header, values in columns.items()
            if values
        ]
        padded = [[cell.ljust(max(map(len, column))) for cell in column] for column in cells]
        lines = ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
        lines.append("In parentheses: a score's range over seeds, and a speed-up's 90% interval.")
        return "\n".join(lines)

    def plot(self, path: str | os.PathLike[str] | None = None) -> Figure:
        """Plot the mean and the range over seeds of each sampler's validation loss.

        Args:
            path: A file to save the figure to.

        Returns:
            The matplotlib figure.

        Raises:
            TypicalityError: If matplotlib is not installed.

        Example:
            ```python
            comparison.plot("samplers.png")
            ```
        """
        try:
            from matplotlib.figure import Figure
        except ModuleNotFoundError as error:
            raise TypicalityError("plotting needs matplotlib: pip install matplotlib") from error
        figure = Figure(figsize=(6, 4), layout="constrained")
        axes = figure.subplots()
        for name, (learning_rate, _, losses) in self.samplers.items():
            axes.plot(self.steps, losses.mean(axis=0), label=f"{name}, learning rate {learning_rate:g}")
            axes.fill_between(self.steps, losses.min(axis=0), losses.max(axis=0), alpha=0.2)
        axes.set(xlabel="steps", ylabel="validation loss")
        axes.legend()
        if path is not None:
            figure.savefig(path)
        return figure


def _format_final_scores(scores: Array) -> str:
    final_scores = scores[:, -1]
    return f"{final_scores.mean():.4g} ({final_scores.min():.4g} to {final_scores.max():.4g})"
