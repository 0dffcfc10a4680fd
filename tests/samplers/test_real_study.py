"""The baselines and the shortcut on which the study on real networks depends."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from benchmarks.real.baselines import InfoBatch
from benchmarks.real.texts import Classifier
from transformers import BertConfig, BertModel


def test_skipping_padding_gives_the_stock_gradients():
    torch.manual_seed(0)
    config = BertConfig(
        vocab_size=20, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32
    )
    model = Classifier(BertModel(config, add_pooling_layer=False), 3, skips_padding=False).eval()
    tokens = torch.randint(1, 20, (4, 9)) * (torch.arange(9) < torch.tensor([[2], [7], [5], [1]]))
    expected = torch.autograd.grad(model(tokens).square().sum(), model.parameters())
    model.skips_padding = True
    actual = torch.autograd.grad(model(tokens).square().sum(), model.parameters())
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_infobatch_drops_half_of_the_easy_rows_until_the_last_eighth():
    sampler = InfoBatch(SimpleNamespace(row_count=4000, batch_size=100), step_count=240, seed=0)
    epoch_sizes = []
    for _ in range(8):
        rows, weights = map(np.concatenate, zip(*sampler.batches(), strict=True))
        sampler.update(rows, torch.from_numpy(rows % 2 * 1.0), None)
        epoch_sizes.append(len(rows))
        assert weights[rows % 2 == 0].sum() == pytest.approx(2000, rel=0.1)
    np.testing.assert_allclose(epoch_sizes, [4000, *[3000] * 6, 4000], rtol=0.05)
