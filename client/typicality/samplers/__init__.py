"""Batch samplers over an index. They depend only on numpy, and perform no I/O."""

from typicality.samplers.adaptive.sampler import AdaptiveSampler
from typicality.samplers.antithetic import AntitheticSampler
from typicality.samplers.base import Batch, Sampler
from typicality.samplers.contrastive import ContrastiveSampler
from typicality.samplers.importance import ImportanceSampler
from typicality.samplers.representative import RepresentativeSampler, representative_rows
from typicality.samplers.stratified import StratifiedSampler
from typicality.samplers.typical import TypicalitySampler
from typicality.samplers.uniform import UniformSampler

__all__ = [
    "AdaptiveSampler",
    "AntitheticSampler",
    "Batch",
    "ContrastiveSampler",
    "ImportanceSampler",
    "RepresentativeSampler",
    "Sampler",
    "StratifiedSampler",
    "TypicalitySampler",
    "UniformSampler",
    "representative_rows",
]
