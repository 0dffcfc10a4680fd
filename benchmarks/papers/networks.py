"""The datasets and models of the four experiments in Peng, Li and Wang (2019)."""

import re
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from sklearn.decomposition import TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from torch import nn

import typicality

from .tables import read_dataset

# The slope after each of a curve's three knots.
SLOPE_PATTERNS = np.array([[1, -1, 1], [-1, 1, -1], [1, 0, -1], [-1, 0, 1], [1, 2, 0], [-1, -2, 0]])


class Experiment(NamedTuple):
    """One experiment. The paper gives no learning rates: Adam uses its default."""

    train: tuple
    validation: tuple
    index: typicality.Index
    make_model: Callable[[], nn.Module]
    sgd_learning_rate: float
    step_count: int
    loss: Callable = nn.CrossEntropyLoss(reduction="none")


def generate_curves(curve_count, seed):
    """Return piecewise linear curves on 100 points, and the change of slope at each point."""
    rng = np.random.default_rng(seed)
    knots = np.sort(3 + rng.random((curve_count, 94)).argsort(axis=1)[:, :3], axis=1)
    slopes = rng.choice(SLOPE_PATTERNS, curve_count)
    slope_changes = np.zeros((curve_count, 100), np.float32)
    np.put_along_axis(slope_changes, knots, np.diff(slopes, axis=1, prepend=0), axis=1)
    return reconstruct_curves(slope_changes), slope_changes


def reconstruct_curves(slope_changes):
    return slope_changes.cumsum(axis=-1).cumsum(axis=-1)


class CausalConvolution(nn.Linear):
    """One convolution of width 3. On piecewise linear curves, its optimal kernel is [1, -2, 1]."""

    def __init__(self):
        super().__init__(3, 1, bias=False)

    def forward(self, x):
        return super().forward(nn.functional.pad(x, (2, 0)).unfold(1, 3, 1))[..., 0]


def create_pwl_experiment(directory, full_length):
    x, y = generate_curves(50_000, seed=0)
    return Experiment(
        train=(x, y),
        validation=generate_curves(5_000, seed=1),
        index=typicality.build(x, scale="none"),
        make_model=CausalConvolution,
        sgd_learning_rate=1 / (6 * np.mean(x.astype(float) ** 2)),  # 1 / L, as in the paper's theorems
        step_count=50_000,
        loss=nn.MSELoss(reduction="none"),
    )


def make_mnist_model():
    convolution = nn.Conv2d(1, 32, 5).to(memory_format=torch.channels_last)
    head = nn.Linear(32 * 12 * 12, 1024), nn.ReLU(), nn.Linear(1024, 10)
    return nn.Sequential(convolution, nn.MaxPool2d(2), nn.ReLU(), nn.Flatten(), *head)


def create_mnist_experiment(directory, full_length):
    x, y, _, _ = read_dataset(directory, "mnist")
    images = x[:, None].astype(np.float32) / 255
    return Experiment(
        train=(images[:-5000], y[:-5000]),
        validation=(images[-5000:], y[-5000:]),
        index=typicality.build(x[:-5000]),
        make_model=make_mnist_model,
        sgd_learning_rate=0.05,
        step_count=44_000 if full_length else 550,
    )


class TextCNN(nn.Module):
    def __init__(self, vocabulary_size):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, 64)
        nn.init.uniform_(self.embedding.weight, -0.25, 0.25)
        self.convolutions = nn.ModuleList(nn.Conv1d(64, 32, kernel_size) for kernel_size in (3, 4, 5))
        self.head = nn.Sequential(nn.ReLU(), nn.Dropout(), nn.Linear(96, 2))

    def forward(self, tokens):
        embedded = self.embedding(tokens).transpose(1, 2).contiguous()
        pooled = [convolution(embedded).max(dim=2).values for convolution in self.convolutions]
        return self.head(torch.cat(pooled, dim=1))


def create_movie_review_experiment(directory, full_length):
    x, y, x_test, y_test = read_dataset(directory, "mr")
    sentences = [re.findall(r"[\w']+|[,!?()]", text) for text in [*x, *x_test]]
    vocabulary = sorted({word for words in sentences[: len(x)] for word in words})
    # Token 0 is padding, and token 1 is a word outside the vocabulary.
    token_ids = {word: token_id for token_id, word in enumerate(vocabulary, 2)}
    tokens = np.zeros((len(sentences), max(map(len, sentences))), np.int64)
    for row, words in zip(tokens, sentences, strict=True):
        row[: len(words)] = [token_ids.get(word, 1) for word in words]
    # The paper does not specify t-SNE's input vectors for text.
    vectors = TruncatedSVD(100, random_state=0).fit_transform(TfidfVectorizer().fit_transform(x))
    return Experiment(
        train=(tokens[: len(x)], y),
        validation=(tokens[len(x) :], y_test),
        index=typicality.build(vectors, metric="cosine"),
        make_model=partial(TextCNN, len(vocabulary) + 2),
        sgd_learning_rate=0.5,
        step_count=192 * (40 if full_length else 4),
    )


class LSTMClassifier(nn.Module):
    def __init__(self, input_size):
        super().__init__()
        self.lstm = nn.LSTM(input_size, 120, 3, batch_first=True)
        self.head = nn.Linear(120, 2)

    def forward(self, x):
        outputs, _ = self.lstm(x.view(len(x), -1, self.lstm.input_size))
        return self.head(outputs[:, -1])


def create_phalanges_experiment(directory, full_length):
    """The LSTM reads one value per time step at full length, and otherwise ten, at a tenth of the cost."""
    x, y, x_test, y_test = read_dataset(directory, "phalanges")
    mean, std = x.mean(axis=0), x.std(axis=0)
    return Experiment(
        train=(((x - mean) / std).astype(np.float32), y),
        validation=(((x_test - mean) / std).astype(np.float32), y_test),
        index=typicality.build(x, scale="none"),
        make_model=partial(LSTMClassifier, 1 if full_length else 10),
        sgd_learning_rate=1.5,
        step_count=36 * (40 if full_length else 20),
    )


EXPERIMENTS = {
    "pwl": create_pwl_experiment,
    "mnist": create_mnist_experiment,
    "movie-review": create_movie_review_experiment,
    "phalanges": create_phalanges_experiment,
}
