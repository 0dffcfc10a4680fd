"""Integration with Accelerate."""

from collections.abc import Iterator
from typing import Any

from typicality.core.versions import check_version
from typicality.errors import InputError
from typicality.samplers.metrics import prefix_metrics
from typicality.torch.data.batch_rows import Rows
from typicality.torch.data.loader import Loader
from typicality.torch.data.validation import check_world_size

check_version("accelerate", minimum="1.16", below="2")

from accelerate import Accelerator  # noqa: E402
from accelerate.utils import send_to_device  # noqa: E402

METRICS_INTERVAL = 50  # the minimum number of batches between two records of the sampler's metrics


def prepare(accelerator: Accelerator, loader: Loader) -> PreparedLoader:
    """Prepare a `Loader` as `accelerator.prepare` does a DataLoader, but without sharding it again.

    Batches are moved to the device, `accumulate` synchronizes at an epoch's last batch, and `save_state` and
    `load_state` include the loader. `accelerator.log` adds `sampler.get_metrics()` to the values that it
    receives, at most once every 50 batches.

    Args:
        accelerator: With several processes, it needs `DataLoaderConfiguration(split_batches=True)`.
        loader: The loader to wrap.

    Returns:
        A wrapper that yields `(batch, rows)` and exposes the loader's attributes.

    Raises:
        InputError: If `loader` is not a `Loader`, its sampler's world size differs from the number of
            data-parallel processes, or `split_batches` is required and not set.

    Example:
        loader = prepare(accelerator, Loader(dataset, sampler))
    """
    if not isinstance(loader, Loader):
        raise InputError(f"prepare takes a typicality.torch.Loader, not {type(loader).__name__}")
    parallelism = accelerator.parallelism_config
    processes_per_replica = parallelism.non_data_parallel_size if parallelism else 1
    check_world_size(loader.sampler, accelerator.num_processes // processes_per_replica)
    if accelerator.num_processes > 1 and not accelerator.split_batches:
        raise InputError(
            "batch_size counts all ranks, so Accelerate must not step the scheduler once per process: "
            "use Accelerator(dataloader_config=DataLoaderConfiguration(split_batches=True))"
        )
    accelerator.register_for_checkpointing(loader)
    return PreparedLoader(accelerator, loader)


class PreparedLoader:
    """Reports a `Loader`'s progress to an accelerator, and delegates other attributes to the loader."""

    remainder = -1  # no padding for gather_for_metrics to remove

    def __init__(self, accelerator: Accelerator, loader: Loader) -> None:
        self._accelerator = accelerator
        self._loader = loader
        self.end_of_dataloader = False
        self._batch_count = 0
        self._next_metrics_batch = 1
        # Logging on our own schedule would need our own step, and W&B drops records whose step decreases.
        self._log_values = accelerator.log
        accelerator.log = self._log_with_metrics

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[tuple[Any, Rows]]:
        accelerator = self._accelerator
        accelerator.gradient_state._add_dataloader(self)
        try:
            for batch, rows in self._loader:
                self.end_of_dataloader = rows.step == len(self) - 1
                self._batch_count += 1
                if accelerator.device_placement:
                    batch = send_to_device(batch, accelerator.device, accelerator.non_blocking)
                yield batch, rows
        finally:
            accelerator.gradient_state._remove_dataloader(self)

    def _log_with_metrics(self, values: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if self._batch_count >= self._next_metrics_batch and self._accelerator.trackers:
            self._next_metrics_batch = self._batch_count + METRICS_INTERVAL
            values = {**values, **prefix_metrics(self._loader.sampler.get_metrics())}
        self._log_values(values, *args, **kwargs)
