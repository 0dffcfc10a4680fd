"""The Trainer keeps every term of a custom loss and weights it by row, or raises InputError."""

import pytest
import torch
import torch.nn.functional as F
import transformers

from training import text, toy
from training.jobs.with_trainer import fit
from typicality import InputError
from typicality.torch.transformers import Trainer

CLASS_WEIGHTS = torch.tensor([1.0, 1.05, 6.0])
DATA = [{"input_ids": tokens, "labels": tokens[0] % 3} for tokens in text.TEXTS]
ONE_STEP = {"gradient_accumulation_steps": 1, "max_steps": 1}


def make_classifier(dtype=torch.float32):
    return text.make_bert(transformers.BertForSequenceClassification, num_labels=3).to(dtype)


def compute_focal_losses(logits, labels):
    losses = F.cross_entropy(logits, labels, reduction="none")
    return (1 - (-losses).exp()) ** 2 * losses


def compute_class_weighted_loss(outputs, labels, **_):
    return F.cross_entropy(outputs.logits.float(), labels, weight=CLASS_WEIGHTS)


def compute_expected_class_weighted_loss(outputs, labels, weights):
    losses = F.cross_entropy(outputs.logits.float(), labels, weight=CLASS_WEIGHTS, reduction="none")
    return losses @ weights / (CLASS_WEIGHTS[labels] @ weights / weights.mean())


# Each loss as a user writes it, and with explicit per-row weights.
LOSSES = {
    "class weights": (compute_class_weighted_loss, compute_expected_class_weighted_loss),
    "focal": (
        lambda outputs, labels, **_: compute_focal_losses(outputs.logits, labels).mean(),
        lambda outputs, labels, w: (w * compute_focal_losses(outputs.logits, labels)).mean(),
    ),
    "logit penalty": (
        lambda outputs, labels, **_: F.cross_entropy(outputs.logits, labels) + outputs.logits.exp().mean(),
        lambda outputs, labels, w: (
            w * (F.cross_entropy(outputs.logits, labels, reduction="none") + outputs.logits.exp().mean(1))
        ).mean(),
    ),
}


def compute_expected_parameters(model, data, compute_loss, step_count=1):
    """Run SGD on `compute_loss(model, batch, weights)`, without a trainer."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for rows in torch.tensor(text.get_first_epoch_rows()).split(text.BATCH_SIZE)[:step_count]:
        optimizer.zero_grad()
        weights = torch.tensor(text.WEIGHTS, dtype=torch.float32)[rows]
        compute_loss(model, text.pad_batch([data[row] for row in rows]), weights).backward()
        optimizer.step()
    return toy.flatten_parameters(model)


def fit_with_loss(output_directory, compute_loss, weights=None, **options):
    class CustomLossTrainer(Trainer):
        def compute_loss(self, model, inputs, **_):
            return compute_loss(model, inputs, self.state.global_step)

    options = ONE_STEP | {"trainer_class": CustomLossTrainer} | options
    result = fit(output_directory, text.WeightedSampler(weights), make_classifier(), DATA, **options)
    return result["parameters"]


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
def test_unit_weights_give_the_stock_gradient_of_compute_loss_func(tmp_path, name, precision):
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    options = {"compute_loss_func": LOSSES[name][0], "bf16": precision == "autocast", "max_steps": 2}
    expected, actual = (
        fit(tmp_path, sampler, make_classifier(dtype), DATA, **options)["parameters"]
        for sampler in (None, text.WeightedSampler())
    )
    # Rows are shuffled within a batch, which changes the rounding of bfloat16 sums.
    torch.testing.assert_close(actual, expected, atol=1e-6 if precision == "float32" else 1e-3, rtol=0)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("bf16", [False, True])
def test_compute_loss_func_gets_the_row_weights(tmp_path, name, bf16):
    loss_function, weighted_loss = LOSSES[name]
    options = ONE_STEP | {"compute_loss_func": loss_function, "bf16": bf16}
    sampler = text.WeightedSampler(text.WEIGHTS)
    actual = fit(tmp_path, sampler, make_classifier(), DATA, **options)["parameters"]
    expected = compute_expected_parameters(
        make_classifier(), DATA, lambda model, batch, w: weighted_loss(model(**batch), batch["labels"], w)
    )
    torch.testing.assert_close(actual, expected, atol=3e-3 if bf16 else 1e-6, rtol=0)


@pytest.mark.parametrize("bf16", [False, True])
def test_router_loss_keeps_its_gradient(tmp_path, bf16):
    @torch.autocast("cpu", enabled=bf16)
    def compute_loss(model, batch, weights):
        losses = text.compute_token_losses(model, batch)
        mask = batch["labels"][:, 1:] != -100
        token_loss = (losses.sum(1) * weights).sum() / (mask.sum(1) * weights).sum()
        return token_loss + 0.02 * model(**batch).aux_loss

    model, reference = text.make_mixture_of_experts(), text.make_mixture_of_experts()
    actual = fit(tmp_path, text.WeightedSampler(text.WEIGHTS), model, bf16=bf16, **ONE_STEP)["parameters"]
    expected = compute_expected_parameters(reference, text.WORD_DATA, compute_loss)
    torch.testing.assert_close(actual, expected, atol=5e-3 if bf16 else 1e-6, rtol=0)
    initial, actual, expected = (
        each.model.layers[0].mlp.gate.weight for each in (text.make_mixture_of_experts(), model, reference)
    )
    assert (actual - expected).norm() < 0.1 * (expected - initial).norm()


def test_overridden_compute_loss_weights_hidden_states_and_a_later_term(tmp_path):
    def compute_losses(model, batch, step):
        labels = batch.pop("labels")
        outputs = model(**batch, output_hidden_states=True)
        losses = F.cross_entropy(outputs.logits, labels, reduction="none")
        return losses + outputs.hidden_states[-1][:, 0, 0].square() if step else losses

    actual = fit_with_loss(tmp_path, lambda *args: compute_losses(*args).mean(), text.WEIGHTS, max_steps=2)
    steps = iter(range(2))
    expected = compute_expected_parameters(
        make_classifier(), DATA, lambda m, batch, w: (w * compute_losses(m, batch, next(steps))).mean(), 2
    )
    torch.testing.assert_close(actual, expected)


def test_term_added_to_the_inherited_compute_loss_is_weighted(tmp_path):
    class ExtendedLossTrainer(Trainer):
        def compute_loss(self, model, inputs, **options):
            loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **options)
            return loss + outputs.logits.exp().mean()

    actual = fit_with_loss(tmp_path, None, text.WEIGHTS, trainer_class=ExtendedLossTrainer)
    weighted_loss = LOSSES["logit penalty"][1]
    expected = compute_expected_parameters(
        make_classifier(), DATA, lambda model, batch, w: weighted_loss(model(**batch), batch["labels"], w)
    )
    torch.testing.assert_close(actual, expected)


def test_loss_without_a_standard_head_is_weighted(tmp_path):
    def compute_losses(model, batch):
        return (model(input_ids=batch["input_ids"])[0] - batch["labels"][:, None]).abs().mean(1)

    def compute_loss(model, batch, _):
        (logits,) = model(input_ids=batch["input_ids"], return_dict=False)
        return (logits - batch["labels"][:, None]).abs().mean()

    expected = compute_expected_parameters(
        make_classifier(), DATA, lambda model, batch, w: (w * compute_losses(model, batch)).mean()
    )
    torch.testing.assert_close(fit_with_loss(tmp_path, compute_loss, text.WEIGHTS), expected)


UNSUPPORTED_TERMS = {
    "depends on other rows": lambda model, batch, logits: (logits @ logits.T).logsumexp(1).mean(),
    "bypassing": lambda model, batch, logits: model.bert(batch["input_ids"])[1].square().mean(),
    "through Mul": lambda model, batch, logits: logits.exp().mean() * (1 + model.classifier.bias.sum()),
}


@pytest.mark.parametrize("message", UNSUPPORTED_TERMS)
def test_unweightable_term_raises_on_the_step_where_it_appears(tmp_path, message):
    steps = []

    def compute_loss(model, batch, step):
        steps.append(step)
        outputs = model(**batch)
        return outputs.loss + (UNSUPPORTED_TERMS[message](model, batch, outputs.logits) if step == 2 else 0)

    with pytest.raises(InputError, match=message):
        fit_with_loss(tmp_path, compute_loss, max_steps=4)
    assert steps == [0, 1, 2]


def test_model_with_an_opaque_graph_gets_the_row_weights(tmp_path):
    options = ONE_STEP | {"sampler": text.WeightedSampler(text.WEIGHTS), "data": DATA}
    expected = fit(tmp_path, model=make_classifier(), **options)["parameters"]

    class Opaque(torch.autograd.Function):
        """One autograd node for both outputs, as torch.compile makes, without its compile time."""

        forward = staticmethod(lambda _, loss, logits: (loss.clone(), logits.clone()))
        backward = staticmethod(lambda _, *gradients: gradients)

    def fuse_outputs(_, __, outputs):
        outputs.loss, outputs.logits = Opaque.apply(outputs.loss, outputs.logits)

    model = make_classifier()
    model.register_forward_hook(fuse_outputs)
    torch.testing.assert_close(fit(tmp_path, model=model, **options)["parameters"], expected)


def test_logged_loss_is_weighted(tmp_path):
    results = []

    class RecordingTrainer(Trainer):
        def train(self, resume):
            results.append(super().train(resume))

    fit(
        tmp_path,
        text.WeightedSampler(text.WEIGHTS),
        make_classifier(),
        DATA,
        trainer_class=RecordingTrainer,
        **ONE_STEP,
    )
    rows = text.get_first_epoch_rows()[: text.BATCH_SIZE]
    batch = text.pad_batch([DATA[row] for row in rows])
    losses = F.cross_entropy(make_classifier()(**batch).logits, batch["labels"], reduction="none")
    assert results[0].training_loss == pytest.approx(losses.numpy(force=True) @ text.WEIGHTS[rows] / 8, 1e-5)
