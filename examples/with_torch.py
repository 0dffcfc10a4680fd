"""A plain loop that resumes from checkpoint.pt, under any number of processes.

Run: python examples/with_torch.py, or torchrun --nproc-per-node 2 examples/with_torch.py
"""

import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F

import typicality
from digits import load_training_data, make_model, print_accuracy
from typicality.torch import Loader

EPOCHS = 10
CHECKPOINT = Path("checkpoint.pt")

if __name__ == "__main__":
    dataset, index = load_training_data()
    model = replica = make_model()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        replica = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    loader = Loader(dataset, typicality.AdaptiveSampler(index, batch_size=50, epochs=EPOCHS))

    components = {"model": model, "optimizer": optimizer, "loader": loader}
    if CHECKPOINT.exists():
        for name, state in torch.load(CHECKPOINT).items():
            components[name].load_state_dict(state)

    for _ in range(loader.epoch, EPOCHS):
        for (x, y), rows in loader:
            optimizer.zero_grad()
            rows.loss(F.cross_entropy(replica(x), y, reduction="none")).backward()
            optimizer.step()
            if rows.step % 10 == 0 and loader.sampler.ranks.rank == 0:
                # Write, then rename, so that an interrupted save leaves the previous checkpoint intact.
                temporary_path = CHECKPOINT.with_suffix(".part")
                states = {name: component.state_dict() for name, component in components.items()}
                torch.save(states, temporary_path)
                temporary_path.replace(CHECKPOINT)

    print_accuracy(model)
    if dist.is_initialized():
        dist.destroy_process_group()
