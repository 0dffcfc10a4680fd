"""Measure the time per training step of Lightning, Accelerate, Keras, streams and Mixup, beside stock code.

python -m benchmarks.adapters DATA    (a directory that contains mnist.npz)
"""

import gc
import logging
import os
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import typicality
from benchmarks.allocator import retain_freed_memory
from benchmarks.loader import NormalizingDataset
from benchmarks.measuring import load_dataset, make_parser, print_header, print_row
from typicality.torch import Loader, Rows

ROW_COUNT = 4096
BATCH_SIZE = 64
SHARD_COUNT = 8


def make_model():
    torch.manual_seed(0)
    layers = [nn.Flatten(), nn.Unflatten(1, (1, 28, 28))]
    for in_channels, out_channels in [(1, 16), (16, 32)]:
        layers += [nn.Conv2d(in_channels, out_channels, 3, stride=2, padding=1), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 49, 256), nn.ReLU(), nn.Linear(256, 10))


def compute_loss(model, batch, mix=None):
    """Return the loss of a batch from either a DataLoader or a Loader."""
    batch, rows = batch if not isinstance(batch, dict) and isinstance(batch[1], Rows) else (batch, None)
    x, y = (batch["image"] / 255, batch["label"]) if isinstance(batch, dict) else batch
    if mix is not None:
        x, y = mix(x.view(-1, 1, 28, 28), y)
    logits = model(x)
    if rows is None:
        return F.cross_entropy(logits, y)
    return rows.loss(F.cross_entropy(logits, y, reduction="none"))


def make_loader(dataset, sampler):
    return DataLoader(dataset, BATCH_SIZE, shuffle=True) if sampler is None else Loader(dataset, sampler)


def train_epoch(model, optimizer, loader, backward=torch.autograd.backward, mix=None):
    for batch in loader:
        backward(compute_loss(model, batch, mix))
        optimizer.step()
        optimizer.zero_grad()


def prepare_loop(loader, **options):
    model = make_model()
    return partial(train_epoch, model, torch.optim.Adam(model.parameters()), loader, **options)


# Each of these returns a function that trains for one epoch, with stock code if `sampler` is None.


def prepare_lightning(x, y, directory, sampler):
    import lightning

    from typicality.torch.lightning import DataModule

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = make_model()

        def training_step(self, batch, _):
            loss = compute_loss(self.model, batch)
            self.log("loss", loss, batch_size=BATCH_SIZE)
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    dataset = NormalizingDataset(x, y)
    data = make_loader(dataset, None) if sampler is None else DataModule(dataset, sampler)
    options = dict.fromkeys(["enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    logger = lightning.pytorch.loggers.CSVLogger(directory)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=0, logger=logger, **options)
    module = Module()

    def fit_epoch():
        trainer.fit_loop.max_epochs += 1
        trainer.fit(module, data)

    return fit_epoch


def prepare_accelerate(x, y, directory, sampler):
    from accelerate import Accelerator

    from typicality.torch.accelerate import prepare

    accelerator = Accelerator(cpu=True)
    model = make_model()
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    loader = make_loader(NormalizingDataset(x, y), sampler)
    loader = accelerator.prepare(loader) if sampler is None else prepare(accelerator, loader)
    return partial(train_epoch, model, optimizer, loader, accelerator.backward)


def prepare_keras(x, y, directory, sampler):
    if isinstance(sampler, typicality.AdaptiveSampler):
        return None
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    from typicality.keras import PyDataset

    model = keras.Sequential([keras.Input(x.shape[1:]), keras.layers.TorchModuleWrapper(make_model())])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    x, y = (x / 255).numpy(), y.numpy()
    if sampler is None:
        return partial(model.fit, x, y, BATCH_SIZE, verbose=0)
    return partial(model.fit, PyDataset(x, y, sampler), verbose=0)


def prepare_mixup(x, y, directory, sampler):
    from torchvision.transforms.v2 import MixUp

    return prepare_loop(make_loader(NormalizingDataset(x, y), sampler), mix=MixUp(num_classes=10))


def prepare_webdataset(x, y, directory, sampler):
    import webdataset as wds

    if not any(directory.glob("*.tar")):
        with wds.ShardWriter(f"{directory}/%d.tar", maxcount=ROW_COUNT // SHARD_COUNT, verbose=0) as writer:
            for row in range(ROW_COUNT):
                writer.write({"__key__": str(row), "png": x[row].view(28, 28).numpy(), "cls": int(y[row])})
    dataset = wds.WebDataset(sorted(map(str, directory.glob("*.tar"))), shardshuffle=100)
    dataset = dataset.shuffle(2000).decode("l").to_tuple("png", "cls")
    return prepare_loop(DataLoader(dataset, BATCH_SIZE) if sampler is None else Loader(dataset, sampler))


def prepare_iterable_dataset(x, y, directory, sampler):
    import datasets
    from PIL import Image

    images = [Image.fromarray(pixels) for pixels in x.view(-1, 28, 28).numpy()]
    table = datasets.Dataset.from_dict({"id": range(ROW_COUNT), "image": images, "label": y})
    dataset = table.to_iterable_dataset(SHARD_COUNT).with_format("torch")
    if sampler is None:
        return prepare_loop(DataLoader(dataset.shuffle(seed=0, buffer_size=2000), BATCH_SIZE))
    return prepare_loop(Loader(dataset, sampler))


ADAPTERS = {
    "Lightning": prepare_lightning,
    "Accelerate": prepare_accelerate,
    "Keras": prepare_keras,
    "torchvision's MixUp": prepare_mixup,
    "WebDataset": prepare_webdataset,
    "IterableDataset": prepare_iterable_dataset,
}


def measure_epochs(epoch_functions, round_count):
    """Return each function's CPU seconds per round. A round calls them all, in random order."""
    rng = np.random.default_rng(0)
    for run_epoch in epoch_functions:
        run_epoch()  # the first calls are slow
    gc.freeze()
    seconds = np.zeros((len(epoch_functions), round_count))
    for round_seconds in seconds.T:
        for i in rng.permutation(len(epoch_functions)):
            start = time.process_time()
            epoch_functions[i]()
            round_seconds[i] = time.process_time() - start
    gc.unfreeze()
    return seconds


def format_overhead(seconds, stock_seconds):
    overheads = (seconds - stock_seconds) / stock_seconds.mean()
    return f"{overheads.mean():+.1%} ± {overheads.std(ddof=1) / np.sqrt(len(overheads)):.1%}"


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=6, help="the number of timed epochs of each variant")
    parser.add_argument("--adapters", nargs="+", choices=ADAPTERS, default=list(ADAPTERS))
    args = parser.parse_args()
    torch.set_num_threads(1)
    retain_freed_memory()
    warnings.filterwarnings("ignore", module="lightning")
    x, y = (torch.from_numpy(array[:ROW_COUNT]) for array in load_dataset(args.data, "mnist"))
    y = y.long()
    index = typicality.build(x, labels=y, ids=np.arange(ROW_COUNT), quality="fast")
    print_header("Adapter", "Stock step, ms", "`StratifiedSampler`", "`AdaptiveSampler`")
    for name in args.adapters:
        samplers = [
            None,
            typicality.StratifiedSampler(index, BATCH_SIZE),
            typicality.AdaptiveSampler(index, BATCH_SIZE, epochs=args.rounds + 1),
        ]
        with tempfile.TemporaryDirectory() as directory:
            functions = [ADAPTERS[name](x, y, Path(directory), sampler) for sampler in samplers]
            stock_seconds, *other_seconds = measure_epochs([*filter(None, functions)], args.rounds)
        overheads = [format_overhead(seconds, stock_seconds) for seconds in other_seconds]
        milliseconds = stock_seconds.mean() * 1000 * BATCH_SIZE / ROW_COUNT
        print_row(name, f"{milliseconds:.1f}", *[*overheads, "not supported"][:2])


if __name__ == "__main__":
    main()
