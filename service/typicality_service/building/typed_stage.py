"""A cached stage whose result is one of the named tuples of `stages.results`."""

from collections.abc import Callable, Mapping
from typing import cast

from typicality_service.kernels.base import Tensor
from typicality_service.stage_cache import Stage, StageContext, StageResult
from typicality_service.stages.results import StageArrays, get_stored_name, to_stored_arrays

type TypedStageFunction[Arrays] = Callable[[Callable[[float], None]], tuple[Arrays, Mapping[str, object]]]


class TypedStage[Arrays: StageArrays](Stage):
    """Translates between the fields of `Arrays` and the stored array names."""

    def __init__(
        self, context: StageContext, name: str, settings: list[object], compute: TypedStageFunction[Arrays]
    ) -> None:
        def compute_stored(progress: Callable[[float], None]) -> StageResult:
            arrays, metadata = compute(progress)
            return to_stored_arrays(arrays), dict(metadata)

        super().__init__(context, name, settings, compute_stored)

    @property
    def arrays(self) -> Arrays:
        """A view with the fields of `Arrays`, and no other attributes. Each loads on its first access."""
        return cast(Arrays, _LazyArrays(self))


class _LazyArrays:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage

    def __getattr__(self, field: str) -> Tensor:
        return self._stage[get_stored_name(field)]
