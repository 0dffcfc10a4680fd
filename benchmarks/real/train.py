"""The arms, and the training loop that they share."""

import time
from itertools import chain, count, islice

import numpy as np
import torch

import typicality

from .baselines import InfoBatch, LengthGrouping, NoDuplicates, Shuffle

BASELINES = {
    "shuffle": Shuffle,
    "InfoBatch": InfoBatch,
    "length grouping": LengthGrouping,
    "no duplicates": NoDuplicates,
}
WARMUP_FRACTION = 0.1


def create_sampler(workload, get_index, arm, step_count, seed):
    """Return the sampler of `arm`, which is a sampler's name and its options, separated by commas."""
    name, *options = arm.split(", ")
    if name in BASELINES:
        return BASELINES[name](workload, step_count, seed)
    arguments = get_index(), workload.batch_size, seed
    if name == "contrastive":
        return typicality.ContrastiveSampler(*arguments)
    lengths = workload.lengths if "lengths" in options else None
    if name == "stratified":
        return typicality.StratifiedSampler(*arguments, lengths=lengths)
    is_noisy = name == "noisy labels"
    return typicality.AdaptiveSampler(*arguments, steps=step_count, lengths=lengths, noisy_labels=is_noisy)


class Run:
    """One training run, with linear warm-up and decay. Iterating over `steps` trains the model."""

    def __init__(self, workload, get_index, arm, budget, log2_rate, seed, is_timed=False):
        self.workload = workload
        self.step_count = round(budget * workload.epochs * -(-workload.row_count // workload.batch_size))
        self.sampler = create_sampler(workload, get_index, arm, self.step_count, seed)
        torch.manual_seed(seed)
        self.model, self.optimizer = workload.create_model(is_timed)
        self.sampler_seconds = self.padded_tokens = self.real_tokens = 0
        self.steps = self._train_model(2**log2_rate, is_antithetic=arm.endswith("antithetic"))

    def _train_model(self, rate, is_antithetic):
        workload, sampler, step_count = self.workload, self.sampler, self.step_count
        self.model.train()
        batches = chain.from_iterable(self._iter_epoch(is_antithetic) for _ in count())
        start = time.perf_counter()
        for step, ((rows, weights), draws) in enumerate(islice(batches, step_count)):
            self.sampler_seconds += time.perf_counter() - start
            factor = min((step + 1) / WARMUP_FRACTION, (step_count - step) / (1 - WARMUP_FRACTION))
            self.optimizer.param_groups[0]["lr"] = rate * factor / step_count
            self.optimizer.zero_grad()
            inputs = workload.to_device(rows), workload.to_device(weights), draws
            loss, losses, logits = workload.compute_loss(self.model, *inputs)
            loss.backward()
            if workload.max_gradient_norm:
                torch.nn.utils.clip_grad_norm_(self.model.parameters(), workload.max_gradient_norm)
            self.optimizer.step()
            start = time.perf_counter()
            if hasattr(sampler, "update"):
                sampler.update(rows, losses.detach(), logits=logits)
            self.sampler_seconds += time.perf_counter() - start
            if workload.lengths is not None:
                self.padded_tokens += len(rows) * int(workload.lengths[rows].max())
                self.real_tokens += int(workload.lengths[rows].sum())
            yield
            start = time.perf_counter()

    def _iter_epoch(self, is_antithetic):
        if is_antithetic:
            return ((shard.batch, shard.draws) for shard in self.sampler.iter_shards())
        return ((batch, None) for batch in self.sampler.batches())

    @torch.no_grad()
    def compute_scores(self):
        """Return the test scores, and as "validation" the geometric mean of that split's metric and loss."""
        self.model.eval()
        validation = self.workload.evaluate_model(self.model, "validation")
        score = np.sqrt(validation["metric"] * validation.get("loss", validation["metric"]))
        scores = self.workload.evaluate_model(self.model, "test")
        scores["validation"] = float(np.nan_to_num(score, nan=np.inf))
        if self.real_tokens:
            scores["padding"] = self.padded_tokens / self.real_tokens
        return scores
