"""Each train() starts from a reset sampler, seeded by TrainingArguments unless it has its own seed."""

import json

import pytest
import torch
import transformers

from training import text, toy
from training.jobs.with_trainer import fit
from typicality import AdaptiveSampler, StratifiedSampler
from typicality.torch.transformers import Trainer


def get_batches(output_directory, sampler_seed=(), **options):
    sampler = StratifiedSampler(text.INDEX, text.BATCH_SIZE, *sampler_seed)
    return fit(output_directory, sampler, max_steps=2, **options)["batches"]


def test_training_arguments_seed_a_sampler_without_a_seed(tmp_path):
    expected = get_batches(tmp_path, [5])
    assert get_batches(tmp_path, seed=5) == expected
    assert get_batches(tmp_path, seed=6, data_seed=5) == expected
    assert get_batches(tmp_path, seed=6) != expected
    assert get_batches(tmp_path, [5], seed=6, data_seed=7) == expected


@pytest.mark.parametrize("max_steps", [9, 14])
def test_second_train_call_repeats_the_first(tmp_path, max_steps):
    options = {"per_device_train_batch_size": text.BATCH_SIZE, "save_strategy": "no", "use_cpu": True}
    trainer = Trainer(
        model_init=text.make_language_model,
        args=transformers.TrainingArguments(tmp_path, max_steps=max_steps, learning_rate=0.01, **options),
        train_dataset=text.WORD_DATA,
        data_collator=text.pad_batch,
        sampler=AdaptiveSampler(text.INDEX, text.BATCH_SIZE, steps=max_steps, delay=2),
    )
    trainer.train()
    expected = toy.flatten_parameters(trainer.model)
    trainer.train()
    assert torch.equal(toy.flatten_parameters(trainer.model), expected)


def test_version_1_checkpoint_resumes_with_its_own_seed(tmp_path):
    sampler = StratifiedSampler(text.INDEX, text.BATCH_SIZE, seed=0)
    expected = fit(tmp_path, sampler, seed=42, save_strategy="steps", save_steps=1)["batches"]
    state = {"sampler": "StratifiedSampler", "index": text.INDEX.digest, "batch_size": 8, "seed": 0}
    state |= {"drop_last": False, "allocation": "proportional", "epoch": 0, "step": 2}
    (tmp_path / "checkpoint-1" / "typicality.json").write_text(json.dumps(state))
    sampler = StratifiedSampler(text.INDEX, text.BATCH_SIZE)
    assert fit(tmp_path, sampler, seed=42, resume=str(tmp_path / "checkpoint-1"))["batches"] == expected[2:]
