"""A subclass of the Hugging Face Trainer that uses a sampler."""

import copy
import json
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from typicality.errors import InputError
from typicality.samplers import Sampler, StratifiedSampler
from typicality.samplers.length_aware import LengthAwareSampler
from typicality.torch.data.batch_rows import Rows
from typicality.torch.data.loader import Loader
from typicality.torch.data.validation import check_dataset, check_world_size
from typicality.torch.transformers.layout import TOKEN_ROWS_KEY, Collator, RowLayout, collate_with_token_rows
from typicality.torch.transformers.loss_graph import LossGraph
from typicality.torch.transformers.losses import (
    IGNORE_INDEX,
    OVERRIDE_HINT,
    UnknownHeadError,
    compute_head_losses,
    get_aligned_targets,
    get_class_logits,
    has_token_targets,
)
from typicality.torch.transformers.metrics import add_sampler_metrics
from typicality.torch.transformers.training_length import apply_training_length, restore_training_length

STATE_FILE = "typicality.json"
LENGTH_STRATEGIES = ("group_by_length", "batch_rebalance")  # values of train_sampling_strategy
LOADER_OPTIONS = (
    "in_order",
    "multiprocessing_context",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "prefetch_factor",
    "worker_init_fn",
)


class _PendingBatch(NamedTuple):
    rows: Rows
    layout: RowLayout


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` that trains on a sampler's batches and applies their weights.

    The loss is the stock trainer's: from the model, `compute_loss_func` or an overridden `compute_loss`.
    Each call of `train` resets the sampler, whose seed defaults to `args.data_seed`, then `args.seed`.

    Args:
        *args: Passed to `transformers.Trainer`.
        sampler: A sampler whose `batch_size` is `per_device_train_batch_size` times the number of processes,
            unless it has `max_tokens`. Or a function from that batch size to a sampler, which each `train`
            calls, so that `hyperparameter_search` and `auto_find_batch_size` can vary it.
        check: Compare a sample of `train_dataset` with the index, as `Loader` does.
        **kwargs: Passed to `transformers.Trainer`.

    Raises:
        InputError: From `train`, if the dataset, batch size or checkpoint does not match the sampler, an
            option would select other rows, or the weights cannot be applied to the loss.

    Example:
        sampler = AdaptiveSampler(index, args.train_batch_size * args.world_size)
        Trainer(model=model, args=args, train_dataset=dataset, sampler=sampler).train()
    """

    train_dataset: Any

    def __init__(
        self, *args: Any, sampler: Sampler | Callable[[int], Sampler], check: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._make_sampler = sampler if callable(sampler) else None
        self.sampler = sampler(self._get_global_batch_size()) if callable(sampler) else sampler
        if not isinstance(self.sampler, Sampler):
            raise InputError(
                "sampler must be a typicality.Sampler or a function that returns one, "
                f"not {type(self.sampler).__name__}"
            )
        self._check_sample = check
        self._loader: Loader | None = None
        self._pending_batches: deque[_PendingBatch] = deque()

    def row_losses(self, outputs: Any, inputs: Mapping[str, Any]) -> Tensor:
        """Compute the unreduced losses that are reported to the sampler.

        Overriding this method also declares that the training loss is a multiple of their sum. The trainer
        can then weight a loss for which it would otherwise raise InputError.

        Args:
            outputs: The model's outputs for the batch.
            inputs: The collated batch.

        Returns:
            Losses whose first axis is the batch's rows or, for a packed batch, one loss per token.

        Raises:
            InputError: If the logits and labels are not those of a standard head.

        Example:
            class L1Trainer(Trainer):
                def row_losses(self, outputs, inputs):
                    return (outputs.logits[:, 0] - inputs["labels"]).abs()
        """
        if isinstance(outputs, Mapping) and outputs.keys() >= {"log_probs", "label_mask"}:
            return torch.neg(outputs["log_probs"])  # TRL's fused head, which has no logits
        problem_type = getattr(getattr(self.model, "config", None), "problem_type", None)
        logits = outputs.get("logits") if isinstance(outputs, Mapping) else None
        targets = get_aligned_targets(self.model, inputs)
        return compute_head_losses(logits, targets, problem_type, self.args.label_smoothing_factor)

    def get_train_dataloader(self) -> Any:
        if self._loader is None:
            self._loader = self._create_loader()
        return self._loader

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        # Not in train: a hyperparameter search sets the trial's arguments later, and auto_find_batch_size
        # repeats only this loop.
        self._loader = None
        self._pending_batches.clear()
        return super()._inner_training_loop(*args, **kwargs)

    def _create_loader(self) -> Loader:
        """Configure and reset the sampler for a training run, and return its loader."""
        args = self.args
        if self._make_sampler is not None:
            self.sampler = self._make_sampler(self._get_global_batch_size())
        if args.ignore_data_skip:
            raise InputError("the sampler resumes without skipping data, so ignore_data_skip must be False")
        if args.n_gpu > 1 or self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1:
            raise InputError(
                "this trainer needs one process per device, "
                "and supports no tensor, context or sequence parallelism"
            )
        check_dataset(self._get_indexed_dataset(), self.sampler.index, check_sample=self._check_sample)
        check_world_size(self.sampler, args.world_size)
        self._configure_batches()
        apply_training_length(self.sampler, args)
        self.sampler.reset(args.seed if args.data_seed is None else args.data_seed)
        # The weights of proportional allocation correct only for the size of the whole batch.
        is_proportional = (
            type(self.sampler) is StratifiedSampler
            and self.sampler.get_config()["allocation"] == "proportional"
        )
        self._has_row_weights = self.sampler.needs_weights and not is_proportional
        stock_loader = self._get_dataloader(
            self.train_dataset, "Training", self._train_batch_size, is_training=True
        )
        loader = Loader(
            stock_loader.dataset,
            self.sampler,
            check=False,  # the stock loader's dataset has lost its unused columns
            collate_fn=self._wrap_collator(stock_loader.collate_fn),
            drop_last=args.dataloader_drop_last,
            **{name: getattr(stock_loader, name) for name in LOADER_OPTIONS},
        )
        loader.check_prefetch_depth(args.gradient_accumulation_steps - 1)
        return loader

    def _get_global_batch_size(self) -> int:
        return int(self._train_batch_size * self.args.world_size)

    def _get_indexed_dataset(self) -> Any:
        """Return the dataset to compare with the sampler's index."""
        return self.train_dataset

    def _wrap_collator(self, collate: Collator) -> Collator:
        return partial(collate_with_token_rows, collate) if self._has_row_weights else collate

    def _configure_batches(self) -> None:
        """Apply the training arguments that determine the size and the lengths of a batch."""
        sampler = self.sampler
        if sampler.max_tokens is None and sampler.batch_size != self._get_global_batch_size():
            raise InputError(
                f"the sampler's batch_size is {sampler.batch_size}, but per_device_train_batch_size times "
                f"the number of processes is {self._get_global_batch_size()}. To follow the trainer's, "
                f"pass a function such as sampler=partial({type(sampler).__name__}, index)"
            )
        strategy = self.args.train_sampling_strategy
        if strategy in LENGTH_STRATEGIES:
            stock_sampler: Any = self._get_train_sampler(self.train_dataset)
            lengths = np.array(list(stock_sampler.lengths))
            self._group_by_length(f"train_sampling_strategy={strategy!r}", lengths, sampler.max_tokens)
        elif strategy != "random":
            raise InputError(
                f"the sampler orders the rows, so train_sampling_strategy cannot be {strategy!r}"
            )

    def _group_by_length(
        self, option: str, lengths: Any, max_tokens: int | None, *, fill_budget: bool = False
    ) -> None:
        """Group the rows as `option` requires. With `fill_budget`, only `max_tokens` limits a batch."""
        if not isinstance(self.sampler, LengthAwareSampler):
            raise InputError(
                f"{option} needs a StratifiedSampler or an AdaptiveSampler, which can group rows by length, "
                f"not {type(self.sampler).__name__}"
            )
        if fill_budget and max_tokens is not None:
            self.sampler.batch_size = max_tokens
        self.sampler.group_by_length(lengths, max_tokens)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        add_sampler_metrics(logs, self.sampler)
        super().log(logs, start_time)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        step = dataloader.state_dict()["step"]
        if step != num_batches:
            raise InputError(
                f"the checkpoint is {step} batches into its epoch, but the trainer counts {num_batches}: "
                "resume with the same gradient_accumulation_steps"
            )
        return dataloader

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        if self._pending_batches and self.sampler.needs_weights:
            raise InputError(
                "this training_step drops the sampler's weights: it must call super().training_step"
            )
        pairs = list(islice(epoch_iterator, num_batches))
        self._pending_batches = deque(
            _PendingBatch(rows, RowLayout(len(rows.indices), inputs.pop(TOKEN_ROWS_KEY, None)))
            for inputs, rows in pairs
        )
        batches, item_count = super().get_batch_samples((inputs for inputs, _ in pairs), num_batches, device)
        if item_count is None:
            return batches, None
        return batches, item_count * self._compute_token_count_correction(batches, device)

    def _compute_token_count_correction(self, batches: list[Any], device: torch.device) -> Tensor:
        """Return the ratio of weighted to unweighted target counts: the divisor needs the weights too."""
        sums = torch.zeros(2, device=device)
        for inputs, (rows, layout) in zip(batches, self._pending_batches, strict=True):
            targets = get_aligned_targets(self.model, inputs)
            if targets is not None:
                is_counted = targets != IGNORE_INDEX
                count = is_counted.sum()
                if self._has_row_weights:
                    weighted_count = rows.count(layout.sum_per_row("labels", is_counted))
                else:
                    weighted_count = count * rows.weights.any()
                sums += torch.stack([weighted_count, count]).to(device)
        if self.args.average_tokens_across_devices:
            sums = self.accelerator.reduce(sums, "sum")
        weighted_count, count = sums
        return torch.where(weighted_count > 0, weighted_count / count, 1)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        # An instance attribute wraps the outermost compute_loss, which a subclass may have overridden.
        original = self.compute_loss
        attributes = vars(self)
        was_assigned = "compute_loss" in attributes
        attributes["compute_loss"] = partial(
            self._compute_step_loss, original, self._pending_batches.popleft()
        )
        try:
            return super().training_step(*args, **kwargs)
        finally:
            del attributes["compute_loss"]
            if was_assigned:
                attributes["compute_loss"] = original

    def _compute_step_loss(
        self, compute_loss: Callable[..., Any], batch: _PendingBatch, model: Any, inputs: Any, **options: Any
    ) -> Any:
        scale = 1.0
        if self.sampler.max_tokens is not None and not has_token_targets(inputs):
            # Batches differ in size, so a mean over rows is scaled by its batch's relative size. The loss may
            # divide by num_items_in_batch instead, which is therefore set to give the same mean.
            scale = batch.rows.shard_scale
            if options.get("num_items_in_batch") is not None:
                rank_count = self.args.world_size if self.args.average_tokens_across_devices else 1
                batch_count = self.current_gradient_accumulation_steps * rank_count
                options["num_items_in_batch"] = (inputs["labels"] != IGNORE_INDEX).sum() * batch_count
        if self._has_row_weights:
            loss = self._compute_weighted_loss(compute_loss, batch, model, inputs, options)
        else:
            loss = compute_loss(model, inputs, **options)
            scale *= bool(batch.rows.weights.any())  # 0 if this rank only pads a batch with too few rows
        return loss if scale == 1 else loss * scale

    def _compute_weighted_loss(
        self, compute_loss: Callable[..., Any], batch: _PendingBatch, model: Any, inputs: Any, options: Any
    ) -> Any:
        rows, layout = batch
        outputs: list[Any] = []
        module = model.module if isinstance(model, DistributedDataParallel) else model
        with module.register_forward_hook(lambda _, __, output: outputs.append(output)):
            loss = compute_loss(model, copy.copy(inputs), **options)  # a copy, since it may pop the labels
        if not outputs:
            raise InputError("compute_loss must call model(...), whose outputs carry the sampler's weights")
        graph = LossGraph(loss, outputs, layout)
        obstacle = graph.find_obstacle()
        if obstacle is not None:
            return self._add_weight_correction(loss, batch, outputs[0], inputs, options, obstacle)
        try:
            with torch.no_grad():
                scores = layout.sum_per_row("row_losses", self.row_losses(outputs[0], inputs))
        except UnknownHeadError:
            scores = graph.compute_gradient_scores()
        rows.loss(scores, logits=get_class_logits(outputs[0], inputs))  # reports the feedback
        weights = graph.apply_weights(rows.weights.to(scores, non_blocking=True) / rows.shard_scale)
        # The hooks change only the gradient. This constant weights the value that is logged.
        ratio = (scores.dot(weights) / scores.sum()).nan_to_num(nan=1, posinf=1, neginf=1)
        return loss + loss.detach() * (ratio.to(loss.device) - 1)

    def _add_weight_correction(
        self, loss: Tensor, batch: _PendingBatch, outputs: Any, inputs: Any, options: Any, obstacle: str
    ) -> Tensor:
        """Weight a loss whose graph is opaque, as under torch.compile, if it is a mean of `row_losses`."""
        error = InputError(
            f"the sampler's weights cannot be applied to this loss, as {obstacle}: {OVERRIDE_HINT}"
        )
        try:
            losses = batch.layout.sum_per_row("row_losses", self.row_losses(outputs, inputs))
        except UnknownHeadError:
            raise error from None
        total = losses.sum()
        divisor = (total / loss).detach().nan_to_num(nan=1, posinf=1, neginf=1)
        if type(self).row_losses is Trainer.row_losses and loss != 0:
            targets: Any = get_aligned_targets(self.model, inputs)
            counts = float((targets != IGNORE_INDEX).sum()), float(options.get("num_items_in_batch") or 0)
            expected = [count / ranks for count in counts for ranks in (1, self.args.world_size)]
            if not any(math.isclose(divisor, count, rel_tol=1e-5) for count in expected):
                raise error
        weighted_loss = batch.rows.loss(losses, total=divisor, logits=get_class_logits(outputs, inputs))
        # Added to the loss rather than replacing it, so that no term loses its gradient.
        return loss + weighted_loss - total / divisor.where(divisor != 0, 1)

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        if self.args.should_save:
            Path(output_dir, STATE_FILE).write_text(json.dumps(self.get_train_dataloader().state_dict()))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None:
            path = Path(checkpoint, STATE_FILE)
            if not path.is_file():
                raise InputError(f"{checkpoint} has no {STATE_FILE}, so the sampler cannot resume from it")
            state = json.loads(path.read_text())
            restore_training_length(self.sampler, state)
            self.get_train_dataloader().load_state_dict(state)
