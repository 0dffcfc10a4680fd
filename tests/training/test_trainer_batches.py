"""The Trainer's options that shape batches or runs: lengths, flattening, budgets, PEFT, search and logs."""

from functools import partial

import datasets
import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

from training import text, toy
from training.jobs.with_trainer import fit
from typicality import AdaptiveSampler, InputError, StratifiedSampler
from typicality.torch import Rows
from typicality.torch.transformers import Trainer

CLASS_DATA = [{"input_ids": tokens, "labels": tokens[0] % 3} for tokens in text.TEXTS]
BUDGET = {"batch_size": 16, "lengths": text.LENGTHS, "max_tokens": 40}
WHOLE_EPOCH = {"gradient_accumulation_steps": text.ROW_COUNT}  # one optimizer step
INITIAL = toy.flatten_parameters(text.make_language_model())
FLATTEN = transformers.DataCollatorWithFlattening()


def make_classifier():
    return text.make_bert(transformers.BertForSequenceClassification, num_labels=3)


def make_lora_model():
    config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(text.make_language_model(), config)


def make_trainer(directory, sampler, **options):
    settings = {"per_device_train_batch_size": text.BATCH_SIZE, "num_train_epochs": 1, "save_strategy": "no"}
    args = transformers.TrainingArguments(directory, use_cpu=True, disable_tqdm=True, **settings | options)
    data = {"train_dataset": CLASS_DATA, "eval_dataset": CLASS_DATA[:8], "data_collator": text.pad_batch}
    return Trainer(model_init=make_classifier, args=args, sampler=sampler, **data)


@pytest.mark.parametrize("sampler_class", [StratifiedSampler, AdaptiveSampler])
@pytest.mark.parametrize("strategy", ["group_by_length", "batch_rebalance"])
def test_length_strategy_gives_the_batches_of_a_sampler_with_lengths(tmp_path, sampler_class, strategy):
    make_sampler = partial(sampler_class, text.INDEX, text.BATCH_SIZE)
    expected = fit(tmp_path, make_sampler(lengths=text.LENGTHS))["batches"]
    assert fit(tmp_path, make_sampler(), train_sampling_strategy=strategy)["batches"] == expected


def test_group_by_length_prefers_the_length_column(tmp_path):
    lengths = text.LENGTHS[::-1]
    data = datasets.Dataset.from_list(text.WORD_DATA).add_column("length", lengths.tolist())
    make_sampler = partial(StratifiedSampler, text.INDEX, text.BATCH_SIZE)
    actual = fit(tmp_path, make_sampler(), data=data, train_sampling_strategy="group_by_length")
    assert actual["batches"] == fit(tmp_path, make_sampler(lengths=lengths))["batches"]


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("collate", [text.pad_batch, FLATTEN], ids=["padded", "flattened"])
def test_unit_weights_give_the_stock_gradients_and_others_the_weighted_sum(tmp_path, collate, bf16):
    def train(sampler):
        return fit(tmp_path, sampler, collate=collate, bf16=bf16, **WHOLE_EPOCH)["parameters"]

    stock = train(None)
    text.assert_same_update(train(text.WeightedSampler()), stock, INITIAL, bf16=bf16)
    expected = text.compute_weighted_step(text.make_language_model(), text.WORD_DATA, text.WEIGHTS)
    text.assert_same_update(train(text.WeightedSampler(text.WEIGHTS)), expected, INITIAL, bf16=bf16)
    assert (expected - stock).norm() > 0.2 * (stock - INITIAL).norm()


def test_flattened_mean_cross_entropy_has_a_weighted_divisor(tmp_path):
    def compute_loss(outputs, labels, **_):
        return F.cross_entropy(outputs.logits[0, :-1], labels[0, 1:])

    options = {"compute_loss_func": compute_loss, "gradient_accumulation_steps": 1, "max_steps": 1}
    actual = fit(tmp_path, text.WeightedSampler(text.WEIGHTS), collate=FLATTEN, **options)["parameters"]
    rows = text.get_first_epoch_rows()[: text.BATCH_SIZE]
    items = [text.WORD_DATA[row] for row in rows]
    mean = text.compute_weighted_step(text.make_language_model(), items, text.WEIGHTS[rows])
    text.assert_same_update(actual, INITIAL + (mean - INITIAL) * text.WEIGHTS[rows].mean(), INITIAL)


def test_loss_that_couples_flattened_rows_raises(tmp_path):
    def compute_loss(outputs, labels, **_):
        return outputs.logits.logsumexp(1).mean()

    with pytest.raises(InputError, match="depends on other rows"):
        fit(tmp_path, text.WeightedSampler(), collate=FLATTEN, compute_loss_func=compute_loss)


@pytest.mark.parametrize("weights", [None, text.WEIGHTS], ids=["stratified", "weighted"])
@pytest.mark.parametrize("collate", [text.pad_batch, FLATTEN], ids=["padded", "flattened"])
def test_token_budget_is_kept_and_weights_every_token(tmp_path, weights, collate):
    if weights is None:
        sampler, weights = StratifiedSampler(text.INDEX, **BUDGET), np.ones(text.ROW_COUNT)
    else:
        sampler = text.WeightedStratifiedSampler(weights, **BUDGET)
    result = fit(tmp_path, sampler, collate=collate, **WHOLE_EPOCH)
    assert max(np.size(batch) for batch in result["batches"]) <= BUDGET["max_tokens"]
    expected = text.compute_weighted_step(text.make_language_model(), text.WORD_DATA, weights)
    text.assert_same_update(result["parameters"], expected, INITIAL)


def compute_summed_loss(outputs, labels, num_items_in_batch):
    return F.cross_entropy(outputs.logits, labels, reduction="sum") / num_items_in_batch


@pytest.mark.parametrize("weights", [None, text.WEIGHTS], ids=["stratified", "weighted"])
@pytest.mark.parametrize("compute_loss", [None, compute_summed_loss])
def test_token_budget_weights_a_row_equally_in_a_small_and_a_large_batch(tmp_path, weights, compute_loss):
    if weights is None:
        sampler, weights = StratifiedSampler(text.INDEX, **BUDGET), np.ones(text.ROW_COUNT)
    else:
        sampler = text.WeightedStratifiedSampler(weights, **BUDGET)
    model = make_classifier()
    model.accepts_loss_kwargs = False  # its own loss is a mean over the batch
    result = fit(tmp_path, sampler, model, CLASS_DATA, compute_loss_func=compute_loss, **WHOLE_EPOCH)
    assert len({len(batch) for batch in result["batches"]}) > 2
    model, batch = make_classifier(), text.pad_batch(CLASS_DATA)
    initial = toy.flatten_parameters(model)
    losses = F.cross_entropy(model(**batch).logits, batch["labels"], reduction="none")
    (losses * torch.tensor(weights)).mean().backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    text.assert_same_update(result["parameters"], toy.flatten_parameters(model), initial)


@pytest.mark.parametrize("collate", [text.pad_batch, FLATTEN], ids=["padded", "flattened"])
def test_lora_gets_the_weighted_sum_of_row_gradients(tmp_path, collate):
    sampler = text.WeightedSampler(text.WEIGHTS)
    actual = fit(tmp_path, sampler, make_lora_model(), collate=collate, **WHOLE_EPOCH)["parameters"]
    expected = text.compute_weighted_step(make_lora_model(), text.WORD_DATA, text.WEIGHTS)
    text.assert_same_update(actual, expected, toy.flatten_parameters(make_lora_model()))


def test_hyperparameter_search_varies_the_batch_size_of_a_sampler_function(tmp_path):
    make_sampler = partial(AdaptiveSampler, text.INDEX)
    trainer = make_trainer(tmp_path, make_sampler, learning_rate=0.01)
    batch_sizes = [4, 14]
    losses = []
    trainer.hyperparameter_search(
        lambda trial: {"per_device_train_batch_size": batch_sizes[trial.number]},
        lambda metrics: losses.append(metrics["eval_loss"]) or losses[-1],
        n_trials=2,
        backend="optuna",
    )
    for batch_size, loss in zip(batch_sizes, losses, strict=True):
        options = {"per_device_train_batch_size": batch_size, "learning_rate": 0.01}
        single = make_trainer(tmp_path, make_sampler(batch_size), **options)
        single.train()
        assert single.evaluate()["eval_loss"] == loss
    assert losses[0] != losses[1]


def test_auto_find_batch_size_shrinks_the_batches_of_a_sampler_function(tmp_path):
    def limit_memory(_, __, inputs):
        if len(inputs["input_ids"]) > 6:
            raise RuntimeError("CUDA out of memory.")

    model = text.make_language_model()
    model.register_forward_pre_hook(limit_memory, with_kwargs=True)
    batches = fit(tmp_path, partial(StratifiedSampler, text.INDEX), model, auto_find_batch_size=True)[
        "batches"
    ]
    assert max(map(len, batches)) == 6
    assert sum(map(len, batches)) == text.ROW_COUNT


@pytest.mark.parametrize("options", [{"max_steps": 8}, {"num_train_epochs": 0.28}])
def test_adaptive_sampler_takes_the_length_of_a_short_run_from_the_trainer(tmp_path, options):
    def get_batches(steps=None):
        sampler = AdaptiveSampler(text.INDEX, 1, steps=steps, delay=2)
        return fit(tmp_path, sampler, per_device_train_batch_size=1, **options)["batches"]

    assert get_batches() == get_batches(steps=16) != get_batches(steps=100)


def test_resumed_run_may_be_longer_than_the_saved_one(tmp_path):
    def get_batches(steps=None, **options):
        sampler = AdaptiveSampler(text.INDEX, text.BATCH_SIZE, steps=steps, delay=2)
        return fit(tmp_path, sampler, **options)["batches"]

    get_batches(max_steps=2, save_strategy="steps", save_steps=2)
    assert get_batches(max_steps=6, resume=True) == get_batches(steps=4, max_steps=6)[4:]


# Forked workers import nothing, which makes sixteen affordable.
@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*use of fork:DeprecationWarning")
def test_sixteen_workers_run_at_the_default_delay(tmp_path):
    def get_batches(sampler, **options):
        return fit(tmp_path, sampler, per_device_train_batch_size=1, max_steps=40, **options)["batches"]

    sampler = AdaptiveSampler(text.INDEX, 1)
    workers = {"dataloader_num_workers": 16, "dataloader_multiprocessing_context": "fork"}
    actual = get_batches(sampler, dataloader_persistent_workers=True, **workers)
    assert actual == get_batches(AdaptiveSampler(text.INDEX, 1, delay=sampler.delay))


def test_classifier_reports_its_logits_and_logs_the_sampler_metrics(tmp_path, monkeypatch):
    reported = []
    compute_loss = Rows.loss

    def record_feedback(rows, losses, **options):
        reported.append((rows.indices, losses, options["logits"]))
        return compute_loss(rows, losses, **options)

    class RecordingCallback(transformers.TrainerCallback):
        def on_log(self, *_, logs, **__):
            if "loss" in logs:
                logged.append((dict(logs), sampler.get_metrics()))

    monkeypatch.setattr(Rows, "loss", record_feedback)
    logged = []
    sampler = AdaptiveSampler(text.INDEX, text.BATCH_SIZE)
    trainer = make_trainer(tmp_path, sampler, logging_steps=2)
    trainer.add_callback(RecordingCallback)
    trainer.train()
    assert (len(reported), len(logged)) == (7, 3)
    for indices, losses, logits in reported:
        labels = torch.tensor([CLASS_DATA[row]["labels"] for row in indices])
        torch.testing.assert_close(F.cross_entropy(logits, labels, reduction="none"), losses)
    for logs, metrics in logged:
        assert metrics and all(logs[f"sampler/{name}"] == value for name, value in metrics.items())
    assert not any(name.startswith("sampler") for name in trainer.evaluate())
