"""One small fine-tuning task per trainer. `make_trainer` returns the stock trainer if `sampler` is None."""

import argparse
import tempfile
from functools import cache, partial
from pathlib import Path

import datasets
import huggingface_hub
import numpy as np
import sentence_transformers
import tokenizers
import torch
import transformers
import trl
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from sentence_transformers.sentence_transformer.modules import StaticEmbedding

import typicality
from typicality.torch.sentence_transformers import ContrastiveBatches, SentenceTransformerTrainer
from typicality.torch.transformers import Trainer
from typicality.torch.trl import SFTTrainer

PRETRAINED_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
COMMON_ARGUMENTS = {
    "num_train_epochs": 1,
    "warmup_steps": 0.1,
    "save_strategy": "no",
    "use_cpu": True,
    "disable_tqdm": True,
    "per_device_eval_batch_size": 16,
}


def parse_arguments(description, **integer_options):
    """Parse the command line, and configure the libraries for one thread and no output."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="a directory with NAME_train.parquet and NAME_test.parquet")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    for name, default in integer_options.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY = True
    return parser.parse_args()


@cache
def get_scratch_directory():
    return tempfile.TemporaryDirectory()


def train_tokenizer(dataset, vocabulary_size):
    """Return a byte-pair tokenizer that is trained on every column of `dataset`."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    options = {"special_tokens": ["<pad>", "<unk>", "<end>"], "show_progress": False}
    texts = (text for row in dataset for text in row.values())
    tokenizer.train_from_iterator(
        texts, tokenizers.trainers.BpeTrainer(vocab_size=vocabulary_size, **options)
    )
    return tokenizer


class Task:
    """A dataset's splits. With `row_count`, the training split is a random sample of that size."""

    def __init__(self, directory, row_count=None):
        self.train, self.test = (
            datasets.Dataset.from_parquet(
                str(directory / f"{self.name}_{split}.parquet"),
                cache_dir=get_scratch_directory().name,
                keep_in_memory=True,
            )
            for split in ("train", "test")
        )
        if row_count is not None:
            self.train = self.train.shuffle(seed=0).take(row_count).flatten_indices()
        self.prepare_data()

    def build_index(self, **options):
        options = self.build_options | {"embedding": "none", "store": get_scratch_directory().name} | options
        self.index = typicality.build(self.train.select_columns(self.indexed_columns), **options)

    def make_trainer(self, sampler, seed=0, **options):
        transformers.set_seed(seed)
        options |= {"output_dir": get_scratch_directory().name, "seed": seed}
        trainer = self.create_trainer(sampler, COMMON_ARGUMENTS | options)
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer


class MeanPoolingClassifier(torch.nn.Module):
    """The first layer of MiniLM, with frozen word embeddings. It was pretrained with mean pooling."""

    def __init__(self, class_count):
        super().__init__()
        no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        self.encoder = transformers.AutoModel.from_pretrained(
            PRETRAINED_MODEL, num_hidden_layers=1, add_pooling_layer=False, **no_dropout
        )
        self.encoder.get_input_embeddings().requires_grad_(False)
        self.head = torch.nn.Linear(self.encoder.config.hidden_size, class_count)

    def forward(self, input_ids, attention_mask, labels):
        hidden = self.encoder(input_ids, attention_mask).last_hidden_state
        mask = attention_mask[..., None]
        logits = self.head((hidden * mask).sum(1) / mask.sum(1))
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


class Banking77(Task):
    """Intent classification with `MeanPoolingClassifier`."""

    name = "banking77"
    indexed_columns = ("text", "label")
    build_options = {"labels": "label"}  # noqa: RUF012

    def prepare_data(self):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED_MODEL)
        self.classes = sorted(set(self.train["label"]) | set(self.test["label"]))
        self.train, self.test = (
            split.map(
                lambda rows: {
                    **self.tokenizer(rows["text"]),
                    "labels": np.searchsorted(self.classes, rows["label"]),
                },
                batched=True,
            )
            for split in (self.train, self.test)
        )

    def create_trainer(self, sampler, options):
        model = MeanPoolingClassifier(len(self.classes))
        args = transformers.TrainingArguments(per_device_train_batch_size=32, learning_rate=0.002, **options)
        dataset = self.train.remove_columns("label")
        arguments = {"train_dataset": dataset, "processing_class": self.tokenizer}
        if sampler is None:
            return transformers.Trainer(model, args, **arguments)
        return Trainer(model, args, sampler=partial(sampler, self.index), **arguments)

    def evaluate(self, trainer):
        trainer.args.train_sampling_strategy = "random"  # predict would otherwise reorder the rows
        dataset = self.test.remove_columns("label")
        result = trainer.predict(dataset.select(np.argsort([len(ids) for ids in dataset["input_ids"]])))
        error = (result.predictions.argmax(1) != result.label_ids).mean()
        return {"test loss": result.metrics["test_loss"], "test error": error}


class GSM8K(Task):
    """A one-layer Llama of width 64 with a vocabulary of 1,024, trained from scratch on the completions."""

    name = "gsm8k"
    indexed_columns = ("prompt",)
    build_options = {"encoder": "tfidf"}  # noqa: RUF012

    def prepare_data(self):
        self.tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=train_tokenizer(self.train, 1024), pad_token="<pad>", eos_token="<end>"
        )
        # Tokenized once for all arms. The trainers still mask, truncate, filter and pack.
        self.train, self.test = (split.map(self.tokenize_row) for split in (self.train, self.test))

    def tokenize_row(self, row):
        prompt, completion = self.tokenizer([row["prompt"], f"{row['completion']}<end>"])["input_ids"]
        return {
            "input_ids": prompt + completion,
            "completion_mask": [0] * len(prompt) + [1] * len(completion),
        }

    def create_trainer(self, sampler, options):
        sizes = {
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
        }
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(vocab_size=len(self.tokenizer), **sizes)
        )
        settings = {
            "max_length": 512,
            "learning_rate": 0.01,
            "bf16": False,
            "activation_checkpointing": False,
        }
        # Three packs hold about as many tokens as eight rows.
        settings["per_device_train_batch_size"] = 3 if options.get("packing") else 8
        args = trl.SFTConfig(**settings | options)
        arguments = {"train_dataset": self.train, "processing_class": self.tokenizer}
        if sampler is None:
            return trl.SFTTrainer(model, args, **arguments)
        return SFTTrainer(model, args, sampler=partial(sampler, self.index), **arguments)

    @torch.no_grad()
    def evaluate(self, trainer):
        loss_sum = target_count = error_count = 0
        for row in self.test.with_format("torch"):
            is_target = row["completion_mask"][1:].bool()
            logits = trainer.model.eval()(row["input_ids"][None]).logits[0, :-1][is_target]
            targets = row["input_ids"][1:][is_target]
            loss_sum += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
            error_count += (logits.argmax(1) != targets).sum().item()
            target_count += len(targets)
        return {"test loss": loss_sum / target_count, "test token error": error_count / target_count}


class Multi30k(Task):
    """A static embedding of width 128, trained from scratch to match English captions with German ones."""

    name = "multi30k_en_de"
    indexed_columns = ("anchor", "positive")
    build_options = {"encoder": "tfidf"}  # noqa: RUF012

    def prepare_data(self):
        self.tokenizer = train_tokenizer(self.train, 8192)

    def create_trainer(self, sampler, options):
        modules = [StaticEmbedding(self.tokenizer, embedding_dim=128)]
        model = sentence_transformers.SentenceTransformer(modules=modules, device="cpu")
        args = sentence_transformers.SentenceTransformerTrainingArguments(
            per_device_train_batch_size=64,
            learning_rate=0.2,
            batch_sampler="no_duplicates" if sampler is None else ContrastiveBatches(self.train, self.index),
            **options,
        )
        trainer_class = (
            SentenceTransformerTrainer if sampler else sentence_transformers.SentenceTransformerTrainer
        )
        return trainer_class(model, args, train_dataset=self.train, loss=MultipleNegativesRankingLoss(model))

    def evaluate(self, trainer):
        vectors = (trainer.model.encode(list(self.test[column])) for column in self.indexed_columns)
        similarities = trainer.model.similarity(*vectors)
        ranks = (similarities >= similarities.diag()[:, None]).sum(dim=1)
        return {
            "test 1 - MRR": 1 - (1 / ranks).mean().item(),
            "test error": (ranks > 1).float().mean().item(),
        }


TASKS = {task.name: task for task in (Banking77, GSM8K, Multi30k)}
