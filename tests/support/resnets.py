"""ResNet-18 on any library with the functions of `vf.nn`, and the example that serves it."""

import runpy
import subprocess
import sys
from importlib.resources import files

import numpy as np

from support.daemons import ROOT

EXAMPLE = ROOT / "examples" / "resnet.py"
PHOTOS = [files("sklearn.datasets.images") / name for name in ("china.jpg", "flower.jpg")]


def inputs(photos):
    read_photo = runpy.run_path(EXAMPLE)["read_photo"]
    pixels = np.stack([read_photo(each) for each in photos])
    return ((pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(0, 3, 1, 2)


def logits(library, weights, x):
    def normed(x, name):
        keys = ("running_mean", "running_var", "weight", "bias")
        return library.batch_norm(x, *(weights[f"{name}.{key}"] for key in keys))

    x = library.relu(normed(library.conv2d(x, weights["conv1.weight"], None, 2, 3), "bn1"))
    x = library.max_pool2d(x, 3, 2, 1)
    for index in range(8):
        name, shrinks = f"layer{index // 2 + 1}.{index % 2}", index in (2, 4, 6)
        y = normed(library.conv2d(x, weights[f"{name}.conv1.weight"], None, 1 + shrinks, 1), f"{name}.bn1")
        y = normed(library.conv2d(library.relu(y), weights[f"{name}.conv2.weight"], None, 1, 1), f"{name}.bn2")
        if shrinks:
            x = normed(library.conv2d(x, weights[f"{name}.downsample.0.weight"], None, 2), f"{name}.downsample.1")
        x = library.relu(x + y)
    return library.linear(library.adaptive_avg_pool2d(x, 1)[..., 0, 0], weights["fc.weight"], weights["fc.bias"])


def served(folder, photos, *options):
    """The example's logits and what it prints."""
    command = [sys.executable, EXAMPLE, *photos, "--logits", folder / "logits.npy", *options]
    printed = subprocess.check_output(command, text=True, timeout=280)
    return np.load(folder / "logits.npy"), printed
