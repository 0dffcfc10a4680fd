"""Training scenarios under Accelerate."""

from accelerate import Accelerator, DataLoaderConfiguration
from torch.optim.lr_scheduler import LinearLR
from torch.utils.data import DataLoader

from training import text, toy
from training.launch import capture_error
from typicality.torch import Loader
from typicality.torch.accelerate import prepare


def make_accelerator(split_batches=True):
    config = DataLoaderConfiguration(split_batches=split_batches)
    return Accelerator(cpu=True, gradient_accumulation_steps=2, dataloader_config=config)


def fit(loader, epochs=1, resume=None, checkpoints=None):
    accelerator = make_accelerator()
    model = text.make_language_model()
    batches = []
    optimizer = toy.make_optimizer(model)
    model, optimizer, scheduler = accelerator.prepare(model, optimizer, LinearLR(optimizer, 1, 0.1, 12))
    is_typicality_loader = isinstance(loader, Loader)
    loader = prepare(accelerator, loader) if is_typicality_loader else accelerator.prepare(loader)
    if resume:
        accelerator.load_state(resume)
    for _ in range(loader.epoch if is_typicality_loader else 0, epochs):
        for item in loader:
            batch, rows = item if is_typicality_loader else (item, None)
            with accelerator.accumulate(model):
                accelerator.backward(text.compute_mean_loss(model, batch, rows))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            batches.append(batch["input_ids"].tolist())
            if checkpoints and accelerator.sync_gradients:
                accelerator.save_state(checkpoints / str(len(batches)))
    return {"parameters": toy.flatten_parameters(model), "batches": batches}


def make_loader(sampler, **options):
    return Loader(text.WORD_DATA, sampler, collate_fn=text.pad_batch, **options)


def run_and_resume(directory, kind):
    def train(**options):
        sampler = toy.make_sampler(kind, text.INDEX, text.BATCH_SIZE)
        return fit(make_loader(sampler, num_workers=1, persistent_workers=True), 3, **options)

    return train(checkpoints=directory / kind), {
        batch_count: train(resume=directory / kind / str(batch_count)) for batch_count in (11, 14)
    }


def run_scenarios(directory):
    def iterate_plain_loader():
        sampler = toy.make_sampler("static", text.INDEX, text.BATCH_SIZE)
        loader = DataLoader(text.WORD_DATA, batch_sampler=sampler, collate_fn=text.pad_batch)
        return list(make_accelerator(False).prepare(loader))

    typicality_loader = make_loader(text.WeightedSampler())
    stock_loader = DataLoader(
        text.WORD_DATA, text.BATCH_SIZE, sampler=text.get_first_epoch_rows(), collate_fn=text.pad_batch
    )
    return {
        "stock": fit(stock_loader)["parameters"],
        "typicality": fit(make_loader(text.WeightedSampler()))["parameters"],
        "plain, by default": capture_error(iterate_plain_loader),
        "unchanged by prepare": make_accelerator().prepare(typicality_loader) is typicality_loader,
        "unsharded": capture_error(lambda: fit(make_loader(text.WeightedSampler().shard(0, 1)))),
        "without split_batches": capture_error(
            lambda: prepare(make_accelerator(False), make_loader(text.WeightedSampler()))
        ),
    } | {kind: run_and_resume(directory, kind) for kind in toy.KINDS}
