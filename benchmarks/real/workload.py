"""What the study needs from a task: its data, its model, its loss and its held-out metric."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F

from benchmarks.study.train import compute_calibration_error


class Setup(NamedTuple):
    data_directory: Path
    is_full_size: bool
    device: str


class Workload(ABC):
    """One task. A subclass loads its data in its constructor, and sets `row_count`.

    Attributes:
        arms: The best public method, the recommended sampler, and then any others to report.
        initial_log2_rate: Where the search for the learning rate starts.
        scanned_log2_rates: Rates to try as well, if the validation score has local minima.
        longer_budgets: The multiples of the steps at which shuffling may run. Speed-ups are clipped there.
        max_gradient_norm: The norm to which gradients are clipped, if any.
        seed_factor: Multiplies the study's number of seeds, where runs are cheap.
        lengths: Each training row's number of tokens, if batches are padded.
    """

    arms: tuple[str, ...]
    batch_size: int
    epochs: float
    initial_log2_rate: float
    row_count: int
    scanned_log2_rates = ()
    longer_budgets = (2,)
    max_gradient_norm = None
    seed_factor = 1
    lengths = None

    def __init__(self, setup):
        self.setup = setup
        self.device = setup.device

    @abstractmethod
    def build_index(self, store):
        """Build the index from the raw training rows."""

    @abstractmethod
    def create_model(self, is_timed):
        """Return the model and its optimizer. Unless `is_timed`, the model may skip padding."""

    @abstractmethod
    def compute_loss(self, model, rows, weights, draws):
        """Return the loss to minimize, each row's own loss, and the logits or None.

        `draws` is None unless the augmentation is antithetic.
        """

    @abstractmethod
    def evaluate_model(self, model, split):
        """Return the scores on "validation" or "test". "metric" is the one that users watch."""

    def read_table(self, name, split):
        return pq.read_table(self.setup.data_directory / f"{name}_{split}.parquet")

    def to_device(self, array):
        return torch.as_tensor(array).to(self.device, non_blocking=True)


def split_table(table, train_count, validation_count):
    """Return two disjoint random samples. The first has all the other rows if `train_count` is None."""
    rows = np.random.default_rng(0).permutation(len(table))
    train_count = train_count or len(table) - validation_count
    return table.take(rows[:train_count]), table.take(rows[train_count : train_count + validation_count])


def compute_classification_loss(logits, labels, weights):
    losses = F.cross_entropy(logits, labels, reduction="none")
    return (losses * weights).mean(), losses, logits


def score_classification(logits, labels):
    is_correct = (logits.argmax(1) == labels).cpu().numpy()
    confidences = logits.softmax(1).amax(1).nan_to_num().cpu().numpy()
    return {
        "metric": float(1 - is_correct.mean()),
        "loss": F.cross_entropy(logits, labels).item(),
        "ece": compute_calibration_error(confidences, is_correct, np.full(len(labels), 1 / len(labels))),
    }
