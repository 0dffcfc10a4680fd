"""A softmax over a few features of each candidate class, mixed with a uniform rate of label noise."""

from typing import NamedTuple

import numpy as np

from typicality.core.types import Array

MAX_ITERATIONS = 30
TOLERANCE = 0.02  # the gain in total log-likelihood below which the fit stops
WEIGHT_PENALTY = 0.01  # keeps the weights finite if the classes are separable
MAX_NOISE_RATE = 0.6


class Evidence(NamedTuple):
    """The features of some rows' candidate classes. The last axis is the row, which is fastest to reduce.

    Attributes:
        features: Of shape (feature_count, candidate_count, row_count).
        multiplicities: The number of classes that each candidate stands for: 0 for a repeated candidate.
        label_slots: The position of each row's label among its candidates.
    """

    features: Array
    multiplicities: Array
    label_slots: Array


class Calibration(NamedTuple):
    """A softmax gives the true class. With probability `noise_rate`, the label is any other class."""

    weights: Array
    noise_rate: float
    class_count: int

    def predict(self, evidence: Evidence) -> Array:
        """Return the probability of one class of each candidate, of shape (candidate_count, row_count)."""
        return self.add_noise(self.compute_softmax(evidence))

    def compute_softmax(self, evidence: Evidence) -> Array:
        logits = np.tensordot(self.weights.astype(np.float32), evidence.features, 1)
        logits -= logits.max(axis=0)
        probabilities: Array = np.exp(np.maximum(logits, -60, out=logits), out=logits)
        probabilities /= (probabilities * evidence.multiplicities).sum(axis=0)
        return probabilities

    def add_noise(self, probabilities: Array) -> Array:
        floor = self.noise_rate / (self.class_count - 1)
        return (1 - self.noise_rate - floor) * probabilities + floor


def fit_calibration(evidence: Evidence, class_count: int) -> tuple[Calibration, float]:
    """Return the maximum-likelihood model, and its log-likelihood ratio against the best noiseless one."""
    initial = Calibration(np.zeros(len(evidence.features)), 0.0, class_count)
    clean, clean_likelihood = _maximize_likelihood(evidence, initial, max_noise_rate=0)
    max_noise_rate = min(MAX_NOISE_RATE, 0.8 * (1 - 1 / class_count))
    noisy, noisy_likelihood = _maximize_likelihood(evidence, clean._replace(noise_rate=0.01), max_noise_rate)
    return (
        (noisy, noisy_likelihood - clean_likelihood) if noisy_likelihood > clean_likelihood else (clean, 0.0)
    )


def _maximize_likelihood(
    evidence: Evidence, model: Calibration, max_noise_rate: float
) -> tuple[Calibration, float]:
    """Run Newton's method with step halving, with the outer product of the rows' gradients as the Hessian."""
    label_positions = evidence.label_slots, np.arange(len(evidence.label_slots))
    label_features = evidence.features[:, *label_positions]

    def evaluate_calibration(model: Calibration) -> tuple[float, Array]:
        softmax = model.compute_softmax(evidence)
        log_likelihood = np.log(model.add_noise(softmax[label_positions].astype(np.float64))).sum()
        return log_likelihood - WEIGHT_PENALTY / 2 * model.weights @ model.weights, softmax

    likelihood, softmax = evaluate_calibration(model)
    for _ in range(MAX_ITERATIONS):
        clean = softmax[label_positions].astype(np.float64)
        mean_features = np.einsum("fcr,cr->fr", evidence.features, softmax * evidence.multiplicities)
        slope = 1 - model.noise_rate * model.class_count / (model.class_count - 1)
        noise_gradients = (1 - clean) / (model.class_count - 1) - clean
        gradients = np.vstack([slope * clean * (label_features - mean_features), noise_gradients])
        gradients /= model.add_noise(clean)
        # At a bound that the gradient points across, the noise rate stays fixed.
        if model.noise_rate == (max_noise_rate if gradients[-1].sum() > 0 else 0):
            gradients[-1] = 0
        gradient = gradients.sum(axis=1) - WEIGHT_PENALTY * np.append(model.weights, 0)
        step = np.linalg.solve(gradients @ gradients.T + WEIGHT_PENALTY * np.eye(len(gradient)), gradient)
        if gradient @ step / 2 < TOLERANCE:
            break
        for step_size in 0.5 ** np.arange(12):
            trial = model._replace(
                weights=model.weights + step_size * step[:-1],
                noise_rate=float(np.clip(model.noise_rate + step_size * step[-1], 0, max_noise_rate)),
            )
            trial_likelihood, trial_softmax = evaluate_calibration(trial)
            if trial_likelihood > likelihood:
                break
        else:
            break
        model, likelihood, softmax = trial, trial_likelihood, trial_softmax
    return model, float(likelihood)
