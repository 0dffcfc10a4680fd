"""The stock recipe and the public methods. Each has the `batches` method of a Typicality sampler."""

import numpy as np
import torch

from typicality import Batch


class Shuffle:
    def __init__(self, workload, step_count, seed):
        self.workload = workload
        self.step_count = step_count
        self.rng = np.random.default_rng(seed)

    def batches(self):
        rows, weights = self.draw_epoch()
        for start in range(0, len(rows), self.workload.batch_size):
            part = slice(start, start + self.workload.batch_size)
            yield Batch(rows[part], weights[part])

    def draw_epoch(self):
        rows = self.order_rows()
        return rows, np.ones(len(rows), np.float32)

    def order_rows(self):
        return self.rng.permutation(self.workload.row_count)


class LengthGrouping(Shuffle):
    """The sampler behind `group_by_length` in transformers."""

    def order_rows(self):
        from transformers.trainer_pt_utils import LengthGroupedSampler

        generator = torch.Generator().manual_seed(int(self.rng.integers(2**31)))
        lengths = self.workload.lengths.tolist()
        return np.array(
            list(LengthGroupedSampler(self.workload.batch_size, None, lengths, generator=generator))
        )


class NoDuplicates(Shuffle):
    """The batch sampler of that name in sentence-transformers."""

    def __init__(self, workload, step_count, seed):
        from datasets import Dataset
        from sentence_transformers.base.sampler import NoDuplicatesBatchSampler

        self.sampler = NoDuplicatesBatchSampler(
            Dataset(workload.table), workload.batch_size, False, generator=torch.Generator(), seed=1000 * seed
        )

    def batches(self):
        self.sampler.set_epoch(self.sampler.epoch + 1)
        for rows in self.sampler:
            yield Batch(np.array(rows), np.ones(len(rows), np.float32))


class InfoBatch(Shuffle):
    """Qin et al. (2024), with their defaults, run for the same number of steps as every other arm.

    Each epoch drops half of the rows whose last loss is below the mean, and doubles the weight of the other
    half. An epoch that would mostly fall into the last eighth of training uses all rows.
    """

    def __init__(self, workload, step_count, seed):
        super().__init__(workload, step_count, seed)
        self.losses = np.ones(workload.row_count)
        self.pending = []
        self.planned_steps = 0

    def update(self, rows, losses, logits):
        self.pending.append((rows, losses))

    def draw_epoch(self):
        for rows, losses in self.pending:
            self.losses[rows] = losses.cpu().numpy()
        self.pending = []
        rows = self.order_rows()
        is_easy = self.losses[rows] < self.losses.mean()
        is_kept = ~is_easy | (self.rng.random(len(rows)) < 0.5)
        epoch_steps = is_kept.sum() / self.workload.batch_size
        if self.planned_steps + epoch_steps / 2 > 7 / 8 * self.step_count:
            return super().draw_epoch()
        self.planned_steps += epoch_steps
        return rows[is_kept], (1 + is_easy[is_kept]).astype(np.float32)
