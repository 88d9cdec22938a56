"""Seeded calls of scipy.ndimage's functions, and the comparison of ours with SciPy's."""

import warnings
from typing import NamedTuple

import numpy as np
import scipy.ndimage

import vkfuse as vf
from support.oracle import SUM, assert_same, assert_within

MODES = ["reflect", "mirror", "nearest", "wrap", "constant"]
ALL_MODES = [*MODES, "grid-mirror", "grid-wrap", "grid-constant"]
DTYPES = ["uint8", "uint8", "float32", "float32", "float64", "int8", "int16", "uint16", "int32", "uint32", "int64"]


def image(*shape, dtype="float32", seed=0):
    """Integers have flat stretches, where the last bit of a sum decides what it is truncated to."""
    rng, dtype = np.random.default_rng([seed, *shape]), np.dtype(dtype)
    if dtype.kind in "fc":
        values = rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if dtype.kind == "c" else 0)
        return np.asarray(values).astype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.6)
    low, high = max(np.iinfo(dtype).min, -10_000), min(np.iinfo(dtype).max, 10_000)
    values = rng.integers(low, high, shape, dtype, endpoint=True)
    values.reshape(-1)[: values.size // 2] = values.reshape(-1)[:1]
    return values


class Call(NamedTuple):
    name: str
    x: np.ndarray
    args: tuple = ()
    options: dict = {}  # noqa: RUF012
    # The sum of the magnitudes of the weights. Without it, floats must be exact too.
    gain: float = 0

    def ours(self):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "ndimage: with grid_mode")
            return getattr(vf.ndimage, self.name)(vf.asarray(self.x), *self.args, **self.options)

    def check(self, found):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            expected = getattr(scipy.ndimage, self.name)(self.x, *self.args, **self.options)
        try:
            if expected.dtype.kind not in "fc" or not self.gain:
                assert_same(found, expected)
                return
            largest = max(np.abs(self.x[np.isfinite(self.x)].astype(complex)).max(), abs(self.options.get("cval", 0)))
            share = SUM * np.finfo(expected.dtype).eps / np.finfo(np.float32).eps
            assert_within(found, expected, float(share) * self.gain * largest, expected.dtype)
        except AssertionError as error:
            raise AssertionError(f"{self.name} of {self.x.dtype}{self.x.shape}, {self.args}, {self.options}") from error


class Draws:
    """Each method gives a call with arguments drawn at random."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def image(self, dtypes=DTYPES, least=1, ranks=(1, 2, 2, 2, 3, 4)):
        rank = self.pick(*ranks)
        shape = self.rng.integers(least, least + (14 if rank < 3 else 6), rank).tolist()
        return image(*shape, dtype=self.pick(*dtypes), seed=self.rng.integers(99))

    def axes(self, x, order=list):
        if self.pick(True, False):
            return None, x.ndim
        axes = np.array(order(self.rng.permutation(x.ndim)[: self.rng.integers(1, x.ndim + 1)])) - self.pick(0, x.ndim)
        return tuple(axes.tolist()), len(axes)

    def window(self, count):
        """Sizes, and origins that fit any of them, as SciPy pairs the two in different orders."""
        size = self.rng.integers(self.pick(1, 3), 8 if count < 3 else 5, count).tolist()
        return size, self.rng.integers(-(min(size) // 2), (min(size) + 1) // 2, count).tolist()

    def border(self, count=0, cvals=(0, 3, 2.5, -1)):
        mode = self.pick(self.pick(*MODES), [self.pick(*MODES) for _ in range(count)] or self.pick(*MODES))
        return {"mode": mode, "cval": self.pick(*cvals)}

    def output(self):
        return {"output": self.pick(None, None, None, np.float32, np.float64, np.int16, np.uint8)}

    def correlation(self):
        x = self.image([*DTYPES, "complex64"])
        axes, count = (int(self.rng.integers(x.ndim)), 1) if (is_line := self.pick(True, False)) else self.axes(x)
        size, origin = self.window(count)
        weights = self.rng.standard_normal(size) * (self.rng.random(size) < 0.8)
        weights = self.pick(weights, weights.round(1), (4 * weights).astype(int))
        weights = weights + self.pick(0, 0, 1, -1) * np.flip(weights)
        options = self.border() | (self.output() if x.dtype.kind != "c" else {})
        if x.dtype.kind in "fc" and not options.get("output"):
            weights = self.pick(weights, weights, weights + 1j * np.roll(weights, 1))
        options |= {"axis": axes, "origin": origin[0]} if is_line else {"axes": axes, "origin": origin}
        return Call(self.pick("correlate", "convolve") + "1d" * is_line, x, (weights,), options, abs(weights).sum() + 1)

    def smoothing(self):
        x = self.image()
        (axes, count), name = self.axes(x), self.pick("gaussian_filter", "uniform_filter")
        options, (size, origin) = self.border(count) | self.output() | {"axes": axes}, self.window(count)
        if name == "uniform_filter":
            # SciPy's running sum of fractions drifts, so it does not decide an integer.
            x = x.round() if x.dtype.kind == "f" and options["output"] in (np.int16, np.uint8) else x
            return Call(name, x, (size,), options | {"origin": origin}, 2)
        options |= self.pick({}, {"truncate": 2.5}, {"radius": size}, {"order": [n % 4 for n in size]})
        return Call(name, x, ([self.pick(0, 0.8, 1, 1.7, 4) for _ in size],), options, 4)

    def derivative(self):
        x, name = (
            self.image(),
            self.pick("sobel", "prewitt", "laplace", "gaussian_laplace", "gaussian_gradient_magnitude"),
        )
        if name in ("sobel", "prewitt"):
            return Call(name, x, (int(self.rng.integers(x.ndim)),), self.border(x.ndim) | self.output(), 4**x.ndim)
        if name == "gaussian_gradient_magnitude" and x.dtype.kind == "i":  # a square that wraps round has no root
            x = x.astype(np.float32)
        axes, count = self.axes(x)
        return Call(name, x, () if name == "laplace" else (1.2,), self.border(count) | {"axes": axes}, 4 * x.ndim)

    def _element(self, x, cvals):
        axes, count = self.axes(x, sorted)  # or SciPy mirrors an even window's origin along the wrong axis
        size, origin = self.window(count)
        footprint = self.rng.random(size) < 0.6
        footprint.flat[self.rng.integers(footprint.size)] = True
        return (
            self.pick({"size": size}, {"footprint": footprint})
            | self.border(0, cvals)
            | {"origin": origin, "axes": axes}
        )

    def rank(self):
        x = self.image([*DTYPES, "bool"], ranks=(1, 2, 2, 3))
        options = self._element(x, (0, 1) if x.dtype == bool or x.ndim == 1 else (0, 3, 2.5, -1))
        # SciPy's own code for one axis overruns an output of another dtype, and ignores the holes of a footprint.
        if x.ndim > 1:
            options |= self.output()
        elif "footprint" in options:
            options["size"] = options.pop("footprint").size
        name, *args = self.pick(
            ("median_filter",), ("minimum_filter",), ("maximum_filter",), ("rank_filter", self.pick(0, -1)),
            ("percentile_filter", self.pick(-20, 0, 30, 75.5, 100)),
        )  # fmt: skip
        return Call(name, x, tuple(args), options)

    def grey(self):
        x = self.image()
        options = self._element(x, (0, 3, 2.5))
        if options["axes"] is None and self.pick(True, False):
            size = options.pop("size", None) or options["footprint"].shape
            options["structure"] = self.rng.integers(0, 9, size) / self.pick(1, 3)
        name = self.pick(
            "grey_erosion", "grey_dilation", "grey_opening", "grey_closing", "morphological_gradient",
            "morphological_laplace", "white_tophat", "black_tophat",
        )  # fmt: skip
        return Call(name, x, (), options)

    def binary(self):
        x = self.image(["bool", "bool", "uint8"], least=4)
        axes, count = self.axes(x, sorted)
        size, origin = self.window(count)
        size, origin = self.pick((size, origin), ([3] * count, 0))
        structure = self.rng.random(size) < self.pick(0.3, 0.7, 1)
        name = self.pick("erosion", "dilation", "opening", "closing", "propagation", "fill_holes", "hit_or_miss")
        if name == "hit_or_miss":
            return Call(
                f"binary_{name}", x, (structure, self.rng.random(size) < 0.1), {"origin1": origin, "axes": axes}
            )
        iterations = self.pick(1, 2, 3, 0) if name not in ("propagation", "fill_holes") else None
        if not iterations:  # with its own element, it must come to rest
            size, origin = [n | 1 for n in size], 0
            structure = self.rng.random(size) < 0.4
            structure.flat[structure.size // 2] = True
        options = {"structure": structure if origin else self.pick(structure, None), "origin": origin, "axes": axes}
        if name != "fill_holes":
            options |= {"mask": self.pick(None, self.rng.random(x.shape) < 0.7), "border_value": self.pick(0, 1)}
        # Otherwise SciPy writes outside its memory if the structure is larger than the image.
        options |= {} if iterations is None else {"iterations": iterations, "brute_force": True}
        if iterations is None and max(size) > min(x.shape):
            options["structure"] = None
        return Call(f"binary_{name}", x if name != "propagation" else x & (self.rng.random(x.shape) < 0.1), (), options)

    def interpolation(self):
        order, mode, prefilter = self.pick(0, 1, 1, 2, 3, 3, 4, 5), self.pick(*ALL_MODES), self.pick(True, True, False)
        # On shorter axes, SciPy's start of a reflected spline is off in the later digits.
        least = 24 if order > 1 and prefilter and mode in ("reflect", "grid-mirror") else 1
        x = self.image([*DTYPES, "complex64"], least, (1, 2, 2, 3) if order < 4 and least == 1 else (1, 2))
        if order > 1 and x.dtype.kind in "iu" and (prefilter or order > 3):  # without exact halves
            x = self.rng.integers(0, 120, x.shape).astype(x.dtype if min(x.shape) > 2 else np.float32)
        options = {"order": order, "mode": mode, "prefilter": prefilter, "cval": self.pick(0, 3, -1.5)}
        steps, rank = (0, 1, -2, 0.5, 0.25, -1.3, 17.1, -40), x.ndim
        matrix = np.eye(rank) + self.rng.integers(-8, 8, (rank, rank)) / self.pick(4, 10)
        points = self.rng.integers(-120, 120, (rank, 7, 5)) / self.pick(2, 7)
        factors = [self.pick(1, 2, 0.7, 1.5, 3.3) for _ in x.shape]
        name, args, more = self.pick(
            ("shift", ([self.pick(*steps) for _ in x.shape],), {}),
            ("zoom", (factors,), {"grid_mode": self.pick(x.dtype.kind != "c", False)}),  # which SciPy drops if complex
            ("affine_transform", (self.pick(matrix, factors), self.pick(*steps)), {}),
            ("map_coordinates", (points.astype(self.pick("float32", "float64", "int32")),), {}),
            ("rotate", (self.pick(90, 30, -45, 180, 12.3, 200), (0, -1), self.pick(True, False)), {}),
        )
        name, args = ("shift", (0.5,)) if name == "rotate" and rank < 2 else (name, args)
        return Call(name, x, args, options | more, (1 + 2 * order) ** min(rank, 2))


FAMILIES = ["correlation", "smoothing", "derivative", "rank", "grey", "binary", "interpolation"]
