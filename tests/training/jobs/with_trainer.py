"""Training scenarios under the Hugging Face Trainer, for any world size."""

import torch.distributed as dist
import transformers

from training import text, toy
from training.launch import capture_error
from typicality.torch.transformers import Trainer


class StockTrainer(transformers.Trainer):
    def _get_train_sampler(self, *_):
        return text.get_first_epoch_rows()


def fit(
    directory,
    sampler=None,
    model=None,
    data=text.WORD_DATA,
    collate=text.pad_batch,
    trainer_class=Trainer,
    **options,
):
    """Train with `trainer_class` or, without a sampler, with the stock trainer on the stratified batches."""
    world_size = dist.get_world_size() if dist.is_initialized() else 1
    resume = options.pop("resume", None)
    settings = {
        "per_device_train_batch_size": text.BATCH_SIZE // world_size,
        "gradient_accumulation_steps": 2,
    }
    settings |= {"optim": "sgd", "learning_rate": 0.5, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    settings |= {"num_train_epochs": 1, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
    loss_function = options.pop("compute_loss_func", None)
    args = transformers.TrainingArguments(directory, **settings | {"seed": 0} | options)
    model = model or text.make_language_model()
    batches = []
    model.register_forward_pre_hook(
        lambda _, __, kwargs: batches.append(kwargs["input_ids"].tolist()), with_kwargs=True
    )
    arguments = {"model": model, "args": args, "train_dataset": data, "data_collator": collate}
    arguments["compute_loss_func"] = loss_function
    trainer = StockTrainer(**arguments) if sampler is None else trainer_class(**arguments, sampler=sampler)
    trainer.train(resume)
    return {"parameters": toy.flatten_parameters(model), "batches": batches}


def run_and_resume(directory, kind):
    def train(**options):
        sampler = toy.make_sampler(kind, text.INDEX, text.BATCH_SIZE)
        return fit(directory / kind, sampler, num_train_epochs=3, dataloader_num_workers=1, **options)

    uninterrupted = train(save_strategy="steps", save_steps=2)
    dist.barrier()
    steps = {6: 11, 8: 14}  # optimizer step -> completed batches
    return uninterrupted, {
        batch_count: train(resume=str(directory / kind / f"checkpoint-{n}"))
        for n, batch_count in steps.items()
    }


def run_scenarios(directory):
    return {
        "stock": fit(directory)["parameters"],
        "typicality": fit(directory, text.WeightedSampler())["parameters"],
        "weighted": fit(directory, text.WeightedSampler(text.WEIGHTS))["parameters"],
        "experts": [
            fit(directory, sampler, text.make_mixture_of_experts())["parameters"]
            for sampler in (None, text.WeightedSampler())
        ],
        "uneven": fit(directory, text.make_uneven_sampler(), data=text.WORD_DATA[:49])["parameters"],
        "unsharded": capture_error(lambda: fit(directory, text.WeightedSampler().shard(0, 1))),
    } | {kind: run_and_resume(directory, kind) for kind in toy.KINDS}
