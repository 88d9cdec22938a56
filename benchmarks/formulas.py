"""The work that is timed, in each library's spelling. Workers import this, so it imports nothing heavy."""

from typing import Any

EPS, GAIN, BIAS, GAMMA = 1e-6, 1.0123, -0.02, 1.8


def small_call(x: Any) -> Any:
    return (x + 1).sum()


def chain(xp: Any, x: Any) -> Any:
    a = xp.sin(x) * xp.exp(-x / 10)
    b = a * xp.cos(x / 4) + 0.25 * a * a
    return xp.tanh(b) + 0.1 * b


def chain_numexpr(numexpr: Any, x: Any) -> Any:
    # Three passes, since numexpr would compute a repeated term again. A literal 0.1 would widen to float64.
    names = {"x": x, "quarter": x.dtype.type(0.25), "tenth": x.dtype.type(0.1)}
    names["a"] = numexpr.evaluate("sin(x) * exp(-x * tenth)", names)
    names["b"] = numexpr.evaluate("a * cos(x * quarter) + quarter * a * a", names)
    return numexpr.evaluate("tanh(b) + tenth * b", names)


def distances(xp: Any, x: Any, point: Any) -> Any:
    return xp.sqrt(((x - point) ** 2).sum(1))


def normalize_numpy(np: Any, x: Any) -> Any:
    centred = x - x.mean(axis=(-2, -1), keepdims=True)
    return centred / np.sqrt((centred * centred).mean(axis=(-2, -1), keepdims=True) + EPS)


def normalize_torch(torch: Any, x: Any) -> Any:
    var, mean = torch.var_mean(x, dim=(-2, -1), correction=0, keepdim=True)
    return (x - mean) / torch.sqrt(var + EPS)


def image_numexpr(numexpr: Any, x: Any) -> Any:
    number = x.dtype.type
    scale = GAIN / (x.var(axis=(-2, -1), keepdims=True) + EPS) ** 0.5
    names = {"x": x, "mean": x.mean(axis=(-2, -1), keepdims=True), "scale": scale}
    names |= {"bias": number(BIAS), "gamma": number(GAMMA)}
    names["z"] = numexpr.evaluate("(x - mean) * scale + bias", names)
    return numexpr.evaluate("where(z > 0, z, 0) ** gamma", names)
