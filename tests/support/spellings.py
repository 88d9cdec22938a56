"""The four patterns as people write them, and expressions that only look like them."""

import numpy as np

from support.oracle import normal

INPUTS = {"x": normal(3, 12, 12) + 2, "t": normal(9, 9, seed=1) + 2, "g": normal(9, 9), "q": normal(9, 4)}

_PREAMBLE = """
over = dict(axis=(1, 2), keepdims=True)
d = x - x.mean(**over)
n = d / xp.sqrt(x.var(**over) + 0.01)
c = t - t.mean(axis=0)
r = t - t.mean(axis=1, keepdims=True)
p = g @ q
w = g @ t[0]
s2 = x.var(**over) + 0.01
"""

MATCHES = {
    "image_normalize": [
        "n",
        "d / xp.sqrt((d * d).mean(**over) + 0.01)",
        "d / xp.sqrt(0.01 + (d ** 2).mean(**over))",
        "d / xp.sqrt(xp.square(d).sum(**over) / 144 + 0.01)",
        "d / (d.var(**over) + 0.01) ** 0.5",
        "d * (x.var(**over) + 0.01) ** -0.5",
        "d * (1 / xp.sqrt(x.var(**over) + 0.01))",
        "d / x.std(**over)",
        "d / xp.sqrt(x.std(**over) ** 2 + 0.01)",
        "(x - x.mean()) / x.std()",
        "(x - x.mean(axis=0)) / x.std(axis=0)",
        "(x - x.mean(axis=(1, 2))[:, None, None]) / x.std(axis=(-1, -2)).reshape(3, 1, 1)",
        "(x - x.mean(axis=2, keepdims=True).mean(axis=1, keepdims=True)) / x.std(**over)",
        "d / xp.sqrt((d * d).mean(axis=2).mean(axis=1)[:, None, None] + 0.01)",
        "(x.T - x.T.mean(axis=(0, 1))) / x.T.std(axis=(0, 1))",
        "n * 2 + 1",
        "1 + 2 * n",
        "2 * d / xp.sqrt(s2) + 1",
        "d * (2 / xp.sqrt(s2)) + 1",
        "d * (1.001 / x.std(**over))",
        "d * (2 * s2 ** -0.5)",
        "d * 2 * (1 / xp.sqrt(s2))",
        "d * (1 / xp.sqrt(s2)) * 2",
        "t[1, 2] * d / xp.sqrt(s2) + 1",
        "xp.maximum(n * 2 + 9, 0) ** 2.2",
        "xp.maximum(n + 9, 0) ** 2",
        "xp.sqrt((n + 9).clip(0))",
    ],
    "covariance": [
        "c.T @ c / 8",
        "c.T @ c / 9",
        "c.T @ c * (1 / 8)",
        "1 / 8 * (c.T @ c)",
        "1 / 8 * c.T @ c",
        "(c.T / 8) @ c",
        "(c / 9).T @ c",
        "c.T @ (c / 8)",
        "r @ r.T / 8",
        "r / 8 @ r.T",
        "(t - t.mean(axis=0, keepdims=True)).T @ (t - t.mean(axis=0, keepdims=True)) / 8",
        "(u := t - t.sum(axis=0) / 9).T @ u / 8",
    ],
    "power_step": [
        "p / xp.sqrt((p ** 2).sum(axis=0))",
        "p / xp.sqrt((p * p).sum(axis=0, keepdims=True) + 0.5)",
        "p / (0.5 + xp.square(p).sum(axis=0)) ** 0.5",
        "p * (p * p).sum(axis=0) ** -0.5",
        "p * (1 / xp.sqrt((p * p).sum(axis=0) + 0.5))",
        "w / xp.sqrt((w * w).sum())",
        "w / xp.sqrt((w ** 2).sum() + 0.5)",
        "w / xp.sqrt(w @ w)",
        "w / xp.sqrt(0.5 + w.dot(w))",
        "(u := g @ q[:, :1]) / xp.sqrt((u * u).sum())",
        "(u := g @ q[:, :1]) / xp.sqrt(u.T @ u)",
    ],
    "explained_variance": [
        "xp.diag(q.T @ g @ q)",
        "xp.diag(q.T @ (g @ q))",
        "(q * (g @ q)).sum(axis=0)",
        "((g @ q) * q).sum(axis=0, keepdims=True)",
        "((q.T @ g) * q.T).sum(1)",
        "(t * (t @ g)).sum(axis=-1, keepdims=True)",
        "(q.T @ g @ q).diagonal()",
    ],
}

NEAR_MISSES = [
    "d / (x.std(**over) + 0.5)",
    "d / x.std(ddof=1, **over)",
    "d / x.std(axis=2, keepdims=True)",
    "d / x[::-1].std(**over)",
    "d / x.var(**over)",
    "x / x.std(**over)",
    "d / xp.sqrt((d * x).max(**over))",
    "d / xp.sqrt((abs(d) ** 2.01).mean(**over))",
    "d / xp.sqrt((d * d).sum(**over) / 143)",
    "d * (x.var(**over) + 9) ** -0.501",
    "x[0, 0] * d / xp.sqrt(s2) + 1",
    "(2 + d) / xp.sqrt(s2) + 1",
    "d * (x[0, 0] / xp.sqrt(s2)) + 1",
    "d * (xp.sqrt(s2) / 2) + 1",
    "2 * d * (3 / xp.sqrt(s2))",
    "d.mT / x.std(**over)",
    "(t - t.mean(axis=1)) / t.std(axis=1)",
    "c.T @ c / 7",
    "c.T @ c / 8.01",
    "1 / 7 * c.T @ c",
    "8 * c.T @ c",
    "(c.T / 8.01) @ c",
    "(c.T / 8) @ (c / 8)",
    "(c / 8) @ c",
    "c.T @ (c / t[0])",
    "c.T @ (g / 8)",
    "c @ c.T / 8",
    "r.T @ r / 8",
    "c.T @ g / 8",
    "c @ c / 8",
    "t.T @ t / 8",
    "8 / (c.T @ c + 99)",
    "p / xp.sqrt((p * p).sum(axis=1, keepdims=True))",
    "p / (xp.sqrt((p * p).sum(axis=0)) + 0.5)",
    "p / xp.sqrt((p * p).mean(axis=0))",
    "p / xp.sqrt((q * q).sum(axis=0))",
    "(s := g @ t) / xp.sqrt((s * s).sum(axis=0))[:, None]",
    "p / xp.sqrt((p * p).sum())",
    "2 * p / xp.sqrt((p * p).sum(axis=0))",
    "p * (1.001 / xp.sqrt((p * p).sum(axis=0)))",
    "(s := g @ t) / xp.sqrt(abs(s.T @ s))",
    "w / xp.sqrt((w * w).mean())",
    "w / (xp.sqrt((w * w).sum()) + 0.5)",
    "w[::-1] / xp.sqrt((w * w).sum())",
    "w / xp.sqrt((w[1:] ** 2).sum())",
    "w / xp.sqrt(w @ w[::-1] + 999)",
    "w / xp.sqrt(t[0] @ t[0])",
    "p[:, 0] / xp.sqrt((p[:, 0] ** 2).sum())",
    "xp.diag(q.T @ g @ q, 1)",
    "xp.diag(q.reshape(4, 9) @ g @ q)",
    "xp.diag(t @ g @ t)",
    "xp.diag(q.T @ g @ q[::-1])",
    "(t * (g @ t)).sum(axis=1)",
    "((q.T @ g) * q.T).sum(0)",
    "((q.T @ g) * q.T).sum()",
    "((t.T @ g) * t).sum(1)",
    "((q.T @ g) * q.reshape(4, 9)).sum(1)",
]

# These hold a pattern, beside something that it must not swallow.
SURROUNDED = [
    "xp.maximum(n, 0.01) ** 2",
    "(n + 1) * 2",
    "1 - n",
    "n - 1",
    "n * x[0, 0]",
    "n * 2 + d",
    "2 * d / xp.sqrt(s2) * 3 + 1",
    "(u := 2 * d) / xp.sqrt(s2) + u",
    "(c.T / 8) @ c / 8",
    "(u := c / 8).T @ c + u",
    "w / xp.sqrt(w @ w) + w",
    "w / (u := xp.sqrt(w @ w)) + u",
    "(s := c.T @ c) / 8 + s",
    "p / xp.sqrt((p * p).sum(axis=0)) + p",
    "xp.diag(s := q.T @ g @ q) + s",
    "x.reshape(3, 12, 3, 4).mean(axis=1, keepdims=True).mean(axis=2).mean(axis=1)",
]


def spell(expression, xp, convert):
    """`expression` on the inputs as `convert` gives them."""
    scope = {"xp": xp, **{name: convert(values) for name, values in INPUTS.items()}}
    exec(_PREAMBLE, scope)
    return eval(expression, scope)


def exact(expression):
    return spell(expression, np, lambda values: values.astype(np.float64))
