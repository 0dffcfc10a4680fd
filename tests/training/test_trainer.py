"""The Hugging Face Trainer in a single process: model heads, losses and unsupported options."""

import datasets
import numpy as np
import pytest
import torch
import transformers

from training import text, toy
from training.jobs.with_trainer import fit
from typicality import InputError, StratifiedSampler
from typicality.torch.transformers import Trainer


def make_dataset(get_label):
    return [{"input_ids": tokens, "labels": get_label(tokens)} for tokens in text.TEXTS]


def make_classifier(**options):
    return text.make_bert(transformers.BertForSequenceClassification, **options)


def make_seq2seq_model():
    torch.manual_seed(0)
    sizes = {"d_model": 8, "d_kv": 8, "d_ff": 8, "num_layers": 1, "num_heads": 1, "dropout_rate": 0.0}
    config = transformers.T5Config(vocab_size=text.VOCABULARY_SIZE, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config)


def make_gpt2():
    torch.manual_seed(0)
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=text.VOCABULARY_SIZE, **sizes))


def make_penalized_model():
    """Return a model whose loss includes a parameter penalty."""
    model = text.make_language_model()
    base_loss = model.loss_function
    model.loss_function = lambda **kwargs: base_loss(**kwargs) + model.lm_head.weight.square().sum()
    return model


HEADS = {
    "causal": (text.make_language_model, text.WORD_DATA, {}),
    "causal, smoothed": (text.make_language_model, text.WORD_DATA, {"label_smoothing_factor": 0.1}),
    "causal, another family": (make_gpt2, text.WORD_DATA, {}),
    "masked": (lambda: text.make_bert(transformers.BertForMaskedLM), text.WORD_DATA, {}),
    "seq2seq": (make_seq2seq_model, make_dataset(lambda tokens: tokens[::2]), {}),
    "classes": (lambda: make_classifier(num_labels=3), make_dataset(lambda tokens: tokens[0] % 3), {}),
    "target": (lambda: make_classifier(num_labels=1), make_dataset(lambda tokens: len(tokens) / 20), {}),
    "tags": (
        lambda: make_classifier(num_labels=2),
        make_dataset(lambda tokens: [tokens[0] % 2 / 1, 1.0]),
        {},
    ),
}


def compute_reference_parameters(weights, stream=None):
    """Run SGD with two batches per step on the weighted sum of token losses over the weighted token count."""
    model = text.make_language_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for rows in torch.tensor(stream or text.get_first_epoch_rows()).split(2 * text.BATCH_SIZE):
        batch = text.pad_batch([text.WORD_DATA[row] for row in rows])
        row_weights = torch.tensor(weights)[rows, None]
        loss_sum = (text.compute_token_losses(model, batch) * row_weights).sum()
        token_count = ((batch["labels"][:, 1:] > 0) * row_weights).sum()
        optimizer.zero_grad()
        (loss_sum / token_count).backward()
        optimizer.step()
    return toy.flatten_parameters(model)


@pytest.mark.parametrize("head", HEADS)
def test_unit_weights_give_the_stock_gradients(tmp_path, head):
    make_model, data, options = HEADS[head]
    expected, actual = (
        fit(tmp_path, sampler, make_model(), data, **options)["parameters"]
        for sampler in (None, text.WeightedSampler())
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert (expected - toy.flatten_parameters(make_model())).abs().max() > 0.01


def test_weights_apply_to_a_dataset_with_unused_columns(tmp_path):
    data = datasets.Dataset.from_list(text.WORD_DATA).add_column("note", ["unused"] * text.ROW_COUNT)
    actual = fit(tmp_path, text.WeightedSampler(text.WEIGHTS), data=data)["parameters"]
    torch.testing.assert_close(actual, compute_reference_parameters(text.WEIGHTS))
    assert not torch.allclose(actual, compute_reference_parameters(np.ones(text.ROW_COUNT)), atol=1e-3)


def test_mixed_precision_and_evaluation_work(tmp_path):
    class EvaluatingTrainer(Trainer):
        def train(self, resume):
            super().train(resume)
            assert 2 < self.evaluate(text.WORD_DATA[:5])["eval_loss"] < 4

    actual = fit(tmp_path, text.WeightedSampler(text.WEIGHTS), trainer_class=EvaluatingTrainer, bf16=True)[
        "parameters"
    ]
    torch.testing.assert_close(actual, compute_reference_parameters(text.WEIGHTS), atol=0.01, rtol=0)


@pytest.mark.parametrize("sampler", [StratifiedSampler(text.INDEX, text.BATCH_SIZE), text.WeightedSampler()])
def test_parameter_penalty_is_kept(tmp_path, sampler):
    actual = fit(tmp_path, sampler, make_penalized_model())
    torch.testing.assert_close(
        actual["parameters"], fit(tmp_path, None, make_penalized_model())["parameters"]
    )


def test_row_losses_can_be_overridden(tmp_path):
    def make_model():
        model = text.make_language_model()
        model.loss_function = lambda logits, **_: (logits - 1).square().mean()
        return model

    class SquaredErrorTrainer(Trainer):
        def row_losses(self, outputs, inputs):
            return (outputs.logits - 1).square()

    actual = fit(tmp_path, text.WeightedSampler(), make_model(), trainer_class=SquaredErrorTrainer)
    torch.testing.assert_close(actual["parameters"], fit(tmp_path, None, make_model())["parameters"])


class CustomStepTrainer(Trainer):
    def training_step(self, model, inputs, *_):
        return transformers.Trainer.training_step(self, model, inputs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"collate": transformers.DataCollatorWithFlattening(return_position_ids=False)}, "position_ids"),
        ({"collate": lambda items: transformers.DataCollatorWithFlattening()(items[::-1])}, "in order"),
        ({"train_sampling_strategy": "group_by_length"}, "needs a StratifiedSampler"),
        ({"train_sampling_strategy": "sequential"}, "cannot be 'sequential'"),
        ({"ignore_data_skip": True}, "ignore_data_skip"),
        ({"per_device_train_batch_size": 4}, "batch_size is 8"),
        ({"data": text.WORD_DATA[:-1]}, "55 rows"),
        ({"trainer_class": CustomStepTrainer}, "drops the sampler's weights"),
    ],
)
def test_unsupported_options_raise(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        fit(tmp_path, text.WeightedSampler(), **options)


def test_accumulation_beyond_the_sampler_delay_raises(tmp_path):
    with pytest.raises(InputError, match="delay=7"):
        fit(
            tmp_path, toy.make_sampler("adaptive", text.INDEX, text.BATCH_SIZE), gradient_accumulation_steps=7
        )


def test_mismatched_checkpoint_raises(tmp_path):
    fit(tmp_path, text.WeightedSampler(), save_strategy="steps", save_steps=1, max_steps=1)
    resume = str(tmp_path / "checkpoint-1")
    with pytest.raises(InputError, match="same gradient_accumulation_steps"):
        fit(tmp_path, text.WeightedSampler(), resume=resume, gradient_accumulation_steps=3)
    with pytest.raises(InputError, match="another sampler"):
        fit(tmp_path, StratifiedSampler(text.INDEX, text.BATCH_SIZE), resume=resume)
    (tmp_path / "checkpoint-1" / "typicality.json").unlink()
    with pytest.raises(InputError, match=r"no typicality\.json"):
        fit(tmp_path, text.WeightedSampler(), resume=resume)
