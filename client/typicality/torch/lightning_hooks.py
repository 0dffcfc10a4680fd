"""The hooks that the adapters of `lightning` and `pytorch_lightning` share.

The two packages have the same source, but a trainer accepts only subclasses of its own package's classes.
"""

from typing import Any, ClassVar, NoReturn

from typicality.errors import InputError
from typicality.samplers import Sampler
from typicality.samplers.metrics import prefix_metrics
from typicality.torch.data.loader import Loader
from typicality.torch.data.validation import check_world_size


class MetricsHooks:
    """A callback's hooks, which send the sampler's metrics to the loggers every `log_every_n_steps`."""

    _step_before_batch = 0

    def on_train_batch_start(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        self._step_before_batch = trainer.global_step

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        interval = trainer.log_every_n_steps
        # A batch advances global_step by 0 under accumulation, and by more than 1 with several optimizers.
        is_logging_step = interval and trainer.global_step // interval > self._step_before_batch // interval
        if is_logging_step and trainer.loggers and isinstance(trainer.datamodule, DataModuleHooks):
            metrics = prefix_metrics(trainer.datamodule.loader.sampler.get_metrics())
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=trainer.global_step - 1)


class DataModuleHooks:
    """A data module's hooks. See `typicality.torch.lightning.DataModule`."""

    trainer: Any
    _metrics_callback_class: ClassVar[type[MetricsHooks]]

    def __init__(self, dataset: Any, sampler: Sampler, *, validation: Any = None, **options: Any) -> None:
        super().__init__()
        self.loader = Loader(dataset, sampler, **options)
        self._validation = validation
        if validation is not None:  # Lightning takes an overridden val_dataloader as a validation loader
            self.val_dataloader = self._get_validation

    def __iter__(self) -> NoReturn:
        """A trainer of the other package takes this object for a data loader, and iterates it."""
        raise InputError(
            "a DataModule is not iterable. For lightning's Trainer, import it from "
            "typicality.torch.lightning, and for pytorch_lightning's from typicality.torch.pytorch_lightning"
        )

    def train_dataloader(self) -> Loader:
        trainer = self.trainer
        if trainer is not None:
            if trainer.overfit_batches:
                raise InputError("overfit_batches is not supported: the sampler draws new batches each epoch")
            sampler_kwargs = trainer.distributed_sampler_kwargs or {}
            check_world_size(self.loader.sampler, sampler_kwargs.get("num_replicas", 1))
            if not any(isinstance(callback, MetricsHooks) for callback in trainer.callbacks):
                trainer.callbacks.insert(0, self._metrics_callback_class())
        return self.loader

    # Lightning saves a loader's state, but restores it only from a mid-epoch checkpoint.
    def state_dict(self) -> dict[str, Any]:
        return dict(self.loader.state_dict())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.loader.load_state_dict(state_dict)

    def _get_validation(self) -> Any:
        return self._validation
