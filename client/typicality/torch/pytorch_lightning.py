"""Integration with the `pytorch_lightning` package."""

from typicality.core.versions import check_version

check_version("pytorch-lightning", minimum="2.6", below="3")

from pytorch_lightning import Callback, LightningDataModule  # noqa: E402

from typicality.torch.lightning_hooks import DataModuleHooks, MetricsHooks  # noqa: E402


class _SamplerMetrics(MetricsHooks, Callback):
    pass


class DataModule(DataModuleHooks, LightningDataModule):
    """`typicality.torch.lightning.DataModule`, with the same arguments, for `pytorch_lightning.Trainer`.

    Example:
        pytorch_lightning.Trainer(max_epochs=3).fit(model, DataModule(dataset, sampler))
    """

    _metrics_callback_class = _SamplerMetrics
