"""A subclass of the sentence-transformers trainer that logs the metrics of `ContrastiveBatches`."""

from typing import Any

import sentence_transformers

from typicality.samplers import ContrastiveSampler
from typicality.torch.sentence_transformers.batch_sampler import ContrastiveBatches
from typicality.torch.transformers.metrics import add_sampler_metrics


class SentenceTransformerTrainer(sentence_transformers.SentenceTransformerTrainer):  # type: ignore[misc]
    """A `SentenceTransformerTrainer` that logs the metrics of a `ContrastiveBatches` batch sampler.

    It takes the stock trainer's arguments. It also passes the epoch to the samplers when several processes
    resume within an epoch, which the stock trainer does for no batch sampler.

    Example:
        args.batch_sampler = ContrastiveBatches(dataset, index)
        SentenceTransformerTrainer(model, args, train_dataset=dataset, loss=loss).train()
    """

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        for name, sampler in self._get_samplers().items():
            add_sampler_metrics(logs, sampler, f"sampler/{name}".removesuffix("/"))
        super().log(logs, start_time)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        for sampler in self._get_samplers().values():
            sampler.seek(int(self.state.epoch))
        return super().get_resumed_dataloader(dataloader, num_batches)

    def _get_samplers(self) -> dict[str, ContrastiveSampler]:
        batch_sampler = self.args.batch_sampler
        return batch_sampler.samplers if isinstance(batch_sampler, ContrastiveBatches) else {}
