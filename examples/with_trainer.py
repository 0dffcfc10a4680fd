"""The Hugging Face Trainer, on sequences of unequal length. Run: python examples/with_trainer.py

Three lines differ from the stock recipe: two imports and the sampler.
"""

import tempfile

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import typicality
from digits import HELD_OUT, TRAIN, X, Y
from typicality.torch.transformers import Trainer


def tokenize_digits(rows):
    """Encode each digit as a start token followed by one token per dark pixel."""
    return [
        {"input_ids": [1, *(2 + (X[row] > 0.5).nonzero()[:, 0]).tolist()], "labels": Y[row]} for row in rows
    ]


def pad_batch(items):
    input_ids = pad_sequence([torch.tensor(item["input_ids"]) for item in items], batch_first=True)
    return {
        "input_ids": input_ids,
        "attention_mask": input_ids > 0,
        "labels": torch.stack([item["labels"] for item in items]),
    }


if __name__ == "__main__":
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=66, num_labels=10, initializer_range=0.1, **sizes)
    with tempfile.TemporaryDirectory() as output_directory:
        args = transformers.TrainingArguments(
            output_directory,
            num_train_epochs=5,
            per_device_train_batch_size=50,
            train_sampling_strategy="group_by_length",
            learning_rate=0.01,
            dataloader_pin_memory=torch.cuda.is_available(),
        )
        trainer = Trainer(
            model=transformers.BertForSequenceClassification(config),
            args=args,
            train_dataset=tokenize_digits(TRAIN),
            data_collator=pad_batch,
            sampler=typicality.AdaptiveSampler(typicality.build(X[TRAIN], Y[TRAIN]), 50 * args.world_size),
        )
        trainer.train()
        logits, labels, _ = trainer.predict(tokenize_digits(HELD_OUT))
    print(f"held-out accuracy {(logits.argmax(axis=1) == labels).mean():.3f}")
