"""Read a batch's rows from a dataset. A TensorDataset takes one operation per tensor instead of per row."""

from typing import Any

import torch
from torch.utils.data import Dataset, Subset, TensorDataset

from typicality.torch.data.dataset_fields import unwrap_subsets


def fetch_items(dataset: Any, rows: list[int]) -> Any:
    """Return what a DataLoader passes to its collate function."""
    get_items = getattr(dataset, "__getitems__", None)
    return get_items(rows) if get_items else [dataset[row] for row in rows]


class BatchedTensorDataset(Dataset[Any]):
    """Returns the batches that default collation produces from a TensorDataset or a Subset of one."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    @staticmethod
    def supports_dataset(dataset: Any) -> bool:
        """Subclasses are not supported, since they may transform each item."""
        while type(dataset) is Subset:
            dataset = dataset.dataset
        return type(dataset) is TensorDataset and all(t.layout == torch.strided for t in dataset.tensors)

    def __getitems__(self, rows: list[int]) -> list[torch.Tensor]:
        dataset, rows = unwrap_subsets(self._dataset, rows)
        indices = torch.tensor(rows) % len(dataset)  # a Subset may have negative indices
        return [tensor.index_select(0, indices.to(tensor.device)) for tensor in dataset.tensors]
