"""TRL's SFTTrainer in a single process, against the stock trainer and per-row gradients."""

import numpy as np
import peft
import pytest
import torch

from training import sft, text, toy
from typicality import AdaptiveSampler, InputError, StratifiedSampler, UniformSampler
from typicality.torch import Rows
from typicality.torch.transformers.layout import Segment
from typicality.torch.trl.packing import pack_segments

INITIAL = toy.flatten_parameters(text.make_language_model())
UNIT_WEIGHTS = np.ones(text.ROW_COUNT)
PACKED = {"packing": True, "per_device_train_batch_size": 3}
LAYOUTS = {
    "padded": {},
    "padding-free": {"padding_free": True},
    "packed": PACKED,
    "packed, padding-free": PACKED | {"padding_free": True},
}
VARIANTS = {
    "chat": {"kind": "chat", "assistant_only_loss": True},
    "packed chat": {"kind": "chat", **PACKED},
    "packed text, truncated": {"kind": "text", "max_length": 7, **PACKED},
    "packed text, split": {"kind": "text", "max_length": 7, "packing_strategy": "bfd_split", **PACKED},
    "dft": {"loss_type": "dft", **PACKED},
    "filtered": {"max_length": 4},
    "grouped": {"train_sampling_strategy": "group_by_length"},
}


def fit_weighted(directory, weights, **options):
    return sft.fit(directory, text.WeightedStratifiedSampler(weights), **options)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_unit_weights_give_the_stock_gradients_and_others_the_weighted_sum(tmp_path, layout, bf16):
    options = LAYOUTS[layout] | {"bf16": bf16, "shuffle_dataset": True}
    stock = sft.fit(tmp_path, None, **options)
    text.assert_same_update(fit_weighted(tmp_path, UNIT_WEIGHTS, **options), stock, INITIAL, bf16=bf16)
    expected = text.compute_weighted_step(text.make_language_model(), sft.make_items(), text.WEIGHTS)
    text.assert_same_update(fit_weighted(tmp_path, text.WEIGHTS, **options), expected, INITIAL, bf16=bf16)
    assert (expected - stock).norm() > 0.1 * (stock - INITIAL).norm()


@pytest.mark.parametrize("variant", VARIANTS)
def test_stock_options_keep_their_gradients(tmp_path, variant):
    options = VARIANTS[variant]
    stock = sft.fit(tmp_path, None, **options)
    text.assert_same_update(fit_weighted(tmp_path, UNIT_WEIGHTS, **options), stock, INITIAL)


def test_stratified_sampler_packs_every_row_once_within_the_budget(tmp_path):
    trainer = sft.make_trainer(tmp_path, StratifiedSampler(text.INDEX, 3), pad_to_multiple_of=None, **PACKED)
    batches = [inputs for inputs, _ in trainer.get_train_dataloader()]
    assert all(inputs["input_ids"].shape[1] <= 16 for inputs in batches)
    token_counts = [int((inputs["input_ids"] > 0).sum()) for inputs in batches]
    assert sum(token_counts) == text.LENGTHS.sum() + text.ROW_COUNT
    assert np.mean(token_counts) > 0.7 * 3 * 16 and max(token_counts) <= 3 * 16
    trainer.train()
    text.assert_same_update(toy.flatten_parameters(trainer.model), sft.fit(tmp_path, None, **PACKED), INITIAL)


def test_weights_stay_on_their_rows_after_trl_drops_some(tmp_path):
    items = sft.make_items(max_length=4)
    assert 5 < sum(set(item["labels"]) == {-100} for item in items) < 50
    expected = text.compute_weighted_step(text.make_language_model(), items, text.WEIGHTS)
    actual = fit_weighted(tmp_path, text.WEIGHTS, max_length=4, shuffle_dataset=True)
    text.assert_same_update(actual, expected, INITIAL)


def test_weights_reach_every_segment_of_a_split_row(tmp_path):
    items, weights = [], []
    for item, weight in zip(sft.make_items(), text.WEIGHTS, strict=True):
        for start in range(0, len(item["input_ids"]) - 1, 5):
            items.append({name: values[start : start + 5] for name, values in item.items()})
            weights.append(weight)
    expected = text.compute_weighted_step(text.make_language_model(), items, weights)
    actual = fit_weighted(tmp_path, text.WEIGHTS, max_length=5, packing_strategy="wrapped", **PACKED)
    text.assert_same_update(actual, expected, INITIAL)


def test_lora_with_packing_gets_the_weighted_sum_of_row_gradients(tmp_path):
    def make_trainer():
        arguments = {"peft_config": peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)}
        sampler = text.WeightedStratifiedSampler(text.WEIGHTS)
        return sft.make_trainer(tmp_path, sampler, arguments=arguments, **PACKED)

    trainer = make_trainer()
    initial = toy.flatten_parameters(trainer.model)
    trainer.train()
    expected = text.compute_weighted_step(make_trainer().model, sft.make_items(), text.WEIGHTS)
    text.assert_same_update(toy.flatten_parameters(trainer.model), expected, initial)


def test_router_loss_keeps_its_gradient(tmp_path):
    options = {"per_device_train_batch_size": text.ROW_COUNT, "router_aux_loss_coef": 1.0}
    expected, actual = (
        sft.fit(tmp_path, sampler, model=text.make_mixture_of_experts(), **options)
        for sampler in (None, text.WeightedStratifiedSampler(UNIT_WEIGHTS, text.ROW_COUNT))
    )
    text.assert_same_update(actual, expected, toy.flatten_parameters(text.make_mixture_of_experts()))


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_adaptive_sampler_gets_each_row_loss_and_logs_its_metrics(tmp_path, monkeypatch, layout):
    reported = []
    compute_loss = Rows.loss

    def record_feedback(rows, losses, **options):
        reported.extend(zip(rows.indices.tolist(), losses.tolist(), strict=True))
        return compute_loss(rows, losses, **options)

    monkeypatch.setattr(Rows, "loss", record_feedback)
    sampler = AdaptiveSampler(text.INDEX, text.BATCH_SIZE)
    options = {"gradient_accumulation_steps": 1, "learning_rate": 0.0, "logging_steps": 1} | LAYOUTS[layout]
    trainer = sft.make_trainer(tmp_path, sampler, arguments={"eval_dataset": sft.make_dataset()}, **options)
    trainer.train()
    model, items = text.make_language_model(), sft.make_items()
    assert len(reported) > 40
    for row, loss in reported:
        assert loss == pytest.approx(text.compute_row_loss(model, items[row])[0].item(), rel=1e-5)
    expected_keys = {"mean_token_accuracy", *(f"sampler/{name}" for name in sampler.get_metrics())}
    assert trainer.state.log_history[0].keys() > expected_keys
    assert 2 < trainer.evaluate()["eval_loss"] < 4


def test_dataset_that_skips_preparation_is_not_packed(tmp_path):
    dataset = sft.datasets.Dataset.from_list(sft.make_items())
    options = {"packing": True, "dataset_kwargs": {"skip_prepare_dataset": True}}
    actual = fit_weighted(tmp_path, text.WEIGHTS, arguments={"train_dataset": dataset}, **options)
    expected = text.compute_weighted_step(text.make_language_model(), sft.make_items(), text.WEIGHTS)
    text.assert_same_update(actual, expected, INITIAL)


@pytest.mark.parametrize(
    ("sampler_class", "options", "message"),
    [
        (UniformSampler, PACKED, "packing=True needs a StratifiedSampler"),
        (StratifiedSampler, PACKED | {"max_length": 3, "packing_strategy": "bfd_split"}, "fit in one batch"),
        (StratifiedSampler, PACKED | {"max_length": None}, "needs a max_length"),
        (StratifiedSampler, {"max_length": 1}, "no row of train_dataset has a target"),
        (StratifiedSampler, {"arguments": {"train_dataset": sft.make_dataset().take(50)}}, "50 rows"),
        (
            StratifiedSampler,
            {"arguments": {"train_dataset": sft.make_dataset().to_iterable_dataset()}, "max_steps": 1},
            "map-style",
        ),
    ],
)
def test_unsupported_options_raise(tmp_path, sampler_class, options, message):
    with pytest.raises(InputError, match=message):
        sft.fit(tmp_path, sampler_class(text.INDEX, text.BATCH_SIZE), **options)


@pytest.mark.parametrize("seed", range(20))
def test_packs_hold_each_segment_once_and_are_at_least_half_full(seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, rng.integers(2, 66), rng.integers(1, 40))
    segments = [Segment(row, 0, length) for row, length in enumerate(lengths)]
    packs = pack_segments(segments, 64)
    assert sorted(segment for pack in packs for segment in pack) == segments
    assert all(0 < sum(segment.length for segment in pack) <= 64 for pack in packs)
    assert (len(packs) - 1) * 32 <= lengths.sum()


def test_fused_head_computes_no_logits(tmp_path):
    model = text.make_language_model()
    calls = []
    model.lm_head.register_forward_hook(lambda *_: calls.append(1))
    assert not torch.equal(fit_weighted(tmp_path, text.WEIGHTS, model=model, **PACKED), INITIAL)
    assert not calls
