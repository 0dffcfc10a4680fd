"""Softmax regression in plain numpy. A JAX loop has the same structure. Run: python examples/with_numpy.py"""

import numpy as np
from sklearn.datasets import load_digits

import typicality

X, y = load_digits(return_X_y=True)
X = X / 16
index = typicality.build(X, labels=y).subset(range(1500))  # the other rows are held out
sampler = typicality.AdaptiveSampler(index, batch_size=50, epochs=10)

W = np.zeros((64, 10))
for epoch in range(10):
    for rows, weights in sampler.batches(epoch):
        probabilities = np.exp(X[rows] @ W)
        probabilities /= probabilities.sum(axis=1, keepdims=True)
        one_hot = np.eye(10)[y[rows]]
        sampler.update(rows, -np.log((probabilities * one_hot).sum(axis=1)))
        W -= X[rows].T @ ((probabilities - one_hot) * weights[:, None]) / len(rows)

print(f"held-out accuracy {np.mean((X[1500:] @ W).argmax(axis=1) == y[1500:]):.3f}")
