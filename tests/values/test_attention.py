"""Attention is one group however it is spelt, and gives what its steps would."""

import random

import numpy as np
import pytest
from support import layers
from support.oracle import assert_within, kinds, normal, quietly, read, whole, wide

import vkfuse as vf
from vkfuse import nn

LEAST = np.finfo(np.float32).min


def softmax(xp, x, axis=-1):
    powers = xp.exp(x - x.max(axis=axis, keepdims=True))
    return powers / powers.sum(axis=axis, keepdims=True)


def cleaned(xp, weights):
    return xp.where(xp.isnan(weights), 0.0, weights)


# Each gives the weights, from queries, keys, a bias and a mask of bools.
SPELLINGS = {
    "bare": lambda xp, q, k, bias, seen: softmax(xp, q @ k.mT),
    "BERT": lambda xp, q, k, bias, seen: softmax(xp, q @ k.mT / 3.0 + bias),
    "exported": lambda xp, q, k, bias, seen: cleaned(xp, softmax(xp, bias + (q * 0.5) @ (0.25 * k.mT))),
    "GPT-2": lambda xp, q, k, bias, seen: softmax(xp, xp.where(seen, q @ k.mT * 0.25, float(LEAST)) + bias),
    "masked_fill": lambda xp, q, k, bias, seen: softmax(xp, xp.where(seen, -np.inf, q @ k.mT + bias)),
}


def check(provider, weigh, q, k, v, bias, seen, finish=lambda x: x):
    """A score's error is a share of its terms, and the weights have that much of their own."""
    lazy = [vf.asarray(x) for x in (q, k, bias, seen)]
    result = finish(weigh(vf, *lazy) @ vf.asarray(v))
    found = kinds(result)
    with quietly():
        weights = weigh(np, wide(q), wide(k), wide(bias), seen)
        terms = np.nan_to_num(abs(wide(q)) @ abs(wide(k)).mT, posinf=0).max(axis=-1, keepdims=True)
        bound = (2e-6 + 4e-7 * terms) * (np.nan_to_num(weights) @ np.nan_to_num(abs(wide(v)), posinf=0)) + 1e-44
        assert_within(read(provider, result), finish(weights @ wide(v)), finish(bound))
    return found


def operands(*batch, length=37, count=70, width=12, columns=9):
    q, k, v = normal(*batch, length, width), normal(*batch, count, width, seed=1), normal(*batch, count, columns)
    return q, k, v, normal(count), normal(length, count) > -0.5


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling(provider, spelling):
    found = check(provider, SPELLINGS[spelling], *operands(2, 3))
    assert found == ["elementwise"] * (spelling == "masked_fill") + ["attention"]


@pytest.mark.parametrize(
    ("length", "count", "width", "columns"), [(1, 200, 64, 64), (33, 64, 32, 32), (5, 129, 130, 131), (2, 3, 3, 2)]
)
def test_sizes_around_the_blocks(provider, length, count, width, columns):
    given = operands(2, length=length, count=count, width=width, columns=columns)
    assert check(provider, SPELLINGS["BERT"], *given) == ["attention"]


@pytest.mark.parametrize(("length", "count", "width"), [(1, 1, 1), (1, 300, 8), (3, 5, 300)])
def test_one_matrix_of_an_unusual_shape(provider, length, count, width):
    check(provider, SPELLINGS["BERT"], *operands(length=length, count=count, width=width))


def test_heads_are_split_and_joined_without_a_copy(provider):
    def heads(x):
        return x.reshape(2, 21, 3, 8).swapaxes(1, 2)

    def layer(xp, x):
        q, k, v = (heads(x[..., start : start + 24]) for start in (0, 24, 48))
        return (softmax(xp, q @ k.mT * 0.25) @ v).swapaxes(1, 2).reshape(2, 21, 24)

    result = layer(vf, vf.asarray(x := normal(2, 21, 72))) @ vf.asarray(np.eye(24, dtype=np.float32))
    assert kinds(result) == ["attention", "matmul_epilogue"]
    assert_within(read(provider, result), layer(np, wide(x)), 1e-5)


ENDINGS = {
    "joined": lambda y: y.reshape(2, 3, 5, 4).swapaxes(1, 2).reshape(10, 12),
    "joined otherwise": lambda y: y.reshape(3, 2, 5, 4).swapaxes(1, 2).reshape(15, 8),
    "swapped": lambda y: y.swapaxes(0, 1).reshape(5, 24),
    "summed": lambda y: (y[1:] * 2).sum(axis=0),
    "as it is": lambda y: y,
}


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("softmax_shape", [(6, 5, 7), (2, 3, 5, 7)])
def test_heads_may_be_parted_from_the_batch_only_for_the_mask(provider, ending, softmax_shape):
    def layer(xp, q, k, v, bias):
        scores = ((q @ k.mT).reshape(2, 3, 5, 7) + bias).reshape(softmax_shape)
        return ENDINGS[ending](softmax(xp, scores).reshape(6, 5, 7) @ v)

    given = *operands(6, length=5, count=7, columns=4)[:3], normal(2, 1, 5, 7)
    result = layer(vf, *map(vf.asarray, given))
    assert kinds(result)[0] == "attention" and (ending != "joined" or len(kinds(result)) == 1)
    assert_within(read(provider, result), layer(np, *map(wide, given)), 2e-5)


@pytest.mark.both_gpus
@pytest.mark.parametrize("spelling", ["BERT", "exported"])
def test_numbers_at_the_edges(provider, spelling):
    q, k, v, _, seen = operands(8)
    bias = np.zeros((8, 37, 70), np.float32)
    bias[0, 0], bias[0, 1, :64], bias[0, 2, 64:], bias[0, 3, 1:] = -np.inf, -np.inf, -np.inf, LEAST
    bias[1, 0, 3], bias[1, 1, 66], bias[1, 2, 5], bias[1, 3, 69] = np.nan, np.nan, np.inf, np.inf
    bias[2, :, 65], bias[2, ::2, 2] = 1e4, 2e4
    v[3, 69, 0], v[3, 1, 1], v[3, 2, 2], bias[3, 0], bias[3, 1, 69] = np.inf, np.nan, -np.inf, -np.inf, -np.inf
    v[4], v[5] = 3e38, v[5] * 1e-36
    q[6, 4, 0], q[7] = np.nan, q[7] * 300
    assert check(provider, SPELLINGS[spelling], q, k, v, bias, seen) == ["attention"]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_query_that_sees_no_key_gives_zeros(provider, dtype):
    q, k, v, _, seen = (x.astype(dtype) if x.dtype != bool else x for x in operands(2))
    seen[3] = False
    result = nn.scaled_dot_product_attention(*map(vf.asarray, (q, k, v, seen)), is_causal=True)
    assert "attention" in kinds(result)
    with quietly():
        scores = np.where(seen & np.tri(37, 70, dtype=bool), wide(q) @ wide(k).mT * 12**-0.5, -np.inf)
        weights = cleaned(np, softmax(np, scores))
    # Tensor cores take the weights rounded to float16.
    expected, rounded = weights @ wide(v), (dtype == np.float16) * weights @ abs(wide(v)) / 2
    assert_within(read(provider, result), expected, 1e-5 + np.finfo(dtype).eps * (abs(expected) + rounded), dtype)
    assert not result[..., 3, :].any()


def places(xp, scores):
    return xp.arange(scores.shape[-2])[:, None], xp.arange(scores.shape[-1])


# Each hides keys by their place, from the scores and the places of the queries and the keys.
TRIANGLES = {
    "tri": lambda xp, s, i, j: xp.where(xp.tri(*s.shape[-2:], dtype=bool), s, -np.inf),
    "tril": lambda xp, s, i, j: xp.where(xp.tril(xp.ones(s.shape[-2:], dtype=bool), k=2), s, -np.inf),
    "triu": lambda xp, s, i, j: xp.where(xp.triu(xp.ones(s.shape[-2:], dtype=bool), k=1), -np.inf, s),
    "rows of nothing": lambda xp, s, i, j: xp.where(j < i - 3, s, -np.inf),
    "a window": lambda xp, s, i, j: xp.where((j > i + 9) & (i + 20 >= j), s, -np.inf),
    "outside a window": lambda xp, s, i, j: xp.where((j < 2 * i) | ~(j < i + 30), -np.inf, s),
    "only a start": lambda xp, s, i, j: xp.where(j >= i, s, -np.inf),
    "far bounds": lambda xp, s, i, j: xp.where((j <= (i - 5) * 2**40) & (j > (i - 30) * 2**40), s, -np.inf),
}


@pytest.mark.providers("cpu")
@pytest.mark.parametrize("triangle", TRIANGLES)
def test_keys_that_are_hidden_by_their_place_need_no_mask(provider, triangle):
    def weigh(xp, q, k, bias, seen):
        return softmax(xp, TRIANGLES[triangle](xp, scores := q @ k.mT + bias, *places(xp, scores)))

    q, k, v, bias, seen = operands(2, length=300, count=1100)
    k[0, 1099], v[1, 0, 1], v[1, 1099, 2] = np.nan, np.inf, np.nan
    assert check(provider, weigh, q, k, v, bias, seen)[-1] == "attention"
    result = weigh(vf, *map(vf.asarray, (q, k, bias, seen))) @ v
    assert not any("(300, 1100)" in str(group) for group in vf.explain(result).groups if group.kind != "attention")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_steps_round_as_they_are_spelt(provider, dtype):
    """Beside a bias of 2048 or more, the scores are whole numbers at best."""
    dtype = getattr(vf, dtype)
    q, k, v = ((whole(2, count, 8, seed=count) / 4).astype(dtype) for count in (21, 40, 40))
    bias = np.full(40, 2048 if dtype == np.float16 else 128, dtype)
    result = nn.softmax(vf.asarray(q) @ vf.asarray(k).mT / 4 + bias, -1) @ v
    assert kinds(result) == ["attention"]
    weights = softmax(np, wide(((wide(q) @ wide(k).mT).astype(dtype) / dtype.type(4)).astype(dtype) + bias))
    assert_within(read(provider, result), weights @ wide(v), float(vf.finfo(dtype).eps) * weights @ abs(wide(v)), dtype)


def test_shared_heads_are_not_copied(provider):
    q, k, v = normal(2, 6, 3, 8), normal(2, 2, 700, 8), normal(2, 2, 700, 8, seed=1)
    result = nn.scaled_dot_product_attention(*map(vf.asarray, (q, k, v)), enable_gqa=True)
    joined = result.swapaxes(1, 2).reshape(2, 3, 48)
    assert kinds(joined) == ["attention"]
    expected = layers.scaled_dot_product_attention(wide(q), wide(k), wide(v), enable_gqa=True)
    assert_within(read(provider, joined), expected.swapaxes(1, 2).reshape(2, 3, 48), 1e-6)


def causal_gradients(q, k, v, grad):
    weights = softmax(np, np.where(np.tri(len(q), len(k), dtype=bool), q @ k.T / 2, -np.inf))
    slopes = weights * (grad @ v.T - (grad * (weights @ v)).sum(axis=1, keepdims=True)) / 2
    return slopes @ k, slopes.T @ q, weights.T @ grad


@pytest.mark.parametrize("name", ["cpu", "vulkan"])
def test_the_scores_need_not_fit_in_memory(start_daemon, name):
    start_daemon(name, **{"host_memory_limit" if name == "cpu" else "memory_limit": "16MiB"})
    q, k, v = (normal(2300, 4, seed=seed).astype(np.float16) for seed in range(3))
    result = nn.scaled_dot_product_attention(*map(vf.asarray, (q, k, v)), is_causal=True)
    expected = layers.scaled_dot_product_attention(wide(q), wide(k), wide(v), is_causal=True)
    assert_within(read(name, result), expected, 2e-3, np.float16)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_nor_need_they_where_the_steps_run_one_by_one(start_daemon, dtype):
    """The blocks end within a head and between heads, and the result has its heads joined."""
    start_daemon("vulkan", memory_limit="16MiB")
    for heads, length in ((1, 1301), (19, 251)):
        q, k, v = (normal(2, heads, length, 4, seed=seed).astype(dtype) for seed in range(3))
        seen = normal(2, 1, 1, length) > -1
        result = nn.scaled_dot_product_attention(*map(vf.asarray, (q, k, v, seen)), is_causal=True)
        expected = layers.scaled_dot_product_attention(wide(q), wide(k), wide(v), seen & np.tri(length, dtype=bool))
        joined = [x.transpose(0, 2, 1, 3).reshape(2, length, -1) for x in (result, expected)]
        assert_within(read("vulkan", joined[0]), joined[1], 100 * np.finfo(dtype).eps, dtype)


def test_nor_need_they_for_the_gradient(start_daemon):
    """They would take 128 MiB."""
    start_daemon("cpu", host_memory_limit="112MiB")
    q, k, v, grad = (normal(5793, 4, seed=seed) for seed in range(4))

    def loss(q, k, v):
        return (nn.scaled_dot_product_attention(q, k, v, is_causal=True) * grad).sum()

    found = read("cpu", *vf.grad(loss, argnums=(0, 1, 2))(*map(vf.asarray, (q, k, v))))
    for each, expected in zip(found, causal_gradients(q, k, v, grad), strict=True):
        assert_within(each, expected, 2e-5)


NEAR_MISSES = {
    "another axis": lambda xp, q, k, bias, seen: softmax(xp, q @ k.mT, axis=-2),
    "capped scores": lambda xp, q, k, bias, seen: softmax(xp, xp.tanh(q @ k.mT)),
    "two fills": lambda xp, q, k, bias, seen: softmax(xp, xp.where(seen, xp.where(bias > 0, q @ k.mT, 1.0), 2.0)),
    "NaN as ones": lambda xp, q, k, bias, seen: xp.where(xp.isnan(w := softmax(xp, q @ k.mT)), 1.0, w),
    "transposed scores": lambda xp, q, k, bias, seen: softmax(xp, (k @ q.mT).mT),
    "transposed weights": lambda xp, q, k, bias, seen: softmax(xp, q @ k.mT).mT,
}


@pytest.mark.providers("cpu")
@pytest.mark.parametrize("miss", NEAR_MISSES)
def test_a_near_miss_gives_its_own_value(provider, miss):
    assert "attention" not in check(provider, NEAR_MISSES[miss], *operands(2, length=20, count=20))


@pytest.mark.providers("cpu")
def test_weights_that_are_wanted_too_are_computed_once(provider):
    q, k, v = map(vf.asarray, operands()[:3])
    weights = softmax(vf, q @ k.mT)
    assert kinds(weights, weights @ v) == ["matmul_epilogue", "rowwise", "matmul_epilogue"]


@pytest.mark.providers("cpu")
def test_a_plan_is_not_reused_for_another_number(provider):
    q, k, v, bias, seen = operands()
    bias[:] = -np.inf
    for stand_in in 0.0, 2.0, 0.0:

        def weigh(xp, q, k, bias, seen, stand_in=stand_in):
            return xp.where(xp.isnan(weights := softmax(xp, q @ k.mT + bias)), stand_in, weights)

        assert ("attention" in check(provider, weigh, q, k, v, bias, seen)) == (stand_in == 0)


def random_attention(draw, xp, asarray):
    """Any operand may be a number, a broadcast, a copy or another's twin, and any length may be 1."""
    batch = [draw.choice([1, 2]) for _ in range(draw.randrange(3))]
    length, count, width = (draw.choice([1, 3, 3, 4]) for _ in range(3))

    def operand(*shape):
        if draw.random() < 0.15:
            return xp.full(shape, 0.5, dtype=np.float32) * draw.choice([1.0, 2.0])
        x = asarray(normal(*[draw.choice([n, n, n, 1]) for n in shape], seed=draw.randrange(2)))
        x = xp.broadcast_to(x, shape)
        return draw.choice([lambda: x, x.copy, lambda: x * 0.5, lambda: x.astype(np.float16).astype(np.float32)])()

    def beside_scores():
        return draw.choice([lambda: 0.5, lambda: operand(), lambda: operand(count), lambda: operand(length, 1)])()

    steps = [
        lambda x: x + beside_scores(),
        lambda x: beside_scores() * x,
        lambda x: x / 2.0,
        lambda x: x + x,
        lambda x: xp.where(operand(*draw.choice([(), (count,)])) > 0, x, beside_scores()),
        lambda x: xp.where(operand(length, count) > 0, beside_scores(), x),
        lambda x: x + operand(2, *[1] * len(x.shape)),
    ]
    scores = operand(*batch, length, width) @ operand(*batch[draw.randrange(2) :], count, width).mT
    for _ in range(draw.randrange(4)):
        scores = draw.choice(steps)(scores)
    result = softmax(xp, scores) @ operand(*draw.choice([batch, [], [2, 1, 1, 1]]), count, width)
    return result.swapaxes(-2, -3).copy() if result.ndim > 2 and draw.random() < 0.5 else result


@pytest.mark.providers("cpu")
def test_random_spellings(provider):
    recognised = 0
    for seed in range(150):
        result = random_attention(random.Random(seed), vf, vf.asarray)
        recognised += "attention" in kinds(result)
        assert_within(read(provider, result), random_attention(random.Random(seed), np, np.asarray), 2e-5)
    assert recognised > 30
