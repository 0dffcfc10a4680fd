"""Give an adaptive sampler the trainer's number of steps, unless it has its own `epochs` or `steps`."""

import math
from collections.abc import Mapping
from typing import Any

from transformers import TrainingArguments

from typicality.samplers import AdaptiveSampler, Sampler
from typicality.samplers.adaptive.sampler import ROUNDS_PER_EPOCH


def apply_training_length(sampler: Sampler, args: TrainingArguments) -> None:
    """Fit the sampler's rounds to the run that `args` describes."""
    if args.max_steps > 0:
        _set_default_steps(sampler, args.max_steps * args.gradient_accumulation_steps)
    else:
        _set_default_steps(sampler, math.ceil(args.num_train_epochs * len(sampler)))


def restore_training_length(sampler: Sampler, state: Mapping[str, Any]) -> None:
    """Keep the rounds of the run that saved `state`, so that a resumed run may have another length."""
    _set_default_steps(sampler, state.get("round length", 0) * ROUNDS_PER_EPOCH)


def _set_default_steps(sampler: Sampler, step_count: int) -> None:
    if isinstance(sampler, AdaptiveSampler):
        sampler.fit_rounds(step_count)
