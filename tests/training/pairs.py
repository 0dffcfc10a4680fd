"""Pairs of texts with duplicates, and a sentence-transformers trainer that records its batches."""

import datasets
import numpy as np
import sentence_transformers
import tokenizers
import torch
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from sentence_transformers.sentence_transformer.modules import StaticEmbedding

from samplers.factories import make_index
from typicality import Index
from typicality.torch.sentence_transformers import SentenceTransformerTrainer

ROW_COUNT = 60
BATCH_SIZE = 6
_index = make_index(ROW_COUNT)
INDEX = Index(
    "pairs", _index.arrays | {"distances": np.ones(_index.neighbours.shape, np.float32)}, _index.info
)


def make_dataset():
    """Return pairs whose positives repeat each other and the anchors. The index knows neither column."""
    anchors = [f"w{row}" for row in range(ROW_COUNT)]
    return datasets.Dataset.from_dict({"anchor": anchors, "positive": anchors[1:21] * 3})


def make_model():
    vocabulary = {f"w{token}": token for token in range(ROW_COUNT)}
    torch.manual_seed(0)
    embedding = StaticEmbedding(
        tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "w0")), embedding_dim=8
    )
    return sentence_transformers.SentenceTransformer(modules=[embedding], device="cpu")


def fit(directory, dataset, batch_sampler, trainer_class=SentenceTransformerTrainer, resume=None, **options):
    """Return the trainer after training, and each batch as a list of (anchor, positive) tokens."""
    batches = []

    class RecordingLoss(MultipleNegativesRankingLoss):
        def forward(self, features, labels):
            batches.append(list(zip(*(column["input_ids"].tolist() for column in features), strict=True)))
            return super().forward(features, labels)

    settings = {"per_device_train_batch_size": BATCH_SIZE, "num_train_epochs": 2, "learning_rate": 0.1}
    settings |= {"save_strategy": "no", "use_cpu": True, "disable_tqdm": True, "batch_sampler": batch_sampler}
    args = sentence_transformers.SentenceTransformerTrainingArguments(str(directory), **settings | options)
    model = make_model()
    trainer = trainer_class(model, args, train_dataset=dataset, loss=RecordingLoss(model))
    trainer.train(resume)
    return trainer, batches
