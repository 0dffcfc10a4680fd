"""Lazy, cached stages: a stage runs only if its result is needed and is not in the store."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from typicality.core.hashing import digest_json
from typicality.core.progress import ProgressCallback
from typicality.errors import CorruptError, NotFoundError
from typicality_service.kernels.base import Kernels, Tensor

if TYPE_CHECKING:  # stages also run where zarr is not installed
    from typicality_service.store.array_store import ArrayStore

# A stage's arrays by stored name, and its JSON metadata.
StageResult = tuple[dict[str, Tensor], dict[str, Any]]
# Computes a stage. Its argument is a callback that takes the completed fraction.
StageFunction = Callable[[Callable[[float], None]], StageResult]


@dataclass
class StageContext:
    """The state that the stages of one build share.

    Attributes:
        array_store: The stage cache, or None to disable caching.
        writer: The thread that saves results in the background.
        compute_seconds: The total time spent computing stages so far.
    """

    array_store: ArrayStore | None
    kernels: Kernels
    progress: ProgressCallback
    writer: ThreadPoolExecutor
    pending_writes: list[Future[None]] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    compute_seconds: float = 0.0


@contextmanager
def open_stage_context(
    array_store: ArrayStore | None, kernels: Kernels, progress: ProgressCallback
) -> Iterator[StageContext]:
    """Yield a context for stages. After the block, their results are saved and they are unusable."""
    with ThreadPoolExecutor(1) as writer:
        context = StageContext(array_store, kernels, progress, writer)
        try:
            yield context
        finally:
            # Break the reference cycles between stages and their owners, to free the arrays immediately.
            for stage in context.stages:
                vars(stage).clear()
    for write in context.pending_writes:
        write.result()


class Stage:
    """The arrays and metadata of one build step. `settings` must contain everything that they depend on."""

    def __init__(self, context: StageContext, name: str, settings: list[Any], compute: StageFunction) -> None:
        self.context = context
        self.name = name
        self.compute = compute
        self.key = f"{name}-{digest_json([context.kernels.name, *settings])}"
        self._arrays: dict[str, Tensor] = {}
        self._metadata: dict[str, Any] | None = None
        context.stages.append(self)

    def __getitem__(self, name: str) -> Tensor:
        """Return one array, on the device. A cache hit reads only that array from the store."""
        if name not in self._arrays and not self._load_cached(name):
            self._compute_and_save()
        return self._arrays[name]

    def get_metadata(self) -> dict[str, Any]:
        """Return the metadata, with the keys of `StageInfo` added. A cache miss computes the stage."""
        if self._metadata is None and not self._load_cached():
            self._compute_and_save()
        assert self._metadata is not None
        return self._metadata

    def _load_cached(self, *array_names: str) -> bool:
        """Load the metadata and `array_names` from the store. Return False on a cache miss."""
        array_store = self.context.array_store
        if array_store is None:
            return False
        with suppress(CorruptError, NotFoundError):  # also a miss; saving replaces a corrupt entry
            manifest = array_store.load_manifest(self.key)
            if manifest is None:
                return False
            for name in array_names:
                self._arrays[name] = self.context.kernels.to_device(array_store.read_array(manifest, name))
            if self._metadata is None:
                array_store.touch(manifest)
            self._metadata = manifest["info"] | {"key": self.key, "cached": True}
            return True
        return False

    def _compute_and_save(self) -> None:
        context = self.context
        start_time = time.perf_counter()
        previous_seconds = context.compute_seconds
        arrays, metadata = self.compute(lambda fraction: context.progress(self.name, fraction))
        elapsed_seconds = time.perf_counter() - start_time
        dependency_seconds = context.compute_seconds - previous_seconds  # of the stages that this one ran
        metadata["seconds"] = round(elapsed_seconds - dependency_seconds, 4)
        context.compute_seconds = previous_seconds + elapsed_seconds
        self._arrays = arrays
        self._metadata = metadata | {"key": self.key, "cached": False}
        if context.array_store is not None:
            write = context.writer.submit(
                _save_result, context.array_store, context.kernels, self.key, (arrays, metadata)
            )
            context.pending_writes.append(write)


def _save_result(array_store: ArrayStore, kernels: Kernels, key: str, result: StageResult) -> None:
    arrays, metadata = result
    array_store.save_arrays(key, {name: kernels.to_host(arrays[name]) for name in arrays}, metadata)
