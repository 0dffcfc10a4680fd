"""sentence-transformers, with in-batch negatives. Run: python examples/with_sentence_transformers.py

Three lines differ from the stock recipe: two imports and the batch sampler.
"""

import tempfile

import datasets
import torch
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from sentence_transformers.sentence_transformer.modules import StaticEmbedding

import typicality
from digit_texts import HELD_OUT, TRAIN, describe_digits, make_tokenizer
from typicality.torch.sentence_transformers import ContrastiveBatches, SentenceTransformerTrainer

if __name__ == "__main__":
    anchors, positives = describe_digits("a"), describe_digits("b")  # the same images in two vocabularies
    dataset = datasets.Dataset.from_dict({"anchor": anchors[TRAIN], "positive": positives[TRAIN]})
    torch.manual_seed(0)
    model = SentenceTransformer(modules=[StaticEmbedding(make_tokenizer(), embedding_dim=32)], device="cpu")
    with tempfile.TemporaryDirectory() as output_directory:
        args = SentenceTransformerTrainingArguments(
            output_directory,
            num_train_epochs=2,
            per_device_train_batch_size=50,
            learning_rate=0.2,
            save_strategy="no",
            use_cpu=True,
            batch_sampler=ContrastiveBatches(dataset, typicality.build(anchors[TRAIN], encoder="tfidf")),
        )
        loss = MultipleNegativesRankingLoss(model)
        SentenceTransformerTrainer(model, args, train_dataset=dataset, loss=loss).train()
    similarities = model.similarity(model.encode(anchors[HELD_OUT]), model.encode(positives[HELD_OUT]))
    is_retrieved = similarities.argmax(dim=1) == torch.arange(len(similarities))
    print(f"held-out retrieval accuracy {is_retrieved.float().mean():.3f}")
