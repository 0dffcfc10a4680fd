"""Run a pretrained encoder: a default model in int8, or else sentence-transformers or timm in torch."""

import math
import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import lru_cache
from itertools import batched
from typing import TYPE_CHECKING, Any

import numpy as np

from typicality.core.types import Array
from typicality.errors import TooLargeError
from typicality_service.inputs.encoders.bert import QuantizedBert
from typicality_service.inputs.encoders.replicas import Devices, claim_replica, get_device_type
from typicality_service.inputs.encoders.resnet import PIXEL_MEAN, PIXEL_STD, QuantizedResNet
from typicality_service.inputs.encoders.revisions import DIRECTORY_PREFIX, check_revision, get_repository
from typicality_service.inputs.errors import translate_read_errors
from typicality_service.inputs.tables.spec import ColumnSpec

if TYPE_CHECKING:
    from PIL.Image import Image
    from sentence_transformers import SentenceTransformer
    from torch import Tensor, nn

MAX_CHARACTERS_PER_TOKEN = 16  # a generous bound, which avoids tokenizing text that would be truncated
TEXT_BATCH_SIZES = {"cpu": 64, "cuda": 256}

_loading_lock = threading.Lock()


def embed_texts(spec: ColumnSpec, devices: Devices, texts: list[str]) -> tuple[Array, Array]:
    """Return one unit vector per text, and a mask of the texts that reach the model's token limit."""
    if spec.precision == "int8":
        with _loading_lock:
            bert = _load_quantized(QuantizedBert, spec.encoder, spec.revision)
        vectors, lengths = bert.embed_texts(_clip_texts(texts, bert.max_tokens))
        return normalize_rows(vectors), lengths >= bert.max_tokens
    with _loading_lock:
        model = _load_text_model(spec.encoder, spec.revision)
    max_tokens = model.max_seq_length
    if max_tokens in (None, math.inf):  # a static model, which averages a table's rows
        with claim_replica(model, devices) as (replica, _):
            vectors = replica.encode(texts, show_progress_bar=False)
        return normalize_rows(vectors), np.zeros(len(texts), bool)
    batches = batched(
        _clip_texts(texts, max_tokens), TEXT_BATCH_SIZES[get_device_type(devices)], strict=False
    )
    results = [_run_model(_embed_text_batch, model, batch, spec, devices) for batch in batches]
    vectors, lengths = map(np.concatenate, zip(*results, strict=True))
    return normalize_rows(vectors), lengths >= max_tokens


def prepare_image(spec: ColumnSpec, image: Image) -> Array:
    """Return the model's input for an RGB image. This is called on every core, while the model runs."""
    if spec.input_size is None:
        with _loading_lock:
            _, transform = _load_image_model(spec.encoder, spec.revision)
        return np.asarray(transform(image))
    side = min(image.size)
    left, top = (image.width - side) / 2, (image.height - side) / 2
    return np.asarray(image.resize((spec.input_size,) * 2, box=(left, top, left + side, top + side)))


def embed_images(spec: ColumnSpec, devices: Devices, inputs: list[Array]) -> Array:
    """Return one unit vector for each result of `prepare_image`."""
    if spec.precision == "int8":
        with _loading_lock:
            resnet = _load_quantized(QuantizedResNet, spec.encoder, spec.revision, spec.input_size)
        return normalize_rows(resnet.embed_images(inputs))
    with _loading_lock:
        model, _ = _load_image_model(spec.encoder, spec.revision)
    [vectors] = _run_model(_embed_image_batch, model, np.stack(inputs), spec, devices)
    return normalize_rows(vectors)


def normalize_rows(vectors: Array) -> Array:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12), np.float32)


def _clip_texts(texts: list[str], max_tokens: int) -> list[str]:
    return [text[: MAX_CHARACTERS_PER_TOKEN * max_tokens] for text in texts]


def _embed_text_batch(model: SentenceTransformer, device: str, texts: Sequence[str]) -> list[Tensor]:
    """Return the vectors, and each text's number of tokens."""
    import torch

    outputs = model.encode(list(texts), batch_size=len(texts), output_value=None, show_progress_bar=False)
    vectors, masks = (
        [output[name] for output in outputs] for name in ("sentence_embedding", "attention_mask")
    )
    return [torch.stack(vectors), torch.nn.utils.rnn.pad_sequence(masks, batch_first=True).sum(dim=1)]


def _embed_image_batch(model: nn.Module, device: str, inputs: Array) -> list[Tensor]:
    import torch

    batch = torch.as_tensor(inputs, device=device)
    if batch.dtype == torch.uint8:  # pixels, rather than the result of timm's transform
        mean, std = (torch.as_tensor(values, device=device) for values in (PIXEL_MEAN, PIXEL_STD))
        batch = ((batch - mean) / std).permute(0, 3, 1, 2)
    return [model(batch)]


def _run_model[Model: nn.Module](
    function: Callable[[Model, str, Any], list[Tensor]],
    model: Model,
    batch: Sequence[str] | Array,
    spec: ColumnSpec,
    devices: Devices,
) -> list[Array]:
    """Return `function(replica, device, batch)` from an idle device, as arrays with the vectors first.

    A batch that overflows float16 is repeated in float32, and one that exhausts the GPU's memory is halved.
    """
    import torch

    device_type = get_device_type(devices)
    is_half = spec.precision == "float16" and device_type != "cpu"
    with suppress(torch.OutOfMemoryError), claim_replica(model, devices) as (replica, device):
        for is_autocast_enabled in (True, False) if is_half else (False,):
            with torch.inference_mode(), torch.autocast(device_type, torch.float16, is_autocast_enabled):
                results = [tensor.float().cpu().numpy() for tensor in function(replica, device, batch)]
            if np.isfinite(results[0]).all():
                break
        return results
    if len(batch) == 1:
        raise TooLargeError(
            f'the encoder {spec.encoder} ran out of GPU memory; free GPU memory, or pass device="cpu"'
        )
    middle = len(batch) // 2
    halves = [_run_model(function, model, half, spec, devices) for half in (batch[:middle], batch[middle:])]
    return list(map(np.concatenate, zip(*halves, strict=True)))


def _translate_load_errors(name: str) -> AbstractContextManager[None]:
    builtin_encoder = "pixels" if name.startswith("timm/") else "tfidf"
    return translate_read_errors(f"the encoder {name}", f'encoder="{builtin_encoder}" needs no model')


@lru_cache(2)
def _load_quantized(model_class: Callable[..., Any], name: str, revision: str, *settings: int) -> Any:
    with _translate_load_errors(name):
        return model_class(get_repository(name), revision, *settings)


@lru_cache(1)
def _load_text_model(name: str, revision: str) -> SentenceTransformer:
    with _translate_load_errors(name):
        from sentence_transformers import SentenceTransformer

        commit = None if revision.startswith(DIRECTORY_PREFIX) else revision
        model = SentenceTransformer(
            name, revision=commit, device="cpu", model_kwargs={"use_safetensors": True}
        )
    check_revision(name, revision)  # the directory may differ on this worker, or have changed while loading
    return model


@lru_cache(1)
def _load_image_model(name: str, revision: str) -> tuple[nn.Module, Callable[[Image], Tensor]]:
    with _translate_load_errors(name):
        import timm

        model_name = name.removeprefix("timm/")
        repository = get_repository(name).partition("@")[0]
        overlay = {}
        if repository:
            overlay["hf_hub_id"] = f"{repository}@{revision}"
            if timm.models.parse_model_name(model_name)[0]:  # the configuration is in the repository too
                model_name = f"hf-hub:{repository}@{revision}"
        model = timm.create_model(model_name, pretrained=True, pretrained_cfg_overlay=overlay, num_classes=0)
    check_revision(name, revision)
    return model.eval(), timm.data.create_transform(**timm.data.resolve_model_data_config(model))
