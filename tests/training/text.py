"""Sequences of unequal length, and tiny transformers for them."""

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch.nn.utils.rnn import pad_sequence

from samplers.factories import make_index
from training.toy import flatten_parameters
from typicality import Batch, Sampler, StratifiedSampler

ROW_COUNT = 56  # 7 batches, so that accumulating 2 leaves a remainder
BATCH_SIZE = 8
VOCABULARY_SIZE = 20
INDEX = make_index(ROW_COUNT)
_rng = np.random.default_rng(0)
TEXTS = [_rng.integers(1, VOCABULARY_SIZE, _rng.integers(2, 12)).tolist() for _ in range(ROW_COUNT)]
LENGTHS = np.array([len(text) for text in TEXTS])
WORD_DATA = [{"input_ids": text, "labels": text} for text in TEXTS]
WEIGHTS = _rng.uniform(0.2, 3, ROW_COUNT)
MODEL_SIZES = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "pad_token_id": 0,
}


class WeightedSampler(Sampler):
    """The stratified batches, with a fixed weight for each row."""

    needs_weights = True

    def __init__(self, weights=None):
        super().__init__(INDEX, BATCH_SIZE, seed=0)
        self.row_weights = np.float32(np.ones(ROW_COUNT) if weights is None else weights)

    def _draw_block(self, epoch, first_step, step_count):
        indices = StratifiedSampler(INDEX, BATCH_SIZE)._draw_block(epoch, first_step, step_count).indices
        return Batch(indices, self.row_weights[indices])


class WeightedStratifiedSampler(StratifiedSampler):
    """Multiplies each row's weight by a fixed factor. Unlike `WeightedSampler`, it can group by length."""

    def __init__(self, weights, batch_size=BATCH_SIZE, **options):
        super().__init__(INDEX, batch_size, seed=0, **options)
        self.needs_weights = True
        self.row_weights = np.float32(weights)

    def _draw_block(self, *position):
        self.needs_weights = False  # otherwise the base class would draw by Neyman allocation
        block = super()._draw_block(*position)
        self.needs_weights = True
        return block._replace(weights=block.weights * self.row_weights[block.indices])


def make_uneven_sampler():
    """Return a sampler over the first 49 rows, whose last batch of one leaves a second rank with none."""
    return StratifiedSampler(make_index(49), BATCH_SIZE)


def get_first_epoch_rows():
    """Return the first epoch's rows, which a stock loader splits into the same batches and two shards."""
    ranks = [StratifiedSampler(INDEX, BATCH_SIZE).shard(rank, 2).batches() for rank in range(2)]
    return [row for shards in zip(*ranks, strict=True) for rows, _ in shards for row in rows.tolist()]


def pad_batch(items):
    input_ids = pad_sequence([torch.tensor(item["input_ids"]) for item in items], batch_first=True)
    labels = [torch.tensor(item["labels"]) for item in items]
    labels = (
        pad_sequence(labels, batch_first=True, padding_value=-100) if labels[0].ndim else torch.stack(labels)
    )
    return {"input_ids": input_ids, "attention_mask": (input_ids > 0).long(), "labels": labels}


def make_language_model():
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**MODEL_SIZES))


def make_mixture_of_experts():
    torch.manual_seed(0)
    router = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.02}
    config = transformers.MixtralConfig(**MODEL_SIZES, **router, num_key_value_heads=1)
    return transformers.MixtralForCausalLM(config)


def make_bert(head, **options):
    torch.manual_seed(0)
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return head(transformers.BertConfig(**MODEL_SIZES, **no_dropout, **options))


def compute_token_losses(model, batch, reduction="none"):
    logits = model(batch["input_ids"], batch["attention_mask"]).logits
    return F.cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:], reduction=reduction)


def compute_row_loss(model, item):
    """Return the summed token loss and the number of targets of one row, without padding or packing."""
    labels = torch.tensor(item["labels"][1:])
    logits = model(torch.tensor([item["input_ids"]])).logits[0, :-1]
    return F.cross_entropy(logits, labels, reduction="sum"), (labels != -100).sum()


def compute_weighted_step(model, items, weights):
    """Return the parameters after one SGD step on the weighted sum of per-row gradients."""
    losses, counts = map(torch.stack, zip(*(compute_row_loss(model, item) for item in items), strict=True))
    weights = torch.tensor(weights)
    ((losses * weights).sum() / (counts * weights).sum()).backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    return flatten_parameters(model)


def assert_same_update(actual, expected, initial, *, bf16=False):
    """Assert that two updates of the parameters differ by no more than rounding, relative to their size."""
    assert (actual - expected).norm() < (0.03 if bf16 else 1e-4) * (expected - initial).norm()


def compute_mean_loss(model, batch, rows=None):
    """Return the mean loss over tokens, through `rows.loss` if `rows` is given."""
    if rows is None:
        return compute_token_losses(model, batch, "mean")
    return rows.loss(compute_token_losses(model, batch), counts=batch["labels"][:, 1:] != -100)
