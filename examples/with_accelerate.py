"""Accelerate, with gradient accumulation. Run: python (or accelerate launch) examples/with_accelerate.py"""

import torch
import torch.nn.functional as F
from accelerate import Accelerator, DataLoaderConfiguration

import typicality
from digits import load_training_data, make_model, print_accuracy
from typicality.torch import Loader
from typicality.torch.accelerate import prepare

if __name__ == "__main__":
    config = DataLoaderConfiguration(split_batches=True)  # batch_size counts all processes
    accelerator = Accelerator(gradient_accumulation_steps=2, dataloader_config=config)
    dataset, index = load_training_data()
    loader = prepare(accelerator, Loader(dataset, typicality.AdaptiveSampler(index, batch_size=32, epochs=5)))
    model = make_model()
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=0.01))

    for _ in range(5):
        for (x, y), rows in loader:
            with accelerator.accumulate(model):
                accelerator.backward(rows.loss(F.cross_entropy(model(x), y, reduction="none")))
                optimizer.step()
                optimizer.zero_grad()

    print_accuracy(accelerator.unwrap_model(model))
