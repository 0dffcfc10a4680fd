"""The study's CNN in ordinary torch, as the reference for its numba implementation."""

import numpy as np
import torch
from torch import nn

from typicality.core.types import Array

from .cnn import CONV1_CHANNELS, CONV2_CHANNELS, HIDDEN_WIDTH, IMAGE_SIZE, KERNEL_SIZE, shift_images


class TorchCNN:
    """Has the same two methods as `CNN`."""

    def __init__(self, optimizer: str, seed: int) -> None:
        torch.manual_seed(seed)
        self.rng = np.random.default_rng(seed)
        self.network = nn.Sequential(
            *(nn.Conv2d(1, CONV1_CHANNELS, KERNEL_SIZE, stride=2), nn.ReLU()),
            *(nn.Conv2d(CONV1_CHANNELS, CONV2_CHANNELS, KERNEL_SIZE, stride=2), nn.ReLU()),
            *(
                nn.Flatten(),
                nn.Linear(16 * CONV2_CHANNELS, HIDDEN_WIDTH),
                nn.ReLU(),
                nn.Linear(HIDDEN_WIDTH, 10),
            ),
        )
        self.network.to(memory_format=torch.channels_last)
        if optimizer == "adam":
            self.optimizer = torch.optim.Adam(self.network.parameters(), fused=True)
        else:
            self.optimizer = torch.optim.SGD(self.network.parameters(), momentum=0.9, fused=True)

    @torch.no_grad()
    def predict(self, x: Array) -> Array:
        images = torch.from_numpy(x).reshape(-1, 1, IMAGE_SIZE, IMAGE_SIZE)
        return torch.cat([self.network(part) for part in images.split(250)]).numpy()

    def step(self, x: Array, y: Array, weights: Array, rate: float) -> tuple[torch.Tensor, torch.Tensor]:
        """Take one step on the weighted mean loss, and return each row's own loss and logits."""
        outputs = self.network(torch.from_numpy(shift_images(x, self.rng))[:, None])
        losses = nn.functional.cross_entropy(outputs, torch.from_numpy(y), reduction="none")
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.zero_grad()
        (losses * torch.from_numpy(weights)).mean().backward()
        self.optimizer.step()
        return losses.detach(), outputs
