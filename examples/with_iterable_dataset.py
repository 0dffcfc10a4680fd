"""A Hugging Face IterableDataset. Run: python examples/with_iterable_dataset.py"""

import datasets
import torch
import torch.nn.functional as F

import typicality
from digits import TRAIN, X, Y, make_model, print_accuracy
from typicality.torch import Loader

if __name__ == "__main__":
    index = typicality.build(X[TRAIN], labels=Y[TRAIN], ids=list(TRAIN))
    table = datasets.Dataset.from_dict({"id": list(TRAIN), "x": X[TRAIN], "y": Y[TRAIN]})
    dataset = table.to_iterable_dataset(num_shards=6).with_format("torch")  # or load_dataset(streaming=True)

    loader = Loader(dataset, typicality.AdaptiveSampler(index, batch_size=50, epochs=3))
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(3):
        for batch, rows in loader:
            loss = rows.loss(F.cross_entropy(model(batch["x"]), batch["y"], reduction="none"))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    print_accuracy(model)
