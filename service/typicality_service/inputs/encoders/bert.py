"""A mean-pooled BERT sentence encoder, with int8 matrix products and no padding."""

import json
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from typicality.core.types import Array
from typicality_service.inputs.encoders.revisions import download_file
from typicality_service.inputs.encoders.word_tokenizer import WordTokenizer
from typicality_service.kernels.cpu.activations import add_and_normalize, apply_gelu
from typicality_service.kernels.cpu.attention import apply_attention
from typicality_service.kernels.cpu.quantized import (
    QuantizedLinear,
    allocate_output,
    apply_linear,
    quantize_linear,
)

VERSION = 2  # of the arithmetic, whose rounding is part of a cached vector's key
BATCH_TOKENS = 192  # keeps the activations in the CPU's caches


class _Layer(NamedTuple):
    projections: QuantizedLinear  # the queries, keys and values
    attention_output: QuantizedLinear
    attention_norm: tuple[Array, Array]
    intermediate: QuantizedLinear
    output: QuantizedLinear
    output_norm: tuple[Array, Array]


class QuantizedBert:
    """Activations are scaled per token, so a text's vector does not depend on the other texts."""

    def __init__(self, repository: str, revision: str) -> None:
        from safetensors.numpy import load_file

        def get_path(name: str) -> Path:
            return download_file(repository, revision, name)

        config = json.loads(get_path("config.json").read_bytes())
        self.max_tokens: int = json.loads(get_path("sentence_bert_config.json").read_bytes())[
            "max_seq_length"
        ]
        self._tokenizer = WordTokenizer(get_path("tokenizer.json"), self.max_tokens)
        self._head_count = config["num_attention_heads"]
        width = config["hidden_size"]
        self._output_widths = [3 * width, width, config["intermediate_size"], width]
        self._epsilon = config["layer_norm_eps"]
        weights = load_file(get_path("model.safetensors"))
        self._words, positions, types = (
            weights[f"embeddings.{name}_embeddings.weight"] for name in ("word", "position", "token_type")
        )
        self._positions = positions + types[0]
        self._embedding_norm = _get_parameters(weights, "embeddings.LayerNorm")
        self._layers = [
            _quantize_layer(weights, f"encoder.layer.{index}", width // self._head_count)
            for index in range(config["num_hidden_layers"])
        ]

    def embed_texts(self, texts: list[str]) -> tuple[Array, Array]:
        """Return one vector per text, and each text's number of tokens after truncation."""
        tokens = list(map(self._tokenizer.tokenize_text, texts))
        lengths = np.array([len(row) for row in tokens])
        order = np.argsort(lengths, kind="stable")
        boundaries = np.flatnonzero(np.diff(np.cumsum(lengths[order]) // BATCH_TOKENS)) + 1
        outputs = [allocate_output(BATCH_TOKENS + self.max_tokens, width) for width in self._output_widths]
        vectors = [
            self._embed_tokens([tokens[row] for row in rows], outputs) for rows in np.split(order, boundaries)
        ]
        return np.concatenate(vectors)[np.argsort(order)], lengths

    def _embed_tokens(self, tokens: list[list[int]], outputs: list[Array]) -> Array:
        """Run the model on the concatenation of the texts. Only attention needs their boundaries."""
        offsets = np.cumsum([0, *map(len, tokens)])
        hidden = self._words[np.concatenate(tokens)]
        positions = np.concatenate([self._positions[: len(row)] for row in tokens])
        add_and_normalize(hidden, positions, *self._embedding_norm, self._epsilon)
        attended = np.empty_like(hidden)
        heads = attended.reshape(len(hidden), self._head_count, -1)
        for layer in self._layers:
            projections = apply_linear(hidden, layer.projections, outputs[0])
            apply_attention(projections.reshape(len(hidden), 3, *heads.shape[1:]), offsets, heads)
            mixed = apply_linear(attended, layer.attention_output, outputs[1])
            add_and_normalize(mixed, hidden, *layer.attention_norm, self._epsilon)
            expanded = apply_linear(mixed, layer.intermediate, outputs[2])
            apply_gelu(expanded)
            hidden = apply_linear(expanded, layer.output, outputs[3])
            add_and_normalize(hidden, mixed, *layer.output_norm, self._epsilon)
        return np.stack([hidden[start:stop].mean(axis=0) for start, stop in pairwise(offsets)])


def _get_parameters(weights: Mapping[str, Array], name: str) -> tuple[Array, Array]:
    return weights[f"{name}.weight"], weights[f"{name}.bias"]


def _quantize_layer(weights: Mapping[str, Array], prefix: str, head_width: int) -> _Layer:
    def get_parameters(name: str) -> tuple[Array, Array]:
        return _get_parameters(weights, f"{prefix}.{name}")

    query, key, value = (get_parameters(f"attention.self.{name}") for name in ("query", "key", "value"))
    scaled_query = (array * head_width**-0.5 for array in query)
    return _Layer(
        quantize_linear(*map(np.concatenate, zip(scaled_query, key, value, strict=True))),
        quantize_linear(*get_parameters("attention.output.dense")),
        get_parameters("attention.output.LayerNorm"),
        quantize_linear(*get_parameters("intermediate.dense")),
        quantize_linear(*get_parameters("output.dense")),
        get_parameters("output.LayerNorm"),
    )
