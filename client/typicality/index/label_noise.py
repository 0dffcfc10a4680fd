"""Estimate the fraction of wrong class labels, and each row's probability of having one.

Disagreement with the reference model is not sufficient evidence, because rare classes, overlapping classes
and weak features also cause it. Those kinds of disagreement vanish as the model's confidence rises, and label
noise does not. So the noise rate is measured on the anchors: the most confident rows of each predicted class.
"""

from typing import NamedTuple

import numpy as np

from typicality.core.arrays import compute_ramp
from typicality.core.types import Array

ANCHOR_FRACTION = 0.3
COMPARISON_FRACTION = 0.7  # the most confident rows whose disagreement is compared with the anchors'
# People confuse similar classes most, so their error rate is a multiple of its uniform component.
MAX_UNIFORM_MULTIPLE = 5
# The slope of the log-odds of a wrong label in the log-odds of the reference probability. It is proportional
# to the flatness, since wrong labels stand out more where the model makes few errors of its own.
MIN_DOUBT_SLOPE = 1.0
MAX_DOUBT_SLOPE = 2.5
MIN_PROBABILITY = 1e-6
SAMPLE_SIZE = 50_000

# Each ramp is (the value that gives confidence 0, the value that gives confidence 1).
LIKELIHOOD_RATIO_RAMP = (3.0, 8.0)  # of the model with uniform noise against the one without
# The uniform noise's share of the anchors' disagreement. If it is high, the rest is the model's own errors.
UNIFORM_SHARE_RAMP = (0.8, 0.6)
MIN_NOISE_RAMP = (0.005, 0.015)
MAX_NOISE_RAMP = (0.35, 0.25)  # above this rate, flat disagreement is indistinguishable from weak features
FLATNESS_RAMP = (0.55, 0.67)  # the anchors' disagreement over the comparison rows', for many classes
COHESION_RAMP = (0.05, 0.15)  # a class's mean probability, scaled so that chance is 0 and the maximum is 1


class NoiseEstimate(NamedTuple):
    """The fraction of wrong labels, and the anchors' disagreement relative to the comparison rows'."""

    rate: float
    flatness: float


def estimate_noise(
    classes: Array,
    probabilities: Array,
    rivals: Array,
    rival_probabilities: Array,
    uniform_rate: float,
    likelihood_ratio: float,
) -> NoiseEstimate:
    """Estimate the fraction of wrong labels. It is 0 without clear evidence of label noise.

    Either of two findings is evidence: labels that a uniform noise rate explains better than a softmax does,
    or disagreement that does not fall with confidence, which also reveals swaps between two classes.

    Args:
        classes: Each row's class code, and `probabilities` its reference probability.
        rivals: Each row's most probable other class, and `rival_probabilities` its probability.
        uniform_rate: The noise rate of the calibration, and `likelihood_ratio` the evidence for it.
    """
    disagrees = rival_probabilities > probabilities
    predictions = np.where(disagrees, rivals, classes)
    quantiles = _rank_within_classes(predictions, np.maximum(probabilities, rival_probabilities))
    class_fractions = np.bincount(classes) / len(classes)
    # With few classes, a correctly labelled exception is more like a wrong label, so require more flatness.
    flatness_margin = min(float(class_fractions @ class_fractions), 0.5) / 2

    results = []
    # A small class scattered through the largest resembles noise, so also test the rows outside the largest.
    for mask in (np.ones(len(classes), bool), predictions != class_fractions.argmax()):
        anchors = disagrees[mask & (quantiles < ANCHOR_FRACTION)]
        if not len(anchors):
            return NoiseEstimate(0.0, 0.0)
        standard_error = anchors.std() / np.sqrt(len(anchors))
        lower_bound = anchors.mean() - standard_error
        comparison_rate = disagrees[mask & (quantiles < COMPARISON_FRACTION)].mean()
        flatness = lower_bound / (comparison_rate or 1)
        # The comparison rows are more numerous, so their rate is preferred as far as the anchors allow it.
        rate = min(comparison_rate, anchors.mean() + standard_error)
        excess = max(min(rate, MAX_UNIFORM_MULTIPLE * uniform_rate) - uniform_rate, 0)
        excess *= compute_ramp(uniform_rate / (rate or 1), UNIFORM_SHARE_RAMP)
        flat_confidence = compute_ramp(flatness - flatness_margin, FLATNESS_RAMP)
        estimates = [
            flat_confidence * compute_ramp(rate, MAX_NOISE_RAMP) * rate,
            compute_ramp(likelihood_ratio, LIKELIHOOD_RATIO_RAMP) * (min(uniform_rate, rate) + excess),
        ]
        results.append(
            NoiseEstimate(float(max(estimates) * compute_ramp(lower_bound, MIN_NOISE_RAMP)), float(flatness))
        )
    return min(results)


def compute_doubt(classes: Array, probabilities: Array, noise: NoiseEstimate) -> Array:
    """Return each row's probability of a wrong label. Its mean is `noise.rate`."""
    if not noise.rate:
        return np.zeros(len(classes), np.float32)
    clipped = np.clip(probabilities, MIN_PROBABILITY, 1 - MIN_PROBABILITY)
    odds_if_correct = (clipped / (1 - clipped)) ** np.clip(
        MAX_DOUBT_SLOPE * noise.flatness, MIN_DOUBT_SLOPE, MAX_DOUBT_SLOPE
    )
    cohesion = compute_class_cohesion(classes, probabilities)[classes]
    sample = np.random.default_rng(0).choice(len(classes), min(len(classes), SAMPLE_SIZE), replace=False)
    sample_odds, sample_cohesion = odds_if_correct[sample], cohesion[sample]
    # Bisection on the logarithm of the prior odds. At the upper bound, a probability of 0.5 has doubt 0.5.
    low, high = -40.0, 0.0
    for _ in range(20):
        middle = (low + high) / 2
        mean_doubt = np.mean(sample_cohesion / (1 + sample_odds * np.exp(-middle)))
        low, high = (middle, high) if mean_doubt < noise.rate else (low, middle)
    doubt: Array = cohesion / (1 + odds_if_correct * np.exp(-low))
    return doubt.astype(np.float32)


def compute_class_cohesion(classes: Array, probabilities: Array) -> Array:
    """Return 1 for each class that the reference model recognizes, falling to 0 for one that it does not.

    The rows of a class that is never predicted are rare or poorly separated rather than mislabelled.
    """
    class_sizes = np.bincount(classes)
    chance = class_sizes / len(classes)
    mean_probabilities = np.bincount(classes, probabilities) / np.maximum(class_sizes, 1)
    return compute_ramp((mean_probabilities - chance) / np.maximum(1 - chance, 1e-9), COHESION_RAMP)


def _rank_within_classes(classes: Array, confidences: Array) -> Array:
    """Return the fraction of each row's class that precedes it in descending order of confidence."""
    # Ties are broken at random, because the rows may be sorted by label.
    tie_breakers = np.random.default_rng(0).random(len(classes)) * 1e-8
    order = np.argsort(2.0 * classes - confidences + tie_breakers)
    class_sizes = np.bincount(classes)
    ranks = np.empty(len(classes))
    ranks[order] = np.arange(len(classes))
    quantiles: Array = (ranks - (class_sizes.cumsum() - class_sizes)[classes]) / class_sizes[classes]
    return quantiles
