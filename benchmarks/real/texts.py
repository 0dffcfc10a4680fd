"""MiniLM fine-tuned to classify Banking77's intents and GoEmotions' emotions."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModel, AutoTokenizer

import typicality

from .workload import Workload, compute_classification_loss, score_classification, split_table

PRETRAINED_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_LENGTH = 128


class Banking77(Workload):
    arms = ("length grouping", "adaptive, lengths")
    batch_size = 32
    epochs = 1.5
    train_count = None
    validation_count = 1000
    initial_log2_rate = -9

    def __init__(self, setup):
        super().__init__(setup)
        if setup.is_full_size:
            self.epochs, self.train_count, self.initial_log2_rate = 3, None, -13
        self.table, validation = split_table(self.read_rows("train"), self.train_count, self.validation_count)
        tables = {"train": self.table, "validation": validation, "test": self.read_rows("test")}
        self.classes = np.unique(pa.concat_tables(tables.values())["label"])
        tokenizer = AutoTokenizer.from_pretrained(PRETRAINED_MODEL)
        self.splits = {name: self.tokenize_table(table, tokenizer) for name, table in tables.items()}
        self.row_count = len(self.table)
        self.lengths = (self.splits["train"][0] > 0).sum(1).cpu().numpy()

    def read_rows(self, split):
        return self.read_table("banking77", split)

    def tokenize_table(self, table, tokenizer):
        encoded = tokenizer(table["text"].to_pylist(), padding=True, truncation=True, max_length=MAX_LENGTH)
        labels = np.searchsorted(self.classes, table["label"])
        return self.to_device(encoded["input_ids"]), self.to_device(labels)

    def build_index(self, store):
        labels = self.splits["train"][1].cpu().numpy()
        return typicality.build(self.table["text"].to_pylist(), labels, store=store, progress=False)

    def create_model(self, is_timed):
        encoder = AutoModel.from_pretrained(PRETRAINED_MODEL, add_pooling_layer=False)
        if not self.setup.is_full_size:
            del encoder.encoder.layer[1:]
            encoder.get_input_embeddings().requires_grad_(False)
        skips_padding = not is_timed and self.device == "cpu"
        model = Classifier(encoder, len(self.classes), skips_padding).to(self.device)
        return model, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)

    def compute_loss(self, model, rows, weights, draws):
        tokens, labels = self.splits["train"]
        return compute_classification_loss(model(tokens[rows]), labels[rows], weights)

    def evaluate_model(self, model, split):
        tokens, labels = self.splits[split]
        order = (tokens > 0).sum(1).argsort()
        logits = torch.cat([model(tokens[rows]) for rows in order.split(64)])
        return score_classification(logits, labels[order])


class GoEmotions(Banking77):
    """The rows that have one label."""

    epochs = 1
    train_count = 8000
    validation_count = 3000
    initial_log2_rate = -10

    def read_rows(self, split):
        table = self.read_table("goemotions", split)
        table = table.filter(pc.equal(pc.list_value_length(table["labels"]), 1))
        return pa.table({"text": table["text"], "label": pc.list_flatten(table["labels"])})


class Classifier(nn.Module):
    """A BERT encoder with mean pooling, on a batch that is padded to its longest row.

    With `skips_padding` it computes the same function, but only attention sees the padding. That makes the
    shuffled baseline affordable to tune.
    """

    def __init__(self, encoder, class_count, skips_padding):
        super().__init__()
        self.encoder = encoder
        self.head = nn.Linear(encoder.config.hidden_size, class_count)
        self.skips_padding = skips_padding

    def forward(self, tokens):
        tokens = tokens[:, : (tokens > 0).sum(1).max()]
        mask = tokens > 0
        if self.skips_padding:
            hidden = self.encode_without_padding(tokens, mask)
        else:
            hidden = self.encoder(tokens, attention_mask=mask).last_hidden_state * mask[..., None]
        return self.head(hidden.sum(1) / mask.sum(1, keepdim=True))

    def encode_without_padding(self, tokens, mask):
        def pad_tokens(values):
            return values.new_zeros(*mask.shape, values.shape[-1]).index_put((mask,), values)

        positions = mask.nonzero()[None, :, 1]
        token_types = torch.zeros_like(positions)
        embeddings = self.encoder.embeddings
        hidden = embeddings(tokens[mask][None], position_ids=positions, token_type_ids=token_types)[0]
        for layer in self.encoder.encoder.layer:
            attention = layer.attention.self
            heads = [
                pad_tokens(linear(hidden)).unflatten(2, (attention.num_attention_heads, -1)).transpose(1, 2)
                for linear in (attention.query, attention.key, attention.value)
            ]
            dropout = attention.dropout.p if self.training else 0
            attended = F.scaled_dot_product_attention(*heads, mask[:, None, None], dropout)
            hidden = layer.attention.output(attended.transpose(1, 2)[mask].flatten(1), hidden)
            hidden = layer.feed_forward_chunk(hidden)
        return pad_tokens(hidden)
