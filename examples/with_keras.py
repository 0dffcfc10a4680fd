"""Keras 3, with any back end. Run: KERAS_BACKEND=torch python examples/with_keras.py"""

import keras
from sklearn.datasets import load_digits

import typicality
from typicality.keras import PyDataset

if __name__ == "__main__":
    pixels, labels = load_digits(return_X_y=True)
    x, y = pixels[:1500] / 16, labels[:1500]
    index = typicality.build(x, labels=y)

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")])
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(PyDataset(x, y, typicality.StratifiedSampler(index, batch_size=50)), epochs=3, verbose=0)

    _, accuracy = model.evaluate(pixels[1500:] / 16, labels[1500:], verbose=0)
    print(f"held-out accuracy {accuracy:.3f}")
