"""Trains a small convolutional network on scikit-learn's 1,797 handwritten digits.

    python examples/digits.py [SEED]

A quarter of the images are held out, and are looked at once, after the last step. It needs scikit-learn for the data.
"""

import math
import sys

import numpy as np
from sklearn.datasets import load_digits

import vkfuse as vf
from vkfuse import nn

EPOCHS, BATCH, PEAK_RATE = 12, 64, 0.01
# Output channels first, as in PyTorch.
LAYERS = {"conv": (16, 1, 3, 3), "hidden": (64, 16 * 4 * 4), "output": (10, 64)}

optimizer = vf.optim.AdamW()


def initial(rng, shape):
    return rng.standard_normal(shape) * math.sqrt(2 / math.prod(shape[1:])), vf.zeros(shape[0])


def predict(params, images):
    x = nn.max_pool2d(nn.relu(nn.conv2d(images, *params["conv"], padding=1)), 2)
    x = nn.relu(nn.linear(x.reshape(len(x), -1), *params["hidden"]))
    return nn.linear(x, *params["output"])


def loss(params, images, labels):
    return nn.cross_entropy(predict(params, images), labels, label_smoothing=0.1)


@vf.jit
def step(params, state, images, labels, lr):
    """Both passes and the update are one plan."""
    value, grads = vf.value_and_grad(loss)(params, images, labels)
    return value, *optimizer.update(params, grads, state, lr)


def main(seed):
    digits, shuffler, rng = load_digits(), np.random.default_rng(seed), vf.random.default_rng(seed)
    images, labels = np.float32(digits.images[:, None] / 16), digits.target
    held_out, training = np.split(shuffler.permutation(len(labels)), [len(labels) // 4])

    params = {name: initial(rng, shape) for name, shape in LAYERS.items()}
    state, batches = optimizer.init(params), len(training) // BATCH
    for epoch in range(EPOCHS):
        lr = PEAK_RATE * (1 + math.cos(math.pi * epoch / EPOCHS)) / 2
        for rows in shuffler.permutation(training)[: batches * BATCH].reshape(batches, BATCH):
            value, params, state = step(params, state, images[rows], labels[rows], lr)
        print(f"epoch {epoch + 1}: loss {value:.3f}")

    right = int((predict(params, vf.asarray(images[held_out])).argmax(1) == labels[held_out]).sum())
    print(f"{right} of {len(held_out)} held-out digits right ({right / len(held_out):.1%}) on {vf.stats()['provider']}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 0)
