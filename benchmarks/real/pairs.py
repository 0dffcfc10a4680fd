"""Static word embeddings trained with in-batch negatives on Multi30k's pairs of texts."""

import re
from collections import Counter
from itertools import chain

import numpy as np
import torch
import torch.nn.functional as F

import typicality

from .workload import Workload, split_table

COLUMNS = ("anchor", "positive")
LOGIT_SCALE = 20
MAX_TOKENS = 40
VALIDATION_ROWS = 2000


class Translations(Workload):
    arms = ("no duplicates", "contrastive")
    batch_size = 64
    epochs = 1
    initial_log2_rate = -1
    scanned_log2_rates = range(-4, 3)
    longer_budgets = (2, 4)
    seed_factor = 2
    dataset = "multi30k_en_de"

    def __init__(self, setup):
        super().__init__(setup)
        self.table, validation = split_table(self.read_table(self.dataset, "train"), None, VALIDATION_ROWS)
        counts = Counter(chain.from_iterable(map(split_words, chain(*self.table.to_pydict().values()))))
        self.vocabulary = {word: i for i, word in enumerate((w for w in counts if counts[w] > 1), 1)}
        tables = {
            "train": self.table,
            "validation": validation,
            "test": self.read_table(self.dataset, "test"),
        }
        self.splits = {name: self.tokenize_pairs(table) for name, table in tables.items()}
        self.row_count = len(self.table)

    def tokenize_pairs(self, table):
        """Return token ids of shape (row_count, 2, MAX_TOKENS), padded with 0."""
        tokens = np.zeros((len(table), 2, MAX_TOKENS), np.int64)
        for side, column in enumerate(COLUMNS):
            for row, text in enumerate(table[column].to_pylist()):
                ids = [self.vocabulary[word] for word in split_words(text) if word in self.vocabulary]
                tokens[row, side, : len(ids)] = ids[:MAX_TOKENS]
        return self.to_device(tokens)

    def build_index(self, store):
        return typicality.build(self.table, encoder="tfidf", embedding="none", store=store, progress=False)

    def create_model(self, is_timed):
        width = 1024 if self.setup.is_full_size else 128
        model = torch.nn.Embedding(len(self.vocabulary) + 1, width, sparse=True, device=self.device)
        return model, torch.optim.SparseAdam(model.parameters())

    def compute_loss(self, model, rows, weights, draws):
        logits = LOGIT_SCALE * compute_similarities(model, self.splits["train"][rows])
        return F.cross_entropy(logits, torch.arange(len(rows), device=self.device)), None, None

    def evaluate_model(self, model, split):
        """The metric is 1 minus the mean reciprocal rank of each anchor's positive among all positives."""
        similarities = compute_similarities(model, self.splits[split])
        ranks = (similarities >= similarities.diag()[:, None]).sum(dim=1)
        return {"metric": 1 - (1 / ranks).mean().item()}


class Captions(Translations):
    dataset = "multi30k_captions"


def split_words(text):
    return re.findall(r"\w+", text.lower())


def compute_similarities(embedding, pairs):
    """Return the cosine similarity of every anchor with every positive. A text is the sum of its words."""
    texts = pairs.flatten(0, 1)
    is_token = texts > 0
    sums = embedding.weight.new_zeros(len(texts), embedding.embedding_dim)
    vectors = F.normalize(sums.index_add(0, is_token.nonzero()[:, 0], embedding(texts[is_token])))
    return vectors[0::2] @ vectors[1::2].T
