"""`ContrastiveBatches` in the sentence-transformers trainer."""

import copy
import pickle

import datasets
import numpy as np
import pytest
import sentence_transformers
import torch
from sentence_transformers.base.sampler import NoDuplicatesBatchSampler

from training import pairs, toy
from typicality import InputError
from typicality.torch.sentence_transformers import ContrastiveBatches

STOCK_TRAINER = sentence_transformers.SentenceTransformerTrainer
ARGUMENTS = {"batch_size": pairs.BATCH_SIZE, "drop_last": False}


def fit(directory, **options):
    dataset = pairs.make_dataset()
    return pairs.fit(directory, dataset, ContrastiveBatches(dataset, pairs.INDEX), **options)


def test_stock_trainer_gets_each_row_once_per_epoch_in_related_batches_without_duplicates(tmp_path):
    _, batches = fit(tmp_path, trainer_class=STOCK_TRAINER)
    assert batches[:10] != batches[10:]
    for epoch in (batches[:10], batches[10:]):
        assert sorted(anchor for batch in epoch for anchor, _ in batch) == list(range(pairs.ROW_COUNT))
    for batch in batches:
        texts = [text for pair in batch for text in set(pair)]
        assert len(set(texts)) == len(texts)


def test_batches_hold_neighbours():
    dataset = pairs.make_dataset().remove_columns("positive")
    batches = list(ContrastiveBatches(dataset, pairs.INDEX)(dataset, **ARGUMENTS))
    has_nearest = [pairs.INDEX.neighbours[row, 0] in batch for batch in batches for row in batch]
    assert np.mean(has_nearest) > 0.5  # 5 / 59 for shuffling


def test_values_that_are_not_text_are_separated_and_labels_are_not():
    dataset = datasets.Dataset.from_dict({"pixels": [[row % 12, 0] for row in range(60)], "label": [1] * 60})
    batches = ContrastiveBatches(dataset, pairs.INDEX)(dataset, valid_label_columns=["label"], **ARGUMENTS)
    assert [len({row % 12 for row in batch}) for batch in batches] == [pairs.BATCH_SIZE] * 10


@pytest.mark.parametrize("bf16", [False, True])
def test_parameters_equal_the_stock_trainer_on_the_same_batches(tmp_path, bf16):
    trainer, batches = fit(tmp_path, num_train_epochs=1, bf16=bf16)
    rows = [[anchor for anchor, _ in batch] for batch in batches]
    options = {"num_train_epochs": 1, "bf16": bf16}
    stock, _ = pairs.fit(tmp_path, pairs.make_dataset(), lambda *_, **__: rows, STOCK_TRAINER, **options)
    assert torch.equal(toy.flatten_parameters(trainer.model), toy.flatten_parameters(stock.model))
    assert not torch.equal(toy.flatten_parameters(stock.model), toy.flatten_parameters(pairs.make_model()))


def test_trainer_supplies_the_seed_and_drop_last_and_logs_the_metrics(tmp_path):
    options = {"per_device_train_batch_size": 7, "dataloader_drop_last": True, "logging_steps": 4}
    trainer, batches = fit(tmp_path, seed=1, **options)
    assert [len(batch) for batch in batches] == [7] * 16
    assert batches != fit(tmp_path, seed=2, **options)[1]
    metrics = trainer.args.batch_sampler.samplers[""].get_metrics()
    assert metrics and {f"sampler/{name}" for name in metrics} < trainer.state.log_history[0].keys()


def test_checkpoint_resumes_within_an_epoch_and_holds_no_data(tmp_path):
    _, batches = fit(tmp_path, save_strategy="steps", save_steps=13)
    assert fit(tmp_path, resume=str(tmp_path / "checkpoint-13"))[1] == batches[13:]
    saved = torch.load(tmp_path / "checkpoint-13" / "training_args.bin", weights_only=False).batch_sampler
    assert len(pickle.dumps(saved)) < 300
    with pytest.raises(InputError, match="create it again"):
        saved(pairs.make_dataset(), **ARGUMENTS)


def test_dataset_dict_trains_and_other_datasets_get_no_duplicates(tmp_path):
    dataset = datasets.DatasetDict(indexed=pairs.make_dataset(), other=pairs.make_dataset().take(12))
    batch_sampler = copy.deepcopy(ContrastiveBatches(dataset, {"indexed": pairs.INDEX}))
    trainer, batches = pairs.fit(tmp_path, dataset, batch_sampler, num_train_epochs=1, logging_steps=4)
    assert len(batches) == 12
    assert any(name.startswith("sampler/indexed/") for name in trainer.state.log_history[0])
    evaluation_loader = trainer.get_eval_dataloader(pairs.make_dataset())
    assert isinstance(evaluation_loader.batch_sampler, NoDuplicatesBatchSampler)


def test_mismatched_dataset_raises_or_warns():
    dataset = pairs.make_dataset()
    with pytest.raises(InputError, match="has 50 rows and the index has 60"):
        ContrastiveBatches(dataset.take(50), pairs.INDEX)
    with pytest.raises(InputError, match="for a DatasetDict a dict"):
        ContrastiveBatches(datasets.DatasetDict(train=dataset), pairs.INDEX)
    with pytest.warns(UserWarning, match="not the one passed to ContrastiveBatches"):
        ContrastiveBatches(dataset, pairs.INDEX)(dataset.shuffle(), **ARGUMENTS)
