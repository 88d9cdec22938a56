"""Eight worker processes classify photographs with one resident copy of ResNet-18.

    pip install safetensors huggingface-hub
    python examples/resnet.py photo.jpg ...

The weights are timm/resnet18.a1_in1k (Wightman, Touvron and Jégou, "ResNet strikes back"; Apache-2.0), from the Hugging
Face Hub unless --weights names a file. They are published once, and stay in the daemon for later runs.
"""

import argparse
import functools
import hashlib
import multiprocessing
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import vkfuse as vf
from vkfuse import nn

WORKERS = 8
SIDE, CROP_SHARE = 224, 0.95
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def resnet18(weights: Mapping[str, vf.Array], images: vf.Array) -> vf.Array:
    """Each convolution is one kernel with its batch norm, its shortcut and its ReLU."""

    def layer(x: vf.Array, conv: str, norm: str, stride: int) -> vf.Array:
        filters = weights[f"{conv}.weight"]
        y = nn.conv2d(x, filters, stride=stride, padding=filters.shape[-1] // 2)
        mean, var, gain, bias = (weights[f"{norm}.{key}"] for key in ("running_mean", "running_var", "weight", "bias"))
        return nn.batch_norm(y, mean, var, gain, bias)

    x = nn.max_pool2d(nn.relu(layer(images, "conv1", "bn1", 2)), 3, stride=2, padding=1)
    for block in (f"layer{stage}.{number}" for stage in (1, 2, 3, 4) for number in (0, 1)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        shortcut = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if stride == 2 else x
        y = nn.relu(layer(x, f"{block}.conv1", f"{block}.bn1", stride))
        x = nn.relu(layer(y, f"{block}.conv2", f"{block}.bn2", 1) + shortcut)
    return nn.linear(x.mean(axis=(2, 3)), weights["fc.weight"], weights["fc.bias"])


def publish(path: Path) -> str:
    """Returns the weights' name, which follows from the file's contents."""
    with path.open("rb") as file:
        name = f"resnet18/{hashlib.file_digest(file, 'sha256').hexdigest()[:16]}"
    if name not in vf.published():
        vf.publish(name, {key: vf.asarray(x, np.float32) for key, x in load_file(path).items() if x.dtype.kind == "f"})
    return name


@functools.cache
def model(name: str) -> Callable[[NDArray[np.uint8]], vf.Array]:
    weights = vf.lookup(name)
    mean, std = vf.asarray(MEAN), vf.asarray(STD)
    return vf.jit(lambda pixels: resnet18(weights, ((pixels / 255 - mean) / std).transpose(2, 0, 1)[None])[0])


def read_photo(path: Path) -> NDArray[np.uint8]:
    with Image.open(path) as opened:
        photo = ImageOps.exif_transpose(opened).convert("RGB")
    side = int(SIDE / CROP_SHARE)
    margin = (side - SIDE) // 2
    return np.asarray(ImageOps.fit(photo, (side, side)))[margin : margin + SIDE, margin : margin + SIDE]


def classify(name: str, path: Path) -> NDArray[np.float32]:
    return model(name)(read_photo(path)).numpy()


def download() -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))


def main() -> None:
    parser = argparse.ArgumentParser(description="Classify photographs with ResNet-18 in eight processes.")
    parser.add_argument("photos", nargs="+", type=Path)
    parser.add_argument("--weights", type=Path, help="a safetensors file")
    parser.add_argument("--logits", type=Path, help="a .npy file for the logits, a row for each photograph")
    arguments = parser.parse_args()

    name = publish(arguments.weights or download())
    with multiprocessing.Pool(WORKERS) as pool:
        logits = np.stack(pool.map(functools.partial(classify, name), arguments.photos, chunksize=1))
    for path, chances in zip(arguments.photos, nn.softmax(logits, dim=1).numpy(), strict=True):
        print(f"{path}: ImageNet class {chances.argmax()} ({chances.max():.0%})")
    stats = vf.stats()
    print(f"{stats['resident_bytes'] / 2**20:.0f} MiB resident on {stats['provider']} for {WORKERS} workers")
    if arguments.logits:
        np.save(arguments.logits, logits)


if __name__ == "__main__":
    main()
