"""Integration with the `lightning` package."""

from typicality.core.versions import check_version

check_version("lightning", minimum="2.6", below="3")

from lightning.pytorch import Callback, LightningDataModule  # noqa: E402

from typicality.torch.lightning_hooks import DataModuleHooks, MetricsHooks  # noqa: E402


class _SamplerMetrics(MetricsHooks, Callback):
    pass


class DataModule(DataModuleHooks, LightningDataModule):
    """Provides a `Loader` for training, so that `training_step` receives `(batch, rows)`.

    Lightning's checkpoints then include the sampler's state, its loggers receive `sampler.get_metrics()`,
    and `use_distributed_sampler` can stay enabled for the validation loaders.

    Args:
        dataset: A dataset that `Loader` accepts.
        sampler: The sampler that selects the training batches.
        validation: The value that `val_dataloader` returns, if any.
        **options: Passed to `Loader`.

    Raises:
        InputError: For the same reasons as `Loader`. During `fit`, also if `overfit_batches` is set or the
            sampler's world size differs from the number of data-parallel replicas.

    Example:
        trainer.fit(model, DataModule(dataset, sampler, validation=DataLoader(held_out, 256)))
    """

    _metrics_callback_class = _SamplerMetrics
