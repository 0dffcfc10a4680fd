"""BERT's tokenization, cached by word, because `Tokenizer.encode` holds the GIL and most words repeat.

`Tokenizer.encode_batch` would start a thread pool that warns and stops in a forked DataLoader worker.
"""

from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

MAX_CACHED_WORDS = 2**16
MAX_CACHED_CHARACTERS = 32  # of a word; in a script without spaces, a whole text is one word


class WordTokenizer:
    """A tokenizer whose tokens never span a space, and which adds one special token at each end."""

    def __init__(self, path: Path, max_tokens: int) -> None:
        from tokenizers import Tokenizer

        self._tokenizer = Tokenizer.from_file(str(path))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._first_id, self._last_id = self._tokenizer.encode("").ids
        self._max_tokens = max_tokens
        self._tokenize_cached_word = lru_cache(MAX_CACHED_WORDS)(self._tokenize_word)

    def tokenize_text(self, text: str) -> list[int]:
        """Return at most `max_tokens` ids, including the special tokens. Later words are not tokenized."""
        ids = chain.from_iterable(
            self._tokenize_word(word)
            if len(word) > MAX_CACHED_CHARACTERS
            else self._tokenize_cached_word(word)
            for word in text.split(" ")
        )
        return [self._first_id, *islice(ids, self._max_tokens - 2), self._last_id]

    def _tokenize_word(self, word: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(word, add_special_tokens=False).ids
        return ids
