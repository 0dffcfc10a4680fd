"""The stored format of a sampler's state, and the mapping between its keys and the names in the code.

A state holds only plain values, so that it passes through JSON and `torch.load(weights_only=True)`.
"""

import base64
from collections.abc import Container, Mapping
from typing import Any, NamedTuple, NotRequired, TypedDict, cast

import numpy as np

from typicality.core.types import Array
from typicality.errors import InputError

STATE_VERSION = 4
# Name in the code -> stored key. All other names are stored unchanged.
STORED_KEYS = {
    "round_length": "round length",
    "last_losses": "loss",
    "confidences": "belief",
    "level_loss_sums": "level_loss",
    "level_weight_sums": "level_rows",
}
CODE_NAMES = {key: name for name, key in STORED_KEYS.items()}
OPTIONAL_FIELDS = ("lengths", "max_tokens", "mixture", "stream")  # absent from a config or a state means None

type NamedArrays = Mapping[str, Array]
type EncodedArrays = dict[str, str]  # each value is "<dtype> <bytes in base64>"


class _SharedFields(TypedDict, total=False):
    """The fields that a config and a state name identically. Each sampler sets only its own options."""

    sampler: str  # the class name
    index: str  # Index.digest
    seed: int
    batch_size: int
    drop_last: bool
    shuffle_rows: bool  # within a single process's batches. A state before version 4 resumes with False
    stream: str  # only for a streaming dataset
    # StratifiedSampler and AdaptiveSampler, only if they group by length
    lengths: str  # a digest
    max_tokens: int | None
    # StratifiedSampler and AdaptiveSampler, only if they have fractions
    mixture: str  # a digest
    # UniformSampler and AntitheticSampler
    independent: bool
    partners: str  # a digest
    # ContrastiveSampler
    cluster_size: int
    duplicate_distance: float
    # StratifiedSampler
    allocation: str
    strata: str | None  # a digest, or None for the index's clusters
    # TypicalitySampler
    share: float
    gamma: float
    unbiased: bool
    fade: int | None
    # ImportanceSampler
    scores: str  # a digest
    floor: float
    stratify: bool
    # AdaptiveSampler
    noisy_labels: bool
    delay: int


class SamplerConfig(_SharedFields, total=False):
    """The settings that determine a sampler's batches. A state loads only if they match."""

    round_length: int


_RoundLengthField = TypedDict("_RoundLengthField", {"round length": int}, total=False)


class SamplerState(_SharedFields, _RoundLengthField):
    """The result of `state_dict()`: a config, a position and, for `AdaptiveSampler`, its arrays."""

    version: int
    epoch: int
    step: int
    memory: NotRequired[EncodedArrays]
    pending: NotRequired[EncodedArrays]
    rounds: NotRequired[dict[str, EncodedArrays]]


class AdaptiveArrays(NamedTuple):
    """The decoded `memory`, `pending` and `rounds` of a state. `rounds` is keyed by first global step."""

    planner: NamedArrays
    pending_feedback: NamedArrays
    rounds: Mapping[int, NamedArrays]


def encode_state(config: SamplerConfig, epoch: int, step: int) -> SamplerState:
    """Return the state of a sampler with this `config` at this position."""
    fields = {STORED_KEYS.get(name, name): value for name, value in config.items()}
    return cast(SamplerState, {"version": STATE_VERSION, **fields, "epoch": epoch, "step": step})


def check_state(state: Mapping[str, Any], config: SamplerConfig, ignored_fields: Container[str]) -> None:
    """Raise InputError unless `state` has a supported version and matches the other fields of `config`."""
    if not isinstance(state, Mapping) or not state.keys() >= {"sampler", "epoch", "step"}:
        raise InputError("state is not a sampler's state: pass the result of state_dict()")
    version = state.get("version", 1)
    if version not in range(1, STATE_VERSION + 1):
        raise InputError(f"the sampler state has version {version!r}; upgrade typicality to load it")
    absent_fields = {name: None for name in OPTIONAL_FIELDS if name not in config}
    for name, expected in {**config, **absent_fields}.items():
        if version == 1 and name == "noisy_labels":
            continue  # version 1 does not record it, so either value may resume
        saved = state.get(STORED_KEYS.get(name, name))
        if saved != expected and name not in ignored_fields:
            raise InputError(f"the state was saved with another {name}: {saved!r}, not {expected!r}")


def add_adaptive_arrays(state: SamplerState, arrays: AdaptiveArrays) -> None:
    """Encode `arrays` into `state`, in place."""
    state["memory"] = _encode_arrays(arrays.planner)
    state["pending"] = _encode_arrays(arrays.pending_feedback)
    state["rounds"] = {str(step): _encode_arrays(draws) for step, draws in arrays.rounds.items()}


def read_adaptive_arrays(state: Mapping[str, Any]) -> AdaptiveArrays:
    """Return writable copies of the arrays that `add_adaptive_arrays` encoded."""
    try:
        rounds = {int(step): _decode_arrays(draws) for step, draws in state["rounds"].items()}
        return AdaptiveArrays(_decode_arrays(state["memory"]), _decode_arrays(state["pending"]), rounds)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"the sampler state is corrupt: {error!r}") from error


def _encode_arrays(arrays: NamedArrays) -> EncodedArrays:
    return {
        STORED_KEYS.get(name, name): f"{array.dtype.str} {base64.b64encode(array.tobytes()).decode()}"
        for name, array in arrays.items()
    }


def _decode_arrays(encoded: EncodedArrays) -> NamedArrays:
    arrays = {}
    for key, text in encoded.items():
        dtype, data = text.split(" ")
        arrays[CODE_NAMES.get(key, key)] = np.frombuffer(base64.b64decode(data), dtype).copy()
    return arrays
