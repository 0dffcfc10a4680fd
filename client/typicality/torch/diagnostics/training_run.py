"""One training run of a copy of the user's model, with its validation scores and its duration."""

import copy
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from typicality.errors import InputError
from typicality.index import Index
from typicality.samplers import Sampler
from typicality.torch.data.loader import Loader
from typicality.torch.data.seeding import fork_random_state
from typicality.torch.diagnostics.objective import (
    CHUNK_ROWS,
    CollateFunction,
    DatasetLike,
    Examples,
    LossFunction,
    Objective,
    compute_row_losses,
    eval_mode,
    split_batch,
)

IGNORE_INDEX = -100

# Called with the index, the batch size and the seed.
SamplerFactory = Callable[[Index, int, int], Sampler]
# Maps the logits and the targets of all validation rows to one number.
Metric = Callable[[Tensor, Tensor], Any]


class RunResult(NamedTuple):
    """A run's validation loss and metric at each checkpoint, and its seconds of training."""

    losses: list[float]
    metrics: list[float]
    seconds: float


class BatchResult(NamedTuple):
    """A batch's unreduced losses, with the mask of those that count if they are per token."""

    losses: Tensor
    mask: Tensor | None
    logits: Any
    targets: Tensor


@dataclass(frozen=True)
class Experiment:
    """The arguments of `compare` that all its runs share."""

    model: nn.Module
    loss: LossFunction | None
    dataset: DatasetLike
    index: Index
    validation: DatasetLike
    batch_size: int
    optimizer: Callable[..., Optimizer]
    collate_fn: CollateFunction | None
    validation_collate_fn: CollateFunction | None
    metric: Metric | None

    def train_copy(
        self, make_sampler: SamplerFactory, learning_rate: float, seed: int, checkpoints: list[int]
    ) -> RunResult:
        """Train until the last of `checkpoints`, while the learning rate decays linearly to zero."""
        model = copy.deepcopy(self.model).train()
        objective = self.make_objective(model, self.dataset, self.collate_fn)
        validation = self.make_objective(model, self.validation, self.validation_collate_fn)
        device = objective.device
        optimizer = self.optimizer(objective.parameters.values(), lr=learning_rate)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, checkpoints[-1])
        scores = []
        seconds = 0.0
        with fork_random_state(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(seed)
            steps = self._iter_steps(objective, make_sampler, seed, optimizer)
            for step_count in np.diff(checkpoints, prepend=0).tolist():
                start = time.perf_counter()
                for _ in islice(steps, step_count):
                    scheduler.step()
                if device.type != "cpu":
                    torch.accelerator.synchronize(device)
                seconds += time.perf_counter() - start
                scores.append(self._evaluate_model(validation))
        return RunResult([loss for loss, _ in scores], [metric for _, metric in scores], seconds)

    def make_objective(
        self, model: nn.Module, dataset: DatasetLike, collate_fn: CollateFunction | None
    ) -> Objective:
        """Return an objective that loads the data. `_compute_batch` computes the losses."""
        return Objective(model, self.loss or F.cross_entropy, dataset, collate_fn)

    def _iter_steps(
        self, objective: Objective, make_sampler: SamplerFactory, seed: int, optimizer: Optimizer
    ) -> Iterator[None]:
        """Take one optimizer step per iteration, over unlimited epochs."""
        sampler = make_sampler(self.index, self.batch_size, seed).shard(0, 1)
        loader = Loader(objective.dataset, sampler, check=False, collate_fn=self.collate_fn)
        for batch, rows in chain.from_iterable(repeat(loader)):
            result = self._compute_batch(objective.model, split_batch(batch, objective.device))
            optimizer.zero_grad()
            has_class_logits = isinstance(result.logits, Tensor) and result.logits.ndim == 2
            logits = result.logits if has_class_logits and not result.targets.is_floating_point() else None
            torch.autograd.backward(rows.loss(result.losses, logits=logits, counts=result.mask))
            optimizer.step()
            yield

    def _evaluate_model(self, validation: Objective) -> tuple[float, float]:
        """Return the mean loss, and the metric or NaN."""
        loss_sum = loss_count = 0.0
        logits, targets = [], []
        # A model that needs a collate function may not have memory for more rows than in training.
        chunk_size = self.batch_size if self.validation_collate_fn or self.loss is None else CHUNK_ROWS
        with eval_mode(validation.model), torch.no_grad():
            for rows in validation.iter_chunks(chunk_size):
                result = self._compute_batch(validation.model, validation.load_examples(rows))
                loss_sum += float(result.losses.cpu().double().sum())
                loss_count += result.losses.numel() if result.mask is None else int(result.mask.sum())
                if self.metric is not None:
                    if not isinstance(result.logits, Tensor):
                        raise InputError(
                            "metric needs a model that returns a tensor, or an object with logits"
                        )
                    logits.append(result.logits.cpu())
                    targets.append(result.targets.cpu())
        if self.metric is None:
            return loss_sum / loss_count, np.nan
        metric = self.metric(_concatenate_padded(logits), _concatenate_padded(targets))
        return loss_sum / loss_count, float(metric)

    def _compute_batch(self, model: nn.Module, examples: Examples) -> BatchResult:
        args, kwargs, targets = examples
        if self.loss is None:
            return _compute_transformers_batch(model, examples)
        outputs = model(*args, **kwargs)
        losses = compute_row_losses(self.loss, outputs, targets)
        return BatchResult(losses, None, getattr(outputs, "logits", outputs), targets)


def _compute_transformers_batch(model: Any, examples: Examples) -> BatchResult:
    """Compute the loss of a standard head of transformers, unreduced."""
    from typicality.torch.transformers.losses import compute_head_losses, get_aligned_targets

    inputs = {**examples.kwargs, "labels": examples.targets}
    logits = model(*examples.args, **inputs).logits
    targets = get_aligned_targets(model, inputs)
    assert targets is not None
    problem_type = getattr(model.config, "problem_type", None)
    losses = compute_head_losses(logits, targets, problem_type, 0.0)
    has_tokens = targets.ndim > 1 and logits.ndim > targets.ndim
    return BatchResult(losses, targets != IGNORE_INDEX if has_tokens else None, logits, targets)


def _concatenate_padded(batches: list[Tensor]) -> Tensor:
    """Concatenate batches, padding their second axes to the longest with IGNORE_INDEX."""
    if len({batch.shape[1:] for batch in batches}) == 1:
        return torch.cat(batches)
    rows = [row for batch in batches for row in batch]
    return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=IGNORE_INDEX)
