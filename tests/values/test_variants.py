"""Every variant of the GPU kernels gives the same answers, whoever chose it."""

import numpy as np
import pytest
from support.daemons import vkfuse
from support.oracle import assert_same, assert_ulps, read, whole, wide

import vkfuse as vf
from vkfuse_providers.tuning import FAMILIES
from vkfuse_providers.tuning.speeds import UNMEASURED


def variants(result):
    (group,) = vf.explain(result).groups
    return set(group.variants.split(","))


def check(result, expected, *chosen):
    assert variants(result) >= set(chosen)
    assert_same(read(vf.stats()["provider"], result), expected)


@pytest.mark.parametrize("threads", [64, 1024])
def test_the_variants_that_shapes_seldom_choose(start_daemon, threads):
    forced = "join=shared,loads=2,run=8,buffers=single,fusion=staged,product=tiles,rare_operands=inline"
    start_daemon("vulkan", variants=forced, workgroup_size=threads)
    x, y = whole(1100, 1003), whole(1003, 3)
    lazy = vf.asarray(x)
    check(lazy.sum(axis=0), x.sum(axis=0), "join=shared", "loads=2")
    check(lazy.T + 1, x.T + 1, "transpose=tiled")
    check(lazy - lazy.max(axis=1, keepdims=True), x - x.max(axis=1, keepdims=True), "fusion=staged")
    check(lazy[:, :99] @ y[:99] + 1, x[:, :99] @ y[:99] + 1, "product=tiles", "buffers=single", "fusion=staged")
    check(vf.cumulative_sum(lazy[:3], axis=1), x[:3].cumsum(axis=1))
    check(vf.sort(lazy[:5].reshape(-1)), np.sort(x[:5].ravel()))
    sines = vf.sin(lazy[0] * 1e4)
    assert "rare_operands=inline" in variants(sines)
    assert_ulps(read("vulkan", sines), np.sin(wide(x[0] * 1e4)))


def test_long_runs_that_load_together(start_daemon):
    start_daemon("vulkan", variants="run=4,loads=2,transpose=linear")
    x = whole(4099, 8191, dtype=np.int8)
    check(vf.asarray(x).T + 1, x.T + 1, "run=4", "loads=2", "transpose=linear")


def test_rows_that_load_their_weights_last(start_daemon):
    start_daemon("vulkan", variants="run=8")
    for length in (768, 1001):
        x, gain = whole(19, length), whole(length)
        lazy = vf.asarray(x)
        check((lazy - lazy.sum(1, keepdims=True)) * gain, (x - x.sum(1, keepdims=True)) * gain, "run=8")


@pytest.mark.parametrize("tile", ["128x64x16", "64x128x16"])
def test_forced_tiles_and_splits(start_daemon, tile):
    start_daemon("vulkan", variants=f"product=tiles,tile={tile},split_k=3")
    a, b = whole(1153, 100), whole(100, 131)
    check(vf.asarray(a) @ b - 1, a @ b - 1, f"tile={tile}", "split_k=3")


@pytest.mark.parametrize(
    "tile",
    [each for each in UNMEASURED.tiles["tiles"] if each.teams > 1],
    ids=lambda x: x.name,
)
def test_tiles_whose_threads_share_out_the_terms(start_daemon, tile):
    start_daemon("vulkan", variants=f"product=tiles,tile={tile.name},split_k=1")
    a, b = whole(37, 420), whole(420, 68)
    check(vf.asarray(a) @ b - 1, a @ b - 1, f"tile={tile.name}")
    check(vf.asarray(b).T[:, 1:] @ vf.asarray(a).T[1:], b.T[:, 1:] @ a.T[1:], f"tile={tile.name}")


def test_a_profile_is_made_once_for_a_class_of_shapes_and_kept(start_daemon, tmp_path):
    daemon = start_daemon("kompute", selection="profile", cache_dir=tmp_path, variants="join=shared")

    def run(rows):
        x = whole(rows, 200)
        check(vf.asarray(x).sum(axis=1), x.sum(axis=1))
        return vf.stats()["groups_profiled"]

    assert [run(400), run(400), run(408), run(16), run(4000)] == [1, 1, 1, 1, 2]
    daemon.stop()
    daemon.start()
    daemon.use()
    assert run(416) == 0
    assert {"join=shared"} < variants(vf.asarray(whole(400, 200)).sum(axis=1))


def test_shaders_are_dumped_even_from_the_cache(start_daemon, tmp_path):
    for folder in (tmp_path / "first $one", tmp_path / "second"):
        start_daemon("vulkan", dump_shaders=folder)
        read("vulkan", vf.tanh(vf.asarray(whole(9))))
        (source,) = (path for path in folder.glob("*.comp") if "tanh_f32(v0)" in path.read_text())
        assert source.with_suffix(".spv").read_bytes()[:4] == b"\x03\x02\x23\x07"
        assert len(list(folder.glob(f"{source.stem}.256-*.constants"))) == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--variants", "tiles=64x64x16"], ", ".join(FAMILIES)),
        (["--variants", "tile=64"], ", ".join(FAMILIES["tile"])),
        (["--workgroup-size", "1024", "--device-limits", "shared_nbytes=16384"], "allows 512"),
    ],
)
def test_a_wrong_setting_is_refused_with_its_cause(options, cause):
    done = vkfuse("serve", "--provider", "vulkan", *options)
    assert done.returncode == 1
    assert cause in " ".join(done.stderr.split())
