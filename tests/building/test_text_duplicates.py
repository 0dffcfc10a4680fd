"""Texts are duplicates by their whole content, whatever the encoder makes of them."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

import typicality
from typicality.index.duplicates import TAIL_BYTES
from typicality_service.kernels.cpu.minhash import compute_text_signatures

RNG = np.random.default_rng(0)
WORDS = np.array(["".join(letters) for letters in RNG.choice(list("abcdefghijklmnopqrstuvwxyz"), (400, 5))])
TEXTS = [" ".join(RNG.choice(WORDS, 30)) for _ in range(120)]


def encode_start(texts):
    """An encoder that reads only the first 20 characters."""
    return np.array([[ord(character) for character in text[:20].ljust(20)] for text in texts], float)


def list_groups(groups):
    return sorted(group.tolist() for group in groups)


def test_signatures_estimate_the_jaccard_index_of_shingles():
    def count_shingles(text):
        return Counter(f" {text} "[start : start + 4] for start in range(len(text) - 1))

    edited = [text[: 60 + row] + TEXTS[row - 1][60 + row :] for row, text in enumerate(TEXTS)]
    counts = zip(map(count_shingles, TEXTS), map(count_shingles, edited), strict=True)
    expected = np.array([(first & second).total() / (first | second).total() for first, second in counts])
    actual = (compute_text_signatures(TEXTS) == compute_text_signatures(edited))[:, :-TAIL_BYTES].mean(axis=1)
    assert abs((actual - expected).mean()) < 0.015
    assert (actual - expected).std() < 0.06


@pytest.mark.parametrize("has_other_columns", [False, True])
def test_common_prefix_does_not_make_duplicates(has_other_columns):
    prefix = " ".join(TEXTS[100:110])
    texts = [*TEXTS[:40], *(f"{prefix} {text}" for text in TEXTS[40:60]), f"{prefix} {TEXTS[45]}"]
    table = pd.DataFrame({"text": texts})
    if has_other_columns:
        table["length"] = table["text"].str.len() * 0.5
    index = typicality.build(table, text="text", encoder=encode_start, embedding="none")
    assert list_groups(index.near_duplicates()) == [[45, 60]]
    assert list_groups(typicality.audit_index(index).duplicate_groups) == [[45, 60]]


def test_edited_texts_are_duplicates_and_leak():
    index = typicality.build([*TEXTS[:100], f"Re: {TEXTS[3].upper()}"], encoder="tfidf", embedding="none")
    test_texts = [TEXTS[110], TEXTS[7][6:], " ".join(reversed(TEXTS[8].split()))]
    report = typicality.audit_index(index, test_texts)
    assert list_groups(report.duplicate_groups) == [[3, 100]]
    assert (report.leakage.test_rows.tolist(), report.leakage.train_rows.tolist()) == ([1], [7])

    extended = typicality.extend(index, test_texts)
    assert list_groups(typicality.audit_index(extended).duplicate_groups) == [[3, 100], [7, 102]]
    assert list_groups(typicality.audit_index(extended.subset([102, 5, 7])).duplicate_groups) == [[0, 2]]
