"""Shared by the text examples: scikit-learn's digits as words, one per dark pixel, and their tokenizer."""

import tokenizers
from sklearn.datasets import load_digits

pixels, LABELS = load_digits(return_X_y=True)
TRAIN = slice(1500)
HELD_OUT = slice(1500, None)


def describe_digits(prefix):
    """Return one text per digit, such as "a3 a10 a11" for the prefix "a"."""
    return [" ".join(f"{prefix}{pixel}" for pixel in (image > 8).nonzero()[0]) for image in pixels]


def make_tokenizer():
    words = ["<pad>", "<end>", "=", *"0123456789", *(f"{p}{pixel}" for p in "ab" for pixel in range(64))]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "<pad>")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return tokenizer
