"""Normalise a stack of images and find their principal components, on all GPUs of this machine.

    python examples/dask_pca.py images.npy out.npz --components 8

The file holds one array of shape (images, height, width), and may be larger than all memory: it is read twice, a chunk
at a time. If a daemon is lost on the way, Dask computes its chunks again.
"""

import argparse

import dask
import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import vkfuse as vf
import vkfuse.dask


def as_rows(images):
    return vf.image_normalize(images).reshape(len(images), -1).astype(vf.float32, copy=False)


def leading(covariance, count):
    variances, axes = vf.linalg.eigh(covariance)
    return variances[::-1][:count], axes[:, ::-1][:, :count]


def project(rows, mean, axes):
    return (rows - mean) @ axes


def pca(images, count):
    """The variances, the axes as columns, and each image's scores."""
    _, height, width = images.shape
    meta = vf.empty((0, 0))
    rows = images.map_blocks(as_rows, drop_axis=2, chunks=(images.chunks[0], height * width), meta=meta)
    # A step of its own: in one graph with the scores, every chunk would be kept until the axes are known.
    mean, covariance = dask.compute(*vkfuse.dask.mean_and_cov(rows))
    variances, axes = dask.delayed(leading)(covariance, count).compute()
    scores = da.map_blocks(project, rows, mean=mean, axes=axes, chunks=(rows.chunks[0], count), meta=meta)
    # Joined by NumPy, since all scores together need not fit into one daemon either.
    return np.asarray(variances), np.asarray(axes), scores.to_backend("numpy").compute()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("images")
    parser.add_argument("out")
    parser.add_argument("--components", type=int, default=8)
    parser.add_argument("--chunk", default="64MiB", help="how much of the file a task takes")
    parser.add_argument("--workers", type=int, default=2, help="at least one for each GPU")
    parser.add_argument("--runtime-dirs", nargs="+", help="use these daemons, and not one for each GPU")
    given = parser.parse_args()
    images = vkfuse.dask.load(given.images, chunks=(given.chunk, -1, -1))
    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=given.workers, **local) as cluster, Client(cluster) as client:
        client.register_plugin(vkfuse.dask.Daemons(runtime_dirs=given.runtime_dirs))
        variances, axes, scores = pca(images, given.components)
    np.savez(given.out, variances=variances, axes=axes, scores=scores)
    print(f"{len(variances)} components of {len(scores)} images, in {images.npartitions} chunks")


if __name__ == "__main__":
    main()
