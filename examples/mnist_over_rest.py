"""Index MNIST on a running service, then train on TypicalitySampler's batches with SGD and with Adam.

Run `typicality serve`, then: python examples/mnist_over_rest.py mnist.npz
The file must contain x_train, y_train, x_test and y_test, as Keras's mnist.npz does.
"""

import sys

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import typicality

EPOCHS = 3


def convert_to_tensors(images, labels):
    return torch.tensor(images).flatten(1) / 255, torch.tensor(labels).long()


data = dict(np.load(sys.argv[1]))
with typicality.Client() as client:
    index = client.build(data["x_train"], labels=data["y_train"], name="mnist")

x_train, y_train = convert_to_tensors(data["x_train"], data["y_train"])
x_test, y_test = convert_to_tensors(data["x_test"], data["y_test"])
dataset = TensorDataset(x_train, y_train)

for optimizer_class, learning_rate in ((torch.optim.SGD, 0.3), (torch.optim.Adam, 0.002)):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(x_train.shape[1], 128), nn.ReLU(), nn.Linear(128, 10))
    optimizer = optimizer_class(model.parameters(), lr=learning_rate)
    loader = DataLoader(dataset, batch_sampler=typicality.TypicalitySampler(index, batch_size=50))
    for _ in range(EPOCHS):
        for x, y in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
    accuracy = (model(x_test).argmax(dim=1) == y_test).float().mean()
    print(f"{optimizer_class.__name__}: held-out accuracy {accuracy:.3f}")
