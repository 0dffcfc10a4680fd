"""timm's ResNets of basic blocks, with int8 convolutions."""

from collections.abc import Mapping
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import numpy as np

from typicality.core.types import Array
from typicality_service.inputs.encoders.revisions import download_file
from typicality_service.inputs.encoders.runtime import open_session
from typicality_service.kernels.cpu.quantized import MAX_WEIGHT

# ImageNet's channel statistics, for pixels from 0 to 255.
PIXEL_MEAN = 255 * np.array([0.485, 0.456, 0.406], np.float32)
PIXEL_STD = 255 * np.array([0.229, 0.224, 0.225], np.float32)
BATCH_NORM_EPSILON = 1e-5
CALIBRATION_CROP_COUNT = 32


class QuantizedResNet:
    """The activations' scales are fixed on conversion, so an image's vector depends on no other image."""

    def __init__(self, repository: str, revision: str, input_size: int) -> None:
        def convert_model() -> bytes:
            from safetensors.numpy import load_file

            weights = load_file(download_file(repository, revision, "model.safetensors"))
            return _quantize_model(_build_model(weights, input_size), input_size)

        self._session = open_session([repository, revision, input_size], convert_model)

    def embed_images(self, images: list[Array]) -> Array:
        """Return one vector per uint8 image of shape (input_size, input_size, 3)."""
        # One image at a time keeps the activations in the CPU's cache.
        return np.concatenate([self._session.run(None, _make_feed(image))[0] for image in images])


def _make_feed(image: Array) -> dict[str, Array]:
    channels = image.transpose(2, 0, 1)[None].astype(np.float32, order="C")
    return {"input": (channels - PIXEL_MEAN[:, None, None]) / PIXEL_STD[:, None, None]}


def _build_model(weights: Mapping[str, Array], input_size: int) -> Any:
    from typicality_service.inputs.encoders.graph import GraphBuilder

    graph = GraphBuilder([1, 3, input_size, input_size])
    add_node = graph.add_node

    def add_convolution(values: str, name: str, norm: str, stride: int = 1) -> str:
        """Add the convolution `name`, with the batch normalization `norm` folded into it."""
        gain = weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + BATCH_NORM_EPSILON)
        bias = weights[f"{norm}.bias"] - gain * weights[f"{norm}.running_mean"]
        kernel = _round_kernel(weights[f"{name}.weight"] * gain[:, None, None, None])
        return add_node("Conv", values, kernel, bias, strides=[stride] * 2, pads=[kernel.shape[2] // 2] * 4)

    hidden = add_node("Relu", add_convolution("input", "conv1", "bn1", 2))
    hidden = add_node("MaxPool", hidden, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for layer in range(1, 5):
        for index in count():
            block = f"layer{layer}.{index}"
            if f"{block}.conv1.weight" not in weights:
                break
            stride = 2 if layer > 1 and index == 0 else 1
            update = add_node("Relu", add_convolution(hidden, f"{block}.conv1", f"{block}.bn1", stride))
            update = add_convolution(update, f"{block}.conv2", f"{block}.bn2")
            if stride > 1:
                hidden = add_convolution(hidden, f"{block}.downsample.0", f"{block}.downsample.1", stride)
            hidden = add_node("Relu", add_node("Add", hidden, update))
    return graph.build_model(add_node("ReduceMean", hidden, [2, 3], keepdims=0))


def _round_kernel(kernel: Array) -> Array:
    """Round to the quantizer's grid, so that each 2-D filter keeps its sum to within half a step.

    Adjacent activations are similar, so the sum of a filter's rounding errors matters more than their size.
    """
    steps = np.abs(kernel).max(axis=(1, 2, 3))[:, None, None] / MAX_WEIGHT
    scaled = kernel.reshape(*kernel.shape[:2], -1) / steps
    codes = np.floor(scaled)
    fractions = scaled - codes
    ranks = np.argsort(np.argsort(-fractions, axis=2), axis=2)
    codes += ranks < np.round(fractions.sum(axis=2, keepdims=True))
    return np.asarray(codes.clip(-MAX_WEIGHT, MAX_WEIGHT) * steps).reshape(kernel.shape)


def _quantize_model(model: Any, input_size: int) -> bytes:
    from onnxruntime import quantization

    feeds = map(_make_feed, _crop_sample_photographs(input_size))
    with TemporaryDirectory() as directory:
        source, target = Path(directory, "float32.onnx"), Path(directory, "int8.onnx")
        # Records that the graph is ready, without which the quantizer logs a warning.
        quantization.quant_pre_process(model, source, skip_optimization=True, skip_symbolic_shape=True)
        quantization.quantize_static(
            source,
            target,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            op_types_to_quantize=["Conv", "Relu", "Add", "MaxPool"],
            activation_type=quantization.QuantType.QUInt8,
            per_channel=True,
            reduce_range=True,  # to MAX_WEIGHT
        )
        return target.read_bytes()


def _crop_sample_photographs(size: int) -> list[Array]:
    """Return crops of scikit-learn's two photographs at many scales, which set the activations' ranges."""
    from PIL import Image
    from sklearn.datasets import load_sample_images

    photographs = load_sample_images().images
    crops = []
    for index, side in enumerate(np.geomspace(24, 420, CALIBRATION_CROP_COUNT).astype(int)):
        photograph = photographs[index % 2]
        top, left = (np.array(photograph.shape[:2]) - side) * (index * np.array([5, 7]) % 11) // 10
        crop = Image.fromarray(photograph[top : top + side, left : left + side])
        crops.append(np.asarray(crop.resize((size, size))))
    return crops
