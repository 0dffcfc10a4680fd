"""Tiny, randomly initialized encoders, and data for them."""

from unittest import mock

import numpy as np
import timm
import torch
from transformers import BertConfig, BertModel, BertTokenizerFast

import typicality
from typicality_service.inputs.encoders import context
from typicality_service.kernels.devices import DeviceSelection
from typicality_service.store.store import Store, open_object_store

WORDS = [f"w{number}" for number in range(50)]
TEXTS = [" ".join(np.random.default_rng(seed).choice(WORDS, 6)) for seed in range(30)]
IMAGES = np.random.default_rng(0).integers(256, size=(6, 16, 16, 3), dtype=np.uint8)


def save_text_model(directory, seed):
    torch.manual_seed(seed)
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    BertModel(BertConfig(vocab_size=len(tokens), **sizes)).save_pretrained(directory)
    BertTokenizerFast(vocab={token: code for code, token in enumerate(tokens)}).save_pretrained(directory)


def save_image_model(directory, seed):
    torch.manual_seed(seed)
    timm.models.save_for_hf(timm.create_model("test_resnet"), directory, safe_serialization=True)


def encode_on_devices(data, encoder, devices, store):
    """Return the field and the vectors of a build whose encoder runs on `devices`."""
    options = {"encoder": encoder, "embedding": "none", "device": "cpu", "store": store}
    with mock.patch.object(context, "select_devices", return_value=DeviceSelection(devices)):
        index = typicality.build(data, **options)
    return index.info["input"]["fields"][0], Store(open_object_store(store)).load_pinned_stage(
        index, "preview"
    )["vectors"]
