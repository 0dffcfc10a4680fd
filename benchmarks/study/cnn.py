"""A small CNN for 28 x 28 images, trained on randomly shifted ones, with an explicit step like the MLP's.

Two 5 x 5 convolutions of stride 2, each a layer over patches, feed an MLP. Channels come last.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from typicality.core.types import Array

from .mlp import MLP, Layers, apply_affine, backpropagate_relu, compile_kernel, get_layer, set_gradient

IMAGE_SIZE, MAX_SHIFT, KERNEL_SIZE = 28, 2, 5
CONV1_CHANNELS, CONV2_CHANNELS, HIDDEN_WIDTH = 8, 16, 64


class CNN:
    """Has the same `predict` and `step` as `MLP`."""

    def __init__(self, optimizer: str, seed: int) -> None:
        self.rng = np.random.default_rng([seed, 1])
        self.layers = Layers(
            [(KERNEL_SIZE**2, CONV1_CHANNELS), (KERNEL_SIZE**2 * CONV1_CHANNELS, CONV2_CHANNELS)],
            optimizer,
            self.rng,
        )
        self.head = MLP((16 * CONV2_CHANNELS, HIDDEN_WIDTH), np.ones(10, np.float32), optimizer, seed)

    def predict(self, x: Array) -> Array:
        parts = np.array_split(x, -(-len(x) // 100))
        return np.concatenate([self.head.predict(self._forward(part)[-1]) for part in parts])

    def step(self, x: Array, y: Array, weights: Array, rate: float) -> tuple[Array, Array]:
        pixels, first, patches, second = self._forward(shift_images(x, self.rng))
        losses, logits, delta = self.head.backward(second, y, weights)
        layers, head = self.layers, self.head.layers
        delta = backpropagate_relu(delta @ get_layer(head.values, head.shapes, 0)[0].T, second).reshape(
            -1, CONV2_CHANNELS
        )
        set_gradient(layers.gradient, layers.shapes, 1, patches, delta)
        delta = _scatter_patches(delta @ get_layer(layers.values, layers.shapes, 1)[0].T, 12, CONV1_CHANNELS)
        set_gradient(layers.gradient, layers.shapes, 0, pixels, backpropagate_relu(delta, first))
        layers.step(rate)
        head.step(rate)
        return losses, logits

    def _forward(self, x: Array) -> tuple[Array, Array, Array, Array]:
        """Each convolution's patches and outputs."""
        pixels = _extract_patches(x.reshape(-1), IMAGE_SIZE, 1)
        first = apply_affine(self.layers.values, self.layers.shapes, 0, pixels, 0.0)
        patches = _extract_patches(first.reshape(-1), 12, CONV1_CHANNELS)
        second = apply_affine(self.layers.values, self.layers.shapes, 1, patches, 0.0)
        return pixels, first, patches, second.reshape(len(x), -1)


def shift_images(x: Array, rng: np.random.Generator) -> Array:
    """The images, each moved by up to `MAX_SHIFT` pixels either way."""
    padded = np.zeros((len(x), IMAGE_SIZE + 2 * MAX_SHIFT, IMAGE_SIZE + 2 * MAX_SHIFT), np.float32)
    padded[:, MAX_SHIFT:-MAX_SHIFT, MAX_SHIFT:-MAX_SHIFT] = x.reshape(-1, IMAGE_SIZE, IMAGE_SIZE)
    top, left = rng.integers(2 * MAX_SHIFT + 1, size=(2, len(x)))
    return sliding_window_view(padded, (IMAGE_SIZE, IMAGE_SIZE), axis=(1, 2))[np.arange(len(x)), top, left]


@compile_kernel
def _compute_patch_offsets(images: int, side: int, channels: int) -> Array:
    """The offset of each patch line in the flattened images. Unsigned, to skip negative-index checks."""
    across = (side - KERNEL_SIZE) // 2 + 1
    starts = np.empty((images, across, across, KERNEL_SIZE), np.uint32)
    for image in range(images):
        for top in range(across):
            for left in range(across):
                for line in range(KERNEL_SIZE):
                    starts[image, top, left, line] = (
                        (image * side + 2 * top + line) * side + 2 * left
                    ) * channels
    return starts.reshape(-1)


@compile_kernel
def _extract_patches(flat: Array, side: int, channels: int) -> Array:
    starts = _compute_patch_offsets(len(flat) // (side * side * channels), side, channels)
    lines = np.empty((len(starts), KERNEL_SIZE * channels), np.float32)
    for line, start in enumerate(starts):
        if channels == 1:  # a length that the compiler knows is several times quicker here
            for i in range(KERNEL_SIZE):
                lines[line, i] = flat[np.uint32(start + i)]
        else:
            for i in range(KERNEL_SIZE * CONV1_CHANNELS):
                lines[line, i] = flat[np.uint64(start + i)]
    return lines.reshape(-1, KERNEL_SIZE**2 * channels)


@compile_kernel
def _scatter_patches(patches: Array, side: int, channels: int) -> Array:
    """The transpose of `_extract_patches`, with one row per pixel."""
    images = len(patches) // ((side - KERNEL_SIZE) // 2 + 1) ** 2
    flat, lines = (
        np.zeros(images * side * side * channels, np.float32),
        patches.reshape(-1, KERNEL_SIZE * channels),
    )
    for line, start in enumerate(_compute_patch_offsets(images, side, channels)):
        for i in range(KERNEL_SIZE * channels):
            flat[np.uint64(start + i)] += lines[line, i]
    return flat.reshape(-1, channels)
