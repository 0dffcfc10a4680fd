"""The `doubt` of an index without reference arrays: each label's error probability, from its neighbours.

This rule is part of the stored format. A sampler's state records the digest of its index, so a subset of a
stored index must have the same arrays in every release.

Disagreement with the neighbours is not sufficient evidence, because rare classes, overlapping classes and
weak features also cause it. Label noise is distinguished by being as frequent in the interior of a class as
near its boundary, whereas the other kinds of disagreement decrease with distance from the boundary.
"""

import numpy as np

from typicality.core.arrays import compute_ramp
from typicality.core.types import Array

SAMPLE_SIZE = 50_000
# The two fractions of rows, in descending order of neighbourhood purity, whose disagreement is compared.
HIGH_PURITY_FRACTION = 0.3
MEDIUM_PURITY_FRACTION = 0.7

# Each ramp is (the value that gives confidence 0, the value that gives confidence 1).
MIN_NOISE_RAMP = (0.015, 0.03)  # below this noise rate there is too little to gain
MAX_NOISE_RAMP = (0.35, 0.25)  # above this rate, noise is indistinguishable from weak features
FLATNESS_RAMP = (0.55, 0.67)  # high-purity over medium-purity disagreement, in the limit of many classes
COHESION_RAMP = (0.15, 0.3)  # a class's mean agreement, scaled so that chance is 0 and the maximum is 1


def estimate_label_error_probability(neighbours: Array, classes: Array, agreement: Array) -> Array:
    """Return each row's probability of a wrong label. All are 0 without clear evidence of label noise."""
    row_count, k = neighbours.shape
    class_sizes = np.bincount(classes)
    probabilities = np.zeros(row_count, np.float32)
    if len(class_sizes) < 2 or not k:
        return probabilities

    rng = np.random.default_rng(0)
    sample = rng.choice(row_count, min(row_count, SAMPLE_SIZE), replace=False)
    # Each absent neighbour votes for a distinct negative value, which matches no class.
    votes = np.where(neighbours[sample] == sample[:, None], -1 - np.arange(k), classes[neighbours[sample]])
    has_votes = (votes >= 0).any(axis=1)
    labels = classes[sample[has_votes]]
    votes = votes[has_votes]
    noise_rate, confidence = _estimate_noise_rate(labels, votes, int(class_sizes.argmax()))
    if not confidence:
        return probabilities

    # Bayes's rule: P(wrong | agreement) = P(wrong) * P(agreement | wrong) / P(agreement).
    # Permuted labels simulate wrong ones.
    permuted_labels = rng.permutation(labels)
    permuted_agreement = (votes == permuted_labels[:, None]).sum(axis=1) / (votes >= 0).sum(axis=1)
    levels_if_wrong = _quantize_agreement(permuted_agreement[permuted_labels != labels], k)
    levels = _quantize_agreement(agreement, k)
    posterior = noise_rate * np.bincount(levels_if_wrong, minlength=k + 1) / max(len(levels_if_wrong), 1)
    posterior /= np.maximum(np.bincount(levels, minlength=k + 1), 1) / row_count

    class_fractions = class_sizes / row_count
    class_agreement = np.bincount(classes, agreement) / class_sizes
    cohesion = compute_ramp((class_agreement - class_fractions) / (1 - class_fractions), COHESION_RAMP)
    probabilities[:] = confidence * np.minimum(posterior, 1)[levels] * cohesion[classes]
    return probabilities


def _quantize_agreement(agreement: Array, k: int) -> Array:
    return np.asarray(np.rint(agreement * k), np.int64)


def _estimate_noise_rate(labels: Array, votes: Array, largest_class: int) -> tuple[float, float]:
    """Return the fraction of labels that contradict a pure neighbourhood, and the confidence in noise."""
    support = np.stack([(votes == vote[:, None]).sum(axis=1) * (vote >= 0) for vote in votes.T], axis=1)
    majority = votes[np.arange(len(votes)), support.argmax(axis=1)]
    disagrees = majority != labels
    # Purity is the majority's margin over all other votes, so a row with few neighbours is not pure.
    purity = 2 * support.max(axis=1, initial=0) - (votes >= 0).sum(axis=1)
    # With few classes, a correctly labelled exception is more like a wrong label, so require more flatness.
    flatness_margin = min(np.sum((np.bincount(labels) / max(len(labels), 1)) ** 2), 0.5) / 2

    noise_rates, confidences = [], []
    # A small class scattered through the largest resembles noise, so also test the rows outside the largest.
    for mask in (np.ones(len(labels), bool), majority != largest_class):
        if not mask.any():
            return 0.0, 0.0
        high_purity = disagrees[mask & (purity >= np.quantile(purity[mask], 1 - HIGH_PURITY_FRACTION))]
        medium_purity = disagrees[mask & (purity >= np.quantile(purity[mask], 1 - MEDIUM_PURITY_FRACTION))]
        noise_rate = high_purity.mean()
        lower_bound = noise_rate - high_purity.std() / np.sqrt(len(high_purity))
        confidence = compute_ramp(lower_bound, MIN_NOISE_RAMP) * compute_ramp(noise_rate, MAX_NOISE_RAMP)
        flatness = lower_bound / (medium_purity.mean() or 1)
        confidence *= compute_ramp(flatness - flatness_margin, FLATNESS_RAMP)
        noise_rates.append(float(noise_rate))
        confidences.append(float(confidence))
    return min(noise_rates), min(confidences)
