"""Training scenarios under Lightning, for any world size."""

import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from training import text, toy
from training.launch import capture_error
from typicality.torch.lightning import DataModule


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = text.make_language_model()
        self.batches = []

    def training_step(self, batch, _):
        batch, rows = (batch, None) if isinstance(batch, dict) else batch
        self.batches.append(batch["input_ids"].tolist())
        loss = text.compute_mean_loss(self.model, batch, rows)
        self.log("loss", loss, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch, _):
        self.log("held_out", text.compute_mean_loss(self.model, batch), sync_dist=True)

    def configure_optimizers(self):
        return toy.make_optimizer(self)


def fit(data, epochs=1, resume=None, checkpoints=None, **options):
    world_size = dist.get_world_size() if dist.is_initialized() else 1
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=world_size,
        strategy="ddp" if world_size > 1 else "auto",
        max_epochs=epochs,
        accumulate_grad_batches=2,
        callbacks=checkpoints,
        enable_checkpointing=checkpoints is not None,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    module = Module()
    trainer.fit(module, data, ckpt_path=resume)
    return {"parameters": toy.flatten_parameters(module), "batches": module.batches}


def make_data_module(sampler, **options):
    return DataModule(text.WORD_DATA, sampler, collate_fn=text.pad_batch, **options)


def run_and_resume(directory, kind):
    """Train once, then resume from checkpoints in mid-epoch, at a last batch and after validation."""

    def train(**options):
        validation = DataLoader(text.WORD_DATA[:4], batch_size=4, collate_fn=text.pad_batch)
        sampler = toy.make_sampler(kind, text.INDEX, text.BATCH_SIZE)
        return fit(make_data_module(sampler, validation=validation, num_workers=1), 3, **options)

    step_checkpoint = ModelCheckpoint(directory / kind, "{step}", every_n_train_steps=2, save_top_k=-1)
    uninterrupted = train(
        checkpoints=[
            step_checkpoint,
            ModelCheckpoint(directory / kind, "{epoch}", save_top_k=-1, every_n_epochs=1),
        ]
    )
    names = {"step=6": 11, "step=8": 14, "epoch=0": 7}  # checkpoint -> completed batches
    return uninterrupted, {
        batch_count: train(resume=directory / kind / f"{name}.ckpt") for name, batch_count in names.items()
    }


def run_scenarios(directory):
    rank_batches = (
        torch.tensor(text.get_first_epoch_rows())
        .view(-1, 2, text.BATCH_SIZE // 2)[:, dist.get_rank()]
        .tolist()
    )
    stock_loader = DataLoader(text.WORD_DATA, batch_sampler=rank_batches, collate_fn=text.pad_batch)
    sampler = toy.make_sampler("static", text.INDEX, text.BATCH_SIZE)
    plain_loader = DataLoader(text.WORD_DATA, batch_sampler=sampler, collate_fn=text.pad_batch)
    return {
        "stock": fit(stock_loader, use_distributed_sampler=False)["parameters"],
        "typicality": fit(make_data_module(text.WeightedSampler()))["parameters"],
        "plain, by default": capture_error(lambda: fit(plain_loader)),
        "plain": fit(plain_loader, use_distributed_sampler=False)["parameters"],
        "overfit": capture_error(lambda: fit(make_data_module(text.WeightedSampler()), overfit_batches=1)),
        "unsharded": capture_error(lambda: fit(make_data_module(text.WeightedSampler().shard(0, 1)))),
    } | {kind: run_and_resume(directory, kind) for kind in toy.KINDS}
