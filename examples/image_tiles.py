"""A process pool normalises the contrast of each tile of a picture.

    python examples/image_tiles.py photo.jpg result.png

The picture is uploaded once. Arrays go to the workers and come back by reference, and only the result is downloaded.
"""

import argparse
import itertools
import multiprocessing

import numpy as np
from PIL import Image, ImageOps

import vkfuse as vf

TILE = 256


def normalise(picture: vf.Array, top: int, left: int) -> vf.Array:
    tile = picture[top : top + TILE, left : left + TILE]
    even = vf.image_normalize(tile, axis=(0, 1), eps=1.0, gain=48, bias=128)
    return vf.clip(even + 0.5, 0, 255).astype(np.uint8)


def main() -> None:
    parser = argparse.ArgumentParser(description="Normalise the contrast of each tile of a picture.")
    parser.add_argument("picture")
    parser.add_argument("result")
    arguments = parser.parse_args()

    with Image.open(arguments.picture) as opened:
        picture = vf.asarray(np.asarray(ImageOps.exif_transpose(opened).convert("RGB")))
    height, width, _ = picture.shape
    corners = list(itertools.product(range(0, height, TILE), range(0, width, TILE)))
    with multiprocessing.Pool(4) as pool:
        tiles = pool.starmap(normalise, [(picture, top, left) for top, left in corners])

    result = vf.zeros(picture.shape, dtype=np.uint8)
    for (top, left), tile in zip(corners, tiles, strict=True):
        result[top : top + TILE, left : left + TILE] = tile
    Image.fromarray(result.numpy()).save(arguments.result)
    print(f"normalised {len(tiles)} tiles on {vf.stats()['provider']}")


if __name__ == "__main__":
    main()
