"""Shared by the torch examples: scikit-learn's digits, a train and held-out split, and a small MLP."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import Subset, TensorDataset

import typicality

pixels, labels = load_digits(return_X_y=True)
X = torch.tensor(pixels / 16, dtype=torch.float32)
Y = torch.tensor(labels)
TRAIN = range(1500)
HELD_OUT = range(1500, len(X))


def load_training_data():
    """Return the training dataset and its index. Row i of the index describes row i of the dataset."""
    dataset = Subset(TensorDataset(X, Y), TRAIN)
    index = typicality.build(X, labels=Y).subset(TRAIN)
    return dataset, index


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def print_accuracy(model):
    predictions = model.cpu()(X[HELD_OUT]).argmax(dim=1)
    accuracy = (predictions == Y[HELD_OUT]).float().mean()
    print(f"held-out accuracy {accuracy:.3f}")
