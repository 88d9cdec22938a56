"""The example on a narrow network with random weights. tests/pytorch has the real ones."""

import runpy
from collections import Counter

import numpy as np
from safetensors.numpy import save_file
from support import layers, resnets
from support.plans import lazy, planned_kinds


def _weights(width=6):
    rng, weights = np.random.default_rng(0), {}

    def layer(conv, norm, *shape):
        weights[f"{conv}.weight"] = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        weights.update({f"{norm}.{key}": rng.uniform(0.5, 1.5, shape[0]) for key in ("running_var", "weight")})
        weights.update({f"{norm}.{key}": rng.normal(0, 0.2, shape[0]) for key in ("running_mean", "bias")})

    layer("conv1", "bn1", width, 3, 7, 7)
    for index in range(8):
        name, before, width = f"layer{index // 2 + 1}.{index % 2}", width, width * (1 + (index in (2, 4, 6)))
        layer(f"{name}.conv1", f"{name}.bn1", width, before, 3, 3)
        layer(f"{name}.conv2", f"{name}.bn2", width, width, 3, 3)
        if width != before:
            layer(f"{name}.downsample.0", f"{name}.downsample.1", width, before, 1, 1)
    weights |= {"fc.weight": rng.normal(0, 0.1, (10, width)), "fc.bias": rng.normal(0, 1, 10)}
    return {key: values.astype(np.float32) for key, values in weights.items()}


def test_workers_serve_one_copy_of_the_weights(start_daemon, tmp_path):
    daemon, weights = start_daemon(), _weights()
    save_file(weights, tmp_path / "weights.safetensors")
    logits, printed = resnets.served(tmp_path, resnets.PHOTOS * 4, "--weights", tmp_path / "weights.safetensors")
    expected = np.tile(resnets.logits(layers, weights, resnets.inputs(resnets.PHOTOS)), (4, 1))
    np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-5 * abs(expected).max())
    assert f"flower.jpg: ImageNet class {expected[1].argmax()} " in printed
    photos_nbytes = 8 * 224 * 224 * 3
    assert daemon.status()["uploaded_bytes"] - photos_nbytes < 1.1 * sum(each.nbytes for each in weights.values())


def test_only_pooling_takes_passes_beside_the_products():
    weights = {key: lazy(*values.shape) for key, values in _weights(64).items()}
    found = Counter(planned_kinds(runpy.run_path(resnets.EXAMPLE)["resnet18"](weights, lazy(64, 3, 224, 224))))
    assert found == {"convolution": 20, "elementwise": 1, "reduction": 1, "matmul_epilogue": 1}
