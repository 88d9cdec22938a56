"""Kinds of mistake that fusing libraries have shipped. Near misses of patterns are in test_patterns.py."""

import numpy as np
import pytest
from support.oracle import assert_same, assert_ulps, assert_within, kinds, quietly, read, whole, wide

import vkfuse as vf

P = np.float32([[1, 2], [3, 4]])
V = np.float32([10, 20])


def floats(*values):
    return vf.asarray(np.float32(values))


def integers(*values):
    return vf.asarray(np.int32(values))


@pytest.mark.parametrize(
    "expression",
    [
        "(p + 1) * 2", "p * 2 + 1", "10 - p", "p - 10", "12 / p", "2 ** p", "p ** 3", "xp.maximum(p, 2) + 1", "p / 0",
        "p + v", "p * v[:, None]", "p * p", "v - p * v[::-1]",
    ],
)  # fmt: skip
def test_an_epilogue_keeps_its_order_sides_and_operands(provider, expression):
    result = eval(expression, {"xp": vf, "p": vf.asarray(P) @ np.eye(2, dtype=np.float32), "v": vf.asarray(V)})
    assert kinds(result) == ["matmul_epilogue"]
    with quietly():
        assert_ulps(read(provider, result), eval(expression, {"xp": np, "p": wide(P), "v": wide(V)}))


def test_views_of_a_product_are_not_dropped(provider):
    p = vf.asarray(P) @ np.eye(2, dtype=np.float32)
    doubled, symmetric = read(provider, vf.diag(p) * 2, p + p.T)
    assert_same(doubled, np.float32([2, 8]))
    assert_same(symmetric, P + P.T)


def test_a_transpose_is_not_a_reshape(provider):
    assert_same(read(provider, vf.explained_variance(P, vf.diag(floats(1, 2)))), np.float32([19, 36]))


def test_upsampling_is_not_tiling(provider):
    upsampled = vf.broadcast_to(vf.asarray(P)[:, None, :, None], (2, 2, 2, 2)).reshape(4, 4)
    assert_same(read(provider, upsampled + 0), P.repeat(2, 0).repeat(2, 1))


def test_nothing_is_lost_to_cancellation(provider):
    variance, log1p, tanh = read(
        provider, floats(5000, 5001, 5002).var(), vf.log1p(floats(1e-8)), vf.tanh(floats(1e-6))
    )
    assert_within(variance, 2 / 3, 1e-5 * 2 / 3)
    assert_ulps(log1p, [1e-8])
    assert_ulps(tanh, [1e-6])


def test_large_arguments_keep_their_values(provider):
    tanh, sin, sinh = read(provider, vf.tanh(floats(100)), vf.sin(floats(1e10)), vf.sinh(floats(89)))
    assert_same(tanh, np.float32([1]))
    assert_ulps(sin, [-0.48750603])
    assert_ulps(sinh, np.sinh([89.0]))


@pytest.mark.parametrize("gamma", [1.8, -1.8, np.inf, np.nan])
def test_one_exponent_for_zeros_among_other_values(provider, gamma):
    x = np.float32([0, -0.0, 1, 0.3, 7, -2, np.inf, -np.inf, np.nan, 0])
    with quietly():
        expected = wide(x) ** wide(np.float32(gamma))
    assert_ulps(actual := read(provider, vf.asarray(x) ** gamma), expected, 16)
    assert_same(np.signbit(actual[:2]) & (actual[:2] == 0), [False, False])


def test_powers_of_negative_numbers_and_zero(provider):
    assert_ulps(read(provider, floats(-2, -2, -2, 0) ** floats(2, 3, 0.5, 0)), [4, -8, np.nan, 1], 16)
    assert_same(read(provider, floats(0, -3, np.nan) ** 0), np.float32([1, 1, 1]))


def test_nan_spreads_unless_it_is_to_be_skipped(provider):
    x = floats(1, np.nan, 3)
    assert_same(read(provider, x.max(), x.min(), vf.nanmean(x), vf.nanmax(x)), np.float32([np.nan, np.nan, 2, 3]))
    assert_same(read(provider, vf.maximum(x, 0), vf.minimum(0, x)), np.float32([[1, np.nan, 3], [0, np.nan, 0]]))


def test_integers_floor_and_never_pass_through_floats(provider):
    results = read(provider, integers(-1) % 768, integers(-7) // 2, integers(7) // 0, integers(16777217) + 0)
    assert_same(results, np.int32([[767], [-4], [0], [16777217]]))


def test_ties_round_to_even(provider):
    assert_same(read(provider, vf.round(floats(0.5, 1.5, 2.5))), np.float32([0, 2, 2]))


@pytest.mark.parametrize("dtype", ["int32", "uint8", "bool", "float16"])
def test_a_cast_inside_a_chain_really_rounds(provider, dtype):
    x = np.float32([0, 0.3, 1.7, 100.0625, 127.51])
    result = (vf.asarray(x) * 2).astype(dtype).astype("float32") + 1
    assert kinds(result) == ["elementwise"]
    assert_same(read(provider, result), (x * 2).astype(dtype).astype("float32") + 1)


@pytest.mark.parametrize(
    "expression",
    [
        "ones((0, 3)) + 1", "ones(0).sum()", "ones((2, 0)) @ ones((0, 3))", "ones((0, 2)) @ ones((2, 3))",
        "ones((0, 3)).sum(axis=0)", "ones((0, 3)).max(axis=1)", "ones((0, 3)).mean(axis=0)", "ones(0).var()",
        "xp.nanmean(ones((2, 0)), axis=1)", "ones(0).all()", "ones(0).any()", "ones(4)[3:1] * 2",
        "ones(4)[9:].sum() + 1",
        "ones((0, 3)).T.reshape(3, 0, 5)", "ones(1) + ones(0)", "xp.diag(ones(0), 1)", "xp.diag(ones((2, 2)), 5)",
        "ones(()) + 1", "ones(()).sum()", "ones(()).var()", "ones(())[None] * ones(3)", "ones(3)[1] * ones(3)[2]",
    ],
)  # fmt: skip
def test_empty_and_zero_dimensional_arrays(provider, expression):
    result = eval(expression, {"xp": vf, "ones": lambda shape: vf.asarray(np.ones(shape, np.float32))})
    with quietly():
        assert_same(read(provider, result), eval(expression, {"xp": np, "ones": lambda s: np.ones(s, np.float32)}))


@pytest.mark.both_gpus
def test_more_elements_than_one_axis_of_workgroups_holds(provider):
    x = np.resize(np.arange(251, dtype=np.uint8), 65535 * 256 + 1)
    assert np.array_equal(read(provider, vf.asarray(x).astype("float32") + 1), x + np.float32(1))


def test_a_dot_product_longer_than_a_shader_may_loop(provider):
    ones = vf.asarray(np.ones(70_000, np.float32))
    assert_same(read(provider, ones @ ones), np.float32(70_000))


@pytest.mark.both_gpus
def test_more_live_arrays_than_a_device_has_allocations(provider):
    arrays = [vf.asarray(np.full(3, number, np.float32)) for number in range(5000)]
    assert vf.stats()["arrays"] >= 5000
    assert_same(read(provider, arrays[0] + arrays[2500] + arrays[4999]), np.full(3, 7499, np.float32))


def test_more_inputs_to_one_chain_than_a_shader_has_bindings(provider):
    inputs = [whole(33, seed=seed) for seed in range(40)]
    assert_same(read(provider, sum(map(vf.asarray, inputs))), sum(inputs))


def _read_only(x, _):
    x.flags.writeable = False
    return x


def _mapped(x, folder):
    np.save(folder / "x.npy", x)
    return np.load(folder / "x.npy", mmap_mode="r")


_HOST_FORMS = {
    "transposed": lambda x, _: x.T,
    "strided": lambda x, _: x[::2, 1::3],
    "reversed": lambda x, _: x[::-1, ::-1],
    "broadcast": lambda x, _: np.broadcast_to(x[0], x.shape),
    "big-endian": lambda x, _: x.astype(">f4"),
    "unaligned": lambda x, _: np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(x.shape),
    "read-only": _read_only,
    "memory-mapped": _mapped,
}


@pytest.mark.both_gpus
@pytest.mark.parametrize("form", _HOST_FORMS)
def test_any_host_array_arrives_as_a_clean_copy(provider, form, tmp_path):
    for rows in (5, 1500):
        x = _HOST_FORMS[form](whole(rows, 19), tmp_path)
        assert_same(read(provider, vf.asarray(x) + 1), x.astype(np.float32) + 1)


@pytest.mark.both_gpus
def test_figures_are_counted(provider):
    before = vf.stats()
    x = vf.asarray(whole(1000))
    for number in range(3):
        (x + number).numpy()
    after = vf.stats()
    counted = {name: after[name] - before[name] for name in ("uploaded_bytes", "downloaded_bytes", "plans_run")}
    assert counted == {"uploaded_bytes": 4000, "downloaded_bytes": 12000, "plans_run": 3}
    assert after["groups_run"][provider] - before["groups_run"][provider] == 3
