"""WebDataset shards. Run: python examples/with_webdataset.py"""

import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
import webdataset as wds

import typicality
from digits import TRAIN, X, Y, make_model, print_accuracy
from typicality.torch import Loader

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        keys = [f"{row:05}" for row in TRAIN]
        with wds.ShardWriter(f"{directory}/digits-%03d.tar", maxcount=250, verbose=0) as writer:
            for row, key in zip(TRAIN, keys, strict=True):
                writer.write({"__key__": key, "npy": X[row].numpy(), "cls": int(Y[row])})
        urls = sorted(map(str, Path(directory).glob("*.tar")))
        index = typicality.build(X[TRAIN], labels=Y[TRAIN], ids=keys)

        dataset = wds.WebDataset(urls, shardshuffle=100).shuffle(1000).decode().to_tuple("npy", "cls")
        loader = Loader(dataset, typicality.AdaptiveSampler(index, batch_size=50, epochs=3))
        model = make_model()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        for _ in range(3):
            for (x, y), rows in loader:
                loss = rows.loss(F.cross_entropy(model(x), y, reduction="none"))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()

    print_accuracy(model)
