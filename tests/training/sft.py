"""The sequences of `text` as TRL's dataset formats, and a function that trains on them."""

import os

import datasets
import tokenizers
import transformers
import trl
from huggingface_hub import constants

from training import text, toy
from typicality.torch.trl import SFTTrainer

constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL's constructor would send a request
WORDS = ["<pad>", *(f"w{token}" for token in range(1, text.VOCABULARY_SIZE))]
END_TOKEN = WORDS[-1]
CHAT_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'assistant' %}{% generation %}{{ m.content }} {{ eos_token }}"
    "{% endgeneration %}{% else %}{{ m.content }} {% endif %}{% endfor %}"
)
# The end token occurs only at the end of a row.
SEQUENCES = [[min(token, text.VOCABULARY_SIZE - 2) for token in tokens] for tokens in text.TEXTS]


def make_tokenizer():
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "<pad>")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token=END_TOKEN, chat_template=CHAT_TEMPLATE
    )


def make_dataset(kind="completion"):
    """Return the rows as "completion", "chat" or "text". The first half of a row is its prompt."""
    rows = []
    for tokens in SEQUENCES:
        words = [WORDS[token] for token in tokens]
        prompt, completion = " ".join(words[: len(words) // 2]), " ".join(words[len(words) // 2 :])
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": completion}]
        formats = {
            "completion": {"prompt": prompt, "completion": f" {completion} "},
            "chat": {"messages": messages},
            "text": {"text": f"{prompt} {completion} "},
        }
        rows.append(formats[kind])
    return datasets.Dataset.from_list(rows)


def make_items(max_length=None):
    """Return the tokens and labels of the "completion" rows, computed without TRL."""
    items = []
    for tokens in SEQUENCES:
        input_ids = [*tokens, len(WORDS) - 1]
        labels = [-100] * (len(tokens) // 2) + input_ids[len(tokens) // 2 :]
        items.append({"input_ids": input_ids[:max_length], "labels": labels[:max_length]})
    return items


def make_trainer(directory, sampler, kind="completion", model=None, arguments=(), **options):
    """Return a trainer, which is the stock one if `sampler` is None. An epoch is one optimizer step."""
    settings = {
        "per_device_train_batch_size": text.BATCH_SIZE // int(os.environ.get("WORLD_SIZE", 1)),
        "gradient_accumulation_steps": text.ROW_COUNT,
        "max_length": 16,
        "pad_to_multiple_of": 8,
    }
    settings |= {"optim": "sgd", "learning_rate": 0.5, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    settings |= {"num_train_epochs": 1, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
    args = trl.SFTConfig(directory, **settings | {"bf16": False} | options)
    arguments = {"train_dataset": make_dataset(kind), "processing_class": make_tokenizer(), **dict(arguments)}
    model = model or text.make_language_model()
    if sampler is None:
        return trl.SFTTrainer(model, args, **arguments)
    return SFTTrainer(model, args, sampler=sampler, **arguments)


def fit(*args, resume=None, **options):
    trainer = make_trainer(*args, **options)
    trainer.train(resume)
    return toy.flatten_parameters(trainer.model)
