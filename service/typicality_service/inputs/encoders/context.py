"""The settings and the stage cache that the encoders of one input share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from typicality.core.arrays import as_array
from typicality.core.hashing import digest_array
from typicality.core.types import Array
from typicality.errors import InputError
from typicality.request.build_params import BuildParams
from typicality.request.read_options import FUNCTION_ENCODER, ReadOptions
from typicality_service.inputs.encoders import bert
from typicality_service.inputs.encoders.replicas import CPU_ONLY, Devices, get_device_type, release_replicas
from typicality_service.inputs.tables.spec import ColumnSpec
from typicality_service.kernels.base import Map
from typicality_service.kernels.devices import select_devices
from typicality_service.limits import GIB, Limits
from typicality_service.stage_cache import Stage, StageContext, StageFunction

MIN_GPU_BYTES = GIB  # for a model and a small batch


class BaseStages(NamedTuple):
    """The cached stages that the base index pins, a function that loads one's arrays, and its row count."""

    names: Sequence[str]
    load: Callable[[str], dict[str, Array]]
    row_count: int


@dataclass(frozen=True)
class EncoderContext:
    """What the text, image and sparse encoders need in addition to a `ColumnSpec`.

    Attributes:
        function: The function that was passed as `encoder`, if any.
        base_stages: None unless the rows are new rows for a base index.
        pinned_stage_keys: The keys of the stages that the new index must pin, which `create_stage` records.
    """

    options: ReadOptions
    function: Callable[[list[Any]], Any] | None
    params: BuildParams
    limits: Limits
    scratch_directory: Path
    stage_context: StageContext
    base_stages: BaseStages | None
    pinned_stage_keys: dict[str, str] = field(default_factory=dict)

    @cached_property
    def devices(self) -> Devices:
        """The torch devices among which a pretrained model's batches are distributed."""
        return select_devices(self.params.device, MIN_GPU_BYTES, max_count=None).devices

    def release_devices(self) -> None:
        release_replicas(vars(self).get("devices", ()))  # without selecting devices that no model has used

    def create_stage(self, spec: ColumnSpec, input_key: object, compute: StageFunction) -> Stage:
        """Return the cached stage that encodes by `spec` the input that the JSON value `input_key` names."""
        settings = [input_key, *self.get_encoder_settings(spec)]
        if spec.encoder == FUNCTION_ENCODER:  # only its results identify a function
            result = compute(partial(self.stage_context.progress, "encode"))
            settings.append(digest_array(result[0]["vectors"]))
            stage = Stage(self.stage_context, "encode", settings, lambda _: result)
        else:
            stage = Stage(self.stage_context, "encode", settings, compute)
        if self.base_stages is None:
            self.pinned_stage_keys[stage.key] = stage.key
            if spec.kind in ("text", "image"):
                self.pinned_stage_keys.setdefault("preview", stage.key)
        return stage

    def get_encoder_settings(self, spec: ColumnSpec) -> list[Any]:
        """Return what a row's result depends on, apart from the row."""
        settings: list[Any] = [spec.encoder, spec.model, spec.shape]
        if spec.revision is not None:
            settings += [spec.revision, get_device_type(self.get_devices(spec))]
        if (spec.kind, spec.precision) == ("text", "int8"):
            settings.append(bert.VERSION)
        return settings + [value for value in (spec.precision, spec.input_size, spec.decoder) if value]

    def get_devices(self, spec: ColumnSpec) -> Devices:
        """Return the devices on which the encoder of `spec` runs."""
        return self.devices if spec.revision is not None and spec.precision != "int8" else CPU_ONLY

    def get_batch_map(self, spec: ColumnSpec) -> Map:
        """Return the `map` for an encoder's batches. Device names are meaningless on other workers."""
        kernels = self.stage_context.kernels
        return kernels.map_distributed if self.get_devices(spec) == CPU_ONLY else kernels.map

    def call_function(self, batch: list[Any]) -> Array:
        """Return the validated float32 vectors that `function` gives for a batch of texts or images."""
        assert self.function is not None
        vectors = as_array(self.function(batch), "the encoder function's result")
        if vectors.ndim != 2 or len(vectors) != len(batch) or vectors.dtype.kind not in "biuf":
            raise InputError(
                f"the encoder function must return a numeric array of shape ({len(batch)}, width) for "
                f"{len(batch)} rows, and returned {vectors.dtype} of shape {vectors.shape}"
            )
        if not np.isfinite(vectors).all():
            raise InputError("the encoder function returned NaN or infinity")
        return vectors.astype(np.float32)

    def load_fitted_model(self, spec: ColumnSpec) -> dict[str, Array] | None:
        """Return the arrays of the stage `spec.model` from the base index, or None if `spec` is unfitted."""
        if spec.model is None:
            return None
        assert self.base_stages is not None
        return self.base_stages.load(spec.model)
