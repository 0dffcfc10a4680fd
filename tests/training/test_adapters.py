"""Lightning's two packages and Accelerate in one process: gradients, validation loaders and logging."""

import csv
import importlib
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.tracking import GeneralTracker
from torch.utils.data import DataLoader

from training import shards, text, toy
from training.jobs.with_accelerate import make_loader
from typicality import InputError, StratifiedSampler
from typicality.torch import Loader, Stream
from typicality.torch.accelerate import prepare

# Lightning warns about worker counts and idle devices, and calls deprecated parts of torch.
pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(many workers|available but not used)", "ignore::FutureWarning"
)
PACKAGES = ["lightning", "pytorch_lightning"]


def import_framework(package):
    return importlib.import_module("lightning.pytorch" if package == "lightning" else package)


def make_data_module(package, sampler, **options):
    data_module_class = importlib.import_module(f"typicality.torch.{package}").DataModule
    return data_module_class(text.WORD_DATA, sampler, collate_fn=text.pad_batch, **options)


def fit_lightning(package, data, *, has_validation_step=False, **options):
    framework = import_framework(package)

    class Module(framework.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = text.make_language_model()
            self.validation_count = 0

        def training_step(self, batch, _):
            return text.compute_mean_loss(self.model, *([batch] if isinstance(batch, dict) else batch))

        def configure_optimizers(self):
            return toy.make_optimizer(self)

        if has_validation_step:

            def validation_step(self, *_):
                self.validation_count += 1

    module = Module()
    disabled = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    options = dict.fromkeys(disabled, False) | {"max_epochs": 1} | options
    framework.Trainer(accelerator="cpu", num_sanity_val_steps=0, **options).fit(module, data)
    return module


@pytest.fixture
def make_accelerator():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield lambda **options: Accelerator(cpu=True, **options)
    AcceleratorState._reset_state(reset_partial_state=True)


def fit_accelerate(accelerator, loader):
    model = text.make_language_model()
    model, optimizer = accelerator.prepare(model, toy.make_optimizer(model))
    for batch in prepare(accelerator, loader) if isinstance(loader, Loader) else accelerator.prepare(loader):
        accelerator.backward(text.compute_mean_loss(model, *([batch] if isinstance(batch, dict) else batch)))
        optimizer.step()
        optimizer.zero_grad()
    return model


def make_stock_loader():
    """Return a DataLoader of the same batches, in the same order within each, which bfloat16 depends on."""
    batches = [rows.indices.tolist() for _, rows in make_loader(text.WeightedSampler())]
    return DataLoader(text.WORD_DATA, batch_sampler=batches, collate_fn=text.pad_batch)


def compute_weighted_parameters():
    """Train on the weighted sum of each row's own loss, divided by the weighted mean token count."""
    model = text.make_language_model()
    optimizer = toy.make_optimizer(model)
    for rows, weights in text.WeightedSampler(text.WEIGHTS).batches(0):
        optimizer.zero_grad()
        token_count = weights @ [len(text.TEXTS[row]) - 1 for row in rows] / weights.mean()
        for row, weight in zip(rows, weights, strict=True):
            loss = text.compute_token_losses(model, text.pad_batch([text.WORD_DATA[row]]), "sum")
            (loss * float(weight / token_count)).backward()
        optimizer.step()
    return toy.flatten_parameters(model)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("package", PACKAGES)
def test_lightning_unit_weights_give_the_stock_parameters_without_warnings(package, precision):
    expected = fit_lightning(package, make_stock_loader(), precision=precision)
    actual = fit_lightning(package, make_data_module(package, text.WeightedSampler()), precision=precision)
    torch.testing.assert_close(toy.flatten_parameters(actual), toy.flatten_parameters(expected))


@pytest.mark.parametrize("precision", ["no", "bf16"])
def test_accelerate_unit_weights_give_the_stock_parameters(make_accelerator, precision):
    expected = fit_accelerate(make_accelerator(mixed_precision=precision), make_stock_loader())
    actual = fit_accelerate(make_accelerator(mixed_precision=precision), make_loader(text.WeightedSampler()))
    torch.testing.assert_close(toy.flatten_parameters(actual), toy.flatten_parameters(expected))


def test_weights_give_the_weighted_sum_of_row_gradients(make_accelerator):
    models = [
        fit_lightning(package, make_data_module(package, text.WeightedSampler(text.WEIGHTS)))
        for package in PACKAGES
    ]
    models.append(fit_accelerate(make_accelerator(), make_loader(text.WeightedSampler(text.WEIGHTS))))
    expected = compute_weighted_parameters()
    for model in models:
        torch.testing.assert_close(toy.flatten_parameters(model), expected)


@pytest.mark.parametrize("package", PACKAGES)
def test_lightning_runs_the_validation_loader(package):
    data = make_data_module(package, text.WeightedSampler(), validation=DataLoader(range(3)))
    assert fit_lightning(package, data, has_validation_step=True).validation_count == 3


def get_toy_text(item):
    return text.WORD_DATA[item[1] % text.ROW_COUNT]


def test_stream_trains_alike_under_lightning_and_accelerate(make_accelerator, tmp_path):
    stream = Stream(shards.open_webdataset(shards.write_tar_shards(tmp_path)), get_toy_text)
    data_module_class = importlib.import_module("typicality.torch.lightning").DataModule
    data_module, loader = (
        loader_class(stream, StratifiedSampler(shards.INDEX, 70), collate_fn=text.pad_batch)
        for loader_class in (data_module_class, Loader)
    )
    parameters = toy.flatten_parameters(fit_lightning("lightning", data_module))
    torch.testing.assert_close(parameters, toy.flatten_parameters(fit_accelerate(make_accelerator(), loader)))
    assert not torch.equal(parameters, toy.flatten_parameters(text.make_language_model()))


def test_data_module_of_the_other_package_raises():
    with pytest.raises(InputError, match=r"from typicality\.torch\.pytorch_lightning"):
        fit_lightning("pytorch_lightning", make_data_module("lightning", text.WeightedSampler()))


@pytest.mark.parametrize("package", PACKAGES)
def test_lightning_logs_metrics_every_n_optimizer_steps(package, tmp_path):
    logger = import_framework(package).loggers.CSVLogger(tmp_path)
    data = make_data_module(package, text.WeightedSampler())
    fit_lightning(package, data, logger=logger, log_every_n_steps=2, accumulate_grad_batches=2)
    records = csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines())
    coverages = {int(record["step"]): float(record["sampler/coverage"]) for record in records}
    assert coverages == pytest.approx({1: 4 / 7, 3: 1})


class RecordingTracker(GeneralTracker):
    name = "recording"
    requires_logging_directory = False
    tracker = None

    def __init__(self):
        super().__init__()
        self.records = {}

    def log(self, values, step):
        self.records[step] = values


def test_accelerate_adds_metrics_to_the_logged_values(make_accelerator):
    tracker = RecordingTracker()
    accelerator = make_accelerator(log_with=tracker)
    accelerator.init_trackers("project")
    loader = prepare(accelerator, Loader(toy.DATA, toy.make_sampler("static", batch_size=3)))
    for _, rows in loader:
        accelerator.log({"loss": 1.0}, step=10 * rows.step)
    assert all(values["loss"] == 1 for values in tracker.records.values())
    coverages = {
        step: values["sampler/coverage"] for step, values in tracker.records.items() if len(values) > 1
    }
    assert coverages == pytest.approx({0: 3 / 201, 500: 153 / 201})
