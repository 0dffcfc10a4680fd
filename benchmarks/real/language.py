"""A small Llama trained from scratch on GSM8K's problems and solutions."""

import tokenizers
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaForCausalLM

import typicality

from .workload import Workload, split_table

VALIDATION_ROWS = 500
PADDING = -100


class Gsm8k(Workload):
    arms = ("length grouping", "adaptive, lengths")
    batch_size = 8
    initial_log2_rate = -7
    max_gradient_norm = 1

    def __init__(self, setup):
        super().__init__(setup)
        self.epochs = 3 if setup.is_full_size else 1
        self.vocabulary_size = 4096 if setup.is_full_size else 1024
        train_count = None if setup.is_full_size else 2000
        train, validation = split_table(self.read_table("gsm8k", "train"), train_count, VALIDATION_ROWS)
        self.texts = join_columns(train)
        tokenizer = tokenizers.ByteLevelBPETokenizer()
        tokenizer.train_from_iterator(self.texts, self.vocabulary_size, show_progress=False)
        tables = {"train": train, "validation": validation, "test": self.read_table("gsm8k", "test")}
        self.splits = {name: self.tokenize_table(table, tokenizer) for name, table in tables.items()}
        self.row_count = len(train)
        self.lengths = (self.splits["train"] != PADDING).sum(1).cpu().numpy()

    def tokenize_table(self, table, tokenizer):
        sequences = [torch.tensor(encoding.ids) for encoding in tokenizer.encode_batch(join_columns(table))]
        return self.to_device(pad_sequence(sequences, batch_first=True, padding_value=PADDING))

    def build_index(self, store):
        return typicality.build(self.texts, store=store, progress=False)

    def create_model(self, is_timed):
        width, layer_count = (384, 6) if self.setup.is_full_size else (64, 2)
        config = LlamaConfig(
            vocab_size=self.vocabulary_size,
            hidden_size=width,
            intermediate_size=2 * width,
            num_hidden_layers=layer_count,
            num_attention_heads=width // 32,
            tie_word_embeddings=True,
            use_cache=False,
        )
        model = LlamaForCausalLM(config).to(self.device)
        return model, torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)

    def compute_loss(self, model, rows, weights, draws):
        """The loss is the batch's mean over tokens, as in the stock recipe."""
        sums, counts = sum_token_losses(model, self.splits["train"][rows])
        return sums.dot(weights) / counts.dot(weights) * weights.mean(), sums / counts, None

    def evaluate_model(self, model, split):
        tokens = self.splits[split]
        parts = (tokens != PADDING).sum(1).argsort().split(self.batch_size)
        total, count = sum(torch.stack(sum_token_losses(model, tokens[rows])).sum(1) for rows in parts)
        return dict.fromkeys(("metric", "loss"), (total / count).item())


def join_columns(table):
    return [f"{row['prompt']}\n{row['completion']}" for row in table.to_pylist()]


def sum_token_losses(model, tokens):
    """Return each row's summed loss and its number of targets. Padding on the right needs no mask."""
    tokens = tokens[:, : (tokens != PADDING).sum(1).max()]
    targets = tokens[:, 1:]
    logits = model(tokens[:, :-1].clamp(min=0)).logits
    losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=PADDING, reduction="none")
    return losses.view_as(targets).sum(1), (targets != PADDING).sum(1).float()
