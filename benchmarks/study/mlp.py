"""A ReLU MLP with an explicit backward pass, since torch's overhead at batch size 50 is most of a step.

It has torch's initialization, Adam and SGD with momentum, and the tests compare it with them.
"""

from itertools import pairwise

import numpy as np
from numba import njit

from typicality.core.types import Array

compile_kernel = njit(cache=True, error_model="numpy", fastmath={"contract", "reassoc", "arcp", "nsz"})


class Layers:
    """The matrices and biases of layers with these (inputs, outputs), end to end, and their optimizer."""

    def __init__(self, shapes: list[tuple[int, int]], optimizer: str, rng: np.random.Generator) -> None:
        self.shapes = np.array(shapes)
        self.optimizer = optimizer
        self.steps = 0
        layers = [rng.uniform(-1, 1, (a + 1) * b) / np.sqrt(a) for a, b in shapes]
        self.values = np.concatenate(layers, dtype=np.float32)
        self.gradient, self.mean, self.square = np.zeros((3, len(self.values)), np.float32)

    def step(self, rate: float) -> None:
        self.steps += 1
        if self.optimizer == "adam":
            _apply_adam_step(self.values, self.gradient, self.mean, self.square, rate, self.steps)
        else:
            _apply_momentum_step(self.values, self.gradient, self.mean, np.float32(rate))


class MLP:
    """Minimizes class-weighted cross-entropy, or squared error where `class_weights` is None."""

    def __init__(
        self,
        widths: tuple[int, ...],
        class_weights: Array | None,
        optimizer: str,
        seed: int,
        smoothing: float = 0.0,
    ) -> None:
        self.loss = np.ones(0, np.float32) if class_weights is None else class_weights, smoothing
        shapes = list(pairwise([*widths, max(len(self.loss[0]), 1)]))
        self.layers = Layers(shapes, optimizer, np.random.default_rng(seed))

    def predict(self, x: Array) -> Array:
        return _forward(self.layers.values, self.layers.shapes, x)[-1]

    def backward(self, x: Array, y: Array, weights: Array) -> tuple[Array, Array, Array]:
        """Set the gradient. Return the rows' losses, logits and gradients at the first layer's outputs."""
        layers = self.layers
        return _backward(layers.values, layers.gradient, layers.shapes, x, y, weights, *self.loss)

    def step(self, x: Array, y: Array, weights: Array, rate: float) -> tuple[Array, Array]:
        """Take one step on the weighted mean loss, and return each row's own loss and logits."""
        losses, logits, _ = self.backward(x, y, weights)
        self.layers.step(rate)
        return losses, logits


@compile_kernel
def get_layer(flat: Array, shapes: Array, layer: int) -> tuple[Array, Array]:
    """Views of one layer's (inputs, outputs) matrix and its bias."""
    start = ((shapes[:layer, 0] + 1) * shapes[:layer, 1]).sum()
    inputs, outputs = shapes[layer]
    middle = start + inputs * outputs
    return flat[start:middle].reshape(inputs, outputs), flat[middle : middle + outputs]


@compile_kernel
def apply_affine(values: Array, shapes: Array, layer: int, x: Array, floor: float) -> Array:
    """One layer's outputs, no lower than `floor`."""
    matrix, bias = get_layer(values, shapes, layer)
    out, lower_bound = x @ matrix, np.float32(floor)
    for row in range(len(out)):
        for unit in range(len(bias)):
            value = out[row, unit] + bias[unit]
            out[row, unit] = lower_bound if value < lower_bound else value
    return out


@compile_kernel
def set_gradient(gradient: Array, shapes: Array, layer: int, x: Array, delta: Array) -> None:
    matrix, bias = get_layer(gradient, shapes, layer)
    np.dot(x.T, delta, matrix)
    np.dot(np.ones(len(x), np.float32), delta, bias)


@compile_kernel
def backpropagate_relu(delta: Array, outputs: Array) -> Array:
    slopes, active = delta.reshape(-1), outputs.reshape(-1)
    for i in range(len(slopes)):
        slopes[i] *= np.float32(active[i] > 0)
    return delta


@compile_kernel
def _forward(values: Array, shapes: Array, x: Array) -> list[Array]:
    outputs = [x]
    for layer in range(len(shapes)):
        outputs.append(
            apply_affine(values, shapes, layer, outputs[-1], 0.0 if layer < len(shapes) - 1 else -np.inf)
        )
    return outputs


@compile_kernel
def _backward(
    values: Array,
    gradient: Array,
    shapes: Array,
    x: Array,
    y: Array,
    weights: Array,
    class_weights: Array,
    smoothing: float,
) -> tuple[Array, Array, Array]:
    outputs = _forward(values, shapes, x)
    delta, losses = outputs[-1].copy(), np.empty(len(x), np.float32)
    for row in range(len(x)):
        out = delta[row]
        if len(class_weights):
            label = int(y[row])
            out -= out.max()
            target_logit = (1 - smoothing) * out[label] + smoothing * out.mean()
            np.exp(out, out)
            total = out.sum()
            losses[row] = class_weights[label] * (np.log(total) - target_logit)
            out[label] -= (1 - smoothing) * total
            out -= np.float32(smoothing * total / len(out))
            out *= class_weights[label] * weights[row] / len(x) / total
        else:
            losses[row] = (out[0] - y[row]) ** 2
            out[0] = 2 * (out[0] - y[row]) * weights[row] / len(x)
    for layer in range(len(shapes) - 1, -1, -1):
        set_gradient(gradient, shapes, layer, outputs[layer], delta)
        if layer:
            delta = backpropagate_relu(delta @ get_layer(values, shapes, layer)[0].T, outputs[layer])
    return losses, outputs[-1], delta


@compile_kernel
def _apply_adam_step(
    parameters: Array, gradient: Array, mean: Array, square: Array, rate: float, step: int
) -> None:
    size, scale = np.float32(rate / (1 - 0.9**step)), np.float32((1 - 0.999**step) ** -0.5)
    for i in range(len(parameters)):
        mean[i] += np.float32(0.1) * (gradient[i] - mean[i])
        square[i] += np.float32(0.001) * (gradient[i] * gradient[i] - square[i])
        parameters[i] -= size * mean[i] / (np.sqrt(square[i]) * scale + np.float32(1e-8))


@compile_kernel
def _apply_momentum_step(parameters: Array, gradient: Array, mean: Array, rate: np.float32) -> None:
    for i in range(len(parameters)):
        mean[i] = np.float32(0.9) * mean[i] + gradient[i]
        parameters[i] -= rate * mean[i]
