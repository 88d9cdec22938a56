"""Random array programs, as source text that runs on NumPy and on vkfuse alike."""

import contextlib
import math

import numpy as np

import vkfuse as vf
from support.oracle import PRODUCT, SUM, ULP, VARIANCE, quietly, whole

_LENGTHS = (1, 2, 2, 3, 3, 4, 4, 5, 6, 17)
_MAX_SIZE = 5000


def any_shape(random, rank):
    shape = tuple(random.choice(_LENGTHS) for _ in range(rank))
    return shape if math.prod(shape) <= _MAX_SIZE // 4 else any_shape(random, rank)


def any_key(random, shape):
    """The text of a basic index that picks at least one element."""
    parts = []
    for n in shape[: random.randint(0, len(shape))]:
        start = random.randrange(n)
        step = random.choice((1, 2, -1, -2))
        parts.append(random.choice((":", "::-1", f"{start}", f"{start}::{step}", f":{start + 1}", "None, :")))
    return f"[{', '.join([*parts, '...'])}]"


def any_view(random, shape):
    """The text of a view of `{0}`."""
    size = math.prod(shape)
    rows = random.choice([n for n in range(1, size + 1) if size % n == 0])
    views = [
        "{0}" + any_key(random, shape),
        f"{{0}}.transpose({random.sample(range(len(shape)), len(shape))})",
        f"{{0}}.reshape({random.choice([(rows, -1), (-1,), shape[::-1], (rows, 1, -1)])})",
        "{0}.T",
    ]
    return random.choice(views)


class Program:
    """Each line makes one value from earlier ones. NumPy runs each as it is added, and refuses what does not fit."""

    def __init__(self, random):
        self.random = random
        self.lines = []
        self.inputs = {}
        self.values = {}

    def __repr__(self):
        inputs = [f"{name}: {values.dtype}{values.shape}" for name, values in self.inputs.items()]
        return "\n".join([*inputs, *self.lines])

    def new_input(self, shape):
        name = f"v{len(self.values)}"
        self.inputs[name] = self.values[name] = self.draw_input(shape, len(self.values))
        return name

    def add(self, template, *args):
        with quietly():
            value = np.asarray(eval(template.format(*args), _scope(np), self.values))
        if not 0 < value.size <= _MAX_SIZE or value.ndim > 6:
            raise ValueError("too large or empty")
        name = f"v{len(self.values)}"
        self.values[name] = value
        self.lines.append(f"{name} = {template.format(*args)}")
        return name

    def shape(self, name):
        return self.values[name].shape

    def pick(self):
        names = list(self.values)
        return self.random.choice(names[-self.random.choice((1, 2, 4, len(names))) :])

    def partner(self, a):
        """A value that broadcasts with `a`, often an old one."""
        shape = self.shape(a)
        fitting = [
            name
            for name, value in self.values.items()
            if all(m == n or 1 in (m, n) for m, n in zip(shape[::-1], value.shape[::-1], strict=False))
        ]
        if self.random.random() < 0.75:
            return self.random.choice(fitting)
        return self.new_input(tuple(self.random.choice((n, n, 1)) for n in shape[self.random.randint(0, 1) :]))

    def axes(self, a):
        rank = len(self.shape(a))
        return tuple(self.random.sample(range(rank), self.random.randint(min(rank, 1), rank)))

    def over_axes(self, a):
        return f"axis={self.axes(a)}, keepdims={self.random.random() < 0.6}"

    def view(self, a):
        shape = self.shape(a)
        others = [f"xp.broadcast_to({{0}}, {(2, *(3 if n == 1 else n for n in shape))})"]
        others += [f"xp.diag({{0}}, {self.random.randint(-1, 1)})"] * (len(shape) in (1, 2))
        template = any_view(self.random, shape) if self.random.random() < 0.8 else self.random.choice(others)
        return self.move(template, a)

    def write(self, a):
        key = any_key(self.random, self.shape(a))
        return self.move(f"assigned({{0}}, key{key}, {{1}})", a, self.source(a, key))

    def source(self, a, key):
        return self.partner(self.move("{0}" + key, a))

    def move(self, template, *args):
        """A line that only moves elements."""
        return self.add(template, *args)

    def factor(self, a):
        """A value that `a` can be multiplied by."""
        k = self.shape(a)[-1]
        fitting = [name for name, value in self.values.items() if value.shape[-2:][:1] == (k,)]
        if fitting and self.random.random() < 0.5:
            return self.random.choice(fitting)
        if len(self.shape(a)) > 1 and self.random.random() < 0.4:
            return self.move("{0}.mT", a)
        return self.new_input((k, *any_shape(self.random, 1)))

    def grow(self, count):
        self.new_input(any_shape(self.random, self.random.randint(1, 4)))
        self.move("{0}[...]", "v0")
        for _ in range(count):
            with contextlib.suppress(ValueError, TypeError, IndexError, OverflowError):
                self.random.choice(self.steps())(self.pick())
        names = [name for name in self.values if name not in self.inputs]
        self.outputs = [names[-1], *self.random.sample(names, min(len(names), self.random.randint(0, 4)))]
        # Those that are held but not asked for may be stored on the way, and are read afterwards.
        self.held = self.random.sample(names, min(len(names), self.random.randint(0, 2)))
        return self

    def build(self, inputs=None):
        """The lazy arrays for `outputs` and `held`."""
        scope = {name: vf.asarray(values) for name, values in (inputs or self.inputs).items()}
        exec("\n".join(self.lines), _scope(vf), scope)
        return [scope[name] for name in self.outputs], [scope[name] for name in self.held]

    def values_for(self, inputs):
        """NumPy's, for other inputs of the same shapes and dtypes."""
        values = dict(inputs)
        with quietly():
            for name, text in (line.split(" = ", 1) for line in self.lines):
                values[name] = np.asarray(eval(text, _scope(np), values))
        return values


def _assigned(x, key, values):
    x = x.copy()
    if isinstance(key, np.ndarray):  # NumPy writes in memory order, and the last in C order is to win
        key, values = key.copy(), values.copy()
    x[key] = values
    return x


def _scope(xp):
    return {"xp": xp, "assigned": _assigned, "key": np.s_}


class IntegerProgram(Program):
    """Integers and bools of mixed widths, which wrap as NumPy's do. Its answers are exact."""

    _DTYPES = (np.int32, np.int32, np.int32, np.uint8, bool, np.int16, np.int64)
    _UNARY = ("-{0}", "abs({0})", "~{0}", "{0} * 3", "7 - {0}", "{0} // 3", "{0} % 5", "{0} > 1", "{0} * {0}")
    _CASTS = ("{0}.astype('int32')", "{0}.astype('uint8')", "{0}.astype('bool')", "xp.ones_like({0})")
    _BINARY = ("{0} + {1}", "{0} - {1}", "{0} * {1}", "{0} ^ {1}", "{0} <= {1}", "xp.maximum({0}, {1})")

    def draw_input(self, shape, seed):
        return whole(*shape, dtype=self.random.choice(self._DTYPES), seed=seed)

    def axis(self, a):
        return self.random.randrange(len(self.shape(a)))

    def index(self, a, axis):
        """Indices for an axis of `a`, negative ones among them, computed from some value."""
        n = self.shape(a)[axis]
        return self.add(f"{{0}}.astype('{self.random.choice(('int32', 'int64'))}') % {2 * n} - {n}", self.pick())

    def along_axis(self, a):
        axis, kept = self.axis(a), self.random.random() < 0.5
        templates = [
            f"xp.{self.random.choice(('cumsum', 'cumprod'))}({{0}}, axis={axis})",
            f"xp.{self.random.choice(('sort', 'argsort'))}({{0}}, axis={axis}, stable=True)",
            f"xp.{self.random.choice(('argmin', 'argmax', 'prod'))}({{0}}, axis={axis}, keepdims={kept})",
            f"xp.concat([{{0}}, {{0}} * 2, xp.flip({{0}})], axis={axis})",
        ]
        return self.add(self.random.choice(templates), a)

    def gather(self, a):
        axis = self.axis(a)
        return self.add(f"{{0}}[{':, ' * axis}{{1}}]", a, self.index(a, axis))

    def scatter(self, a):
        index = self.index(a, 0)
        values = self.partner(self.add("{0}[{1}]", a, index))
        return self.add("assigned({0}, {1}, {2}.astype({0}.dtype))", a, index, values)

    def search(self, a):
        return self.add("xp.searchsorted(xp.sort({0}.ravel()), {1}, side='right')", self.pick(), a)

    def steps(self):
        choice = self.random.choice
        return [
            lambda a: self.add(choice(self._UNARY), a),
            lambda a: self.add(choice(self._CASTS), a),
            *[lambda a: self.add(choice(self._BINARY), a, self.partner(a))] * 3,
            lambda a: self.add("xp.where({0}, {1}, {2})", self.partner(a), a, self.partner(a)),
            lambda a: self.add(f"{{0}} + xp.arange({self.shape(a)[-1]}, dtype='int32')", a),
            lambda a: self.add(f"{{0}}.{choice(('min', 'max', 'any', 'all'))}({self.over_axes(a)})", a),
            lambda a: self.add(f"{{0}}.sum({self.over_axes(a)}, dtype='{choice(('int32', 'int64'))}')", a),
            lambda a: self.add("{0} @ {1}", a, self.factor(a)),
            *[self.view] * 3,
            self.write,
            *[lambda a: choice((self.along_axis, self.along_axis, self.gather, self.scatter, self.search))(a)] * 4,
        ]


class FloatProgram(Program):
    """float32 on vkfuse and float64 on NumPy. Each value carries the bound that follows from its operations' bounds."""

    def __init__(self, random):
        super().__init__(random)
        self.bounds = {}

    def draw_input(self, shape, seed):
        return np.random.default_rng(seed).integers(-24, 25, shape).astype(np.float32) / np.float32(8)

    def new_input(self, shape):
        name = super().new_input(shape)
        self.values[name], self.bounds[name] = self.values[name].astype(np.float64), np.zeros(shape)
        return name

    def bounded(self, template, args, spread, ulps=4):
        """`spread(result, a, a's bound, ...)` is how far the operands' errors can move the result."""
        name = self.add(template, *args)
        value = self.values[name] = self.values[name].astype(np.float64)
        with quietly():
            bound = spread(value, *(each for arg in args for each in (self.values[arg], self.bounds[arg])))
            bound = bound + ulps * (ULP * (abs(value) + bound) + 2.0**-126)
            self.bounds[name] = np.where((abs(value) + bound < 1e15) & (bound >= 0), bound, np.inf)
        return name

    def move(self, template, *args):
        def spread(*_):
            return eval(template.format(*args), _scope(np), self.bounds)

        return self.bounded(template, args, spread, ulps=0)

    def unary(self, a):
        gentle = ("-{0}", "abs({0})", "xp.sin({0})", "xp.tanh({0})", "{0} + 0.5", "1 - {0}", "xp.maximum({0}, 0)")
        return self.bounded(self.random.choice(gentle), [a], lambda _r, _a, da: da)

    def scaled(self, a, template, factor):
        return self.bounded(template, [a], lambda _r, _a, da: da * factor)

    def square(self, a):
        template = self.random.choice(("{0} * {0}", "{0} ** 2"))
        return self.bounded(template, [a], lambda _r, a, da: (2 * abs(a) + da) * da)

    def sqrt(self, a):
        return self.bounded("xp.sqrt({0})", [a], lambda r, a, da: r - np.sqrt(a - da))

    def additive(self, a, b, template=None):
        template = template or self.random.choice(("{0} + {1}", "{0} - {1}", "xp.minimum({0}, {1})"))
        return self.bounded(template, [a, b], lambda _r, _a, da, _b, db: da + db)

    def multiply(self, a, b):
        return self.bounded("{0} * {1}", [a, b], lambda _r, a, da, b, db: abs(a) * db + (abs(b) + db) * da)

    def divide(self, a, b):
        return self.bounded("{0} / {1}", [a, b], lambda r, _a, da, b, db: (da + abs(r) * db) / (abs(b) - db).clip(0))

    def reduce(self, a, name=None, options=None):
        name, options = name or self.random.choice(("sum", "mean", "max", "var")), options or self.over_axes(a)

        def spread(r, a, da):
            over = eval(f"dict({options})")
            if name == "var":
                moved = (da**2).mean(**over)
                return (2 * np.sqrt(r * moved) + moved) * (1 + VARIANCE) + VARIANCE * r
            return getattr(np, name)(da + SUM * (abs(a) + da) * (name != "max"), **over)

        return self.bounded(f"{{0}}.{name}({options})", [a], spread, ulps=1)

    def matmul(self, a, b):
        def spread(_r, a, da, b, db):
            return abs(a) @ db + da @ (abs(b) + db) + PRODUCT * (abs(a) + da) @ (abs(b) + db)

        return self.bounded("{0} @ {1}", [a, b], spread)

    def nearly(self, usual, *others):
        """Patterns are mostly spelt right, and sometimes just miss."""
        return usual if self.random.random() < 0.85 else self.random.choice(others)

    def centre(self, a, options):
        return self.additive(a, self.reduce(a, "mean", self.nearly(options, self.over_axes(a))), "{0} - {1}")

    def normalize(self, a):
        options = f"axis={self.axes(a)}, keepdims=True"
        centred = self.centre(a, options)
        over = self.nearly(options, self.over_axes(a))
        variance = self.reduce(self.square(centred), self.nearly("mean", "sum"), over)
        variance = self.random.choice((variance, self.reduce(a, "var", over)))
        result = self.divide(centred, self.sqrt(self.scaled(variance, "{0} + 0.25", 1)))
        for template in ("{0} * 0.5", "{0} - 1", "xp.maximum({0}, 0)"):
            result = self.scaled(result, template, 1) if self.random.random() < 0.6 else result
        return self.square(result) if self.random.random() < 0.5 else result

    def nested_means(self, a):
        for _ in range(3):
            axis = self.random.randrange(len(self.shape(a)))
            a = self.reduce(a, "mean", f"axis={axis}, keepdims={self.random.random() < 0.5}")

    def matrix(self, a):
        return a if len(self.shape(a)) == 2 else self.move(f"{{0}}.reshape({self.shape(a)[0]}, -1)", a)

    def covariance(self, a):
        centred = self.centre(a := self.matrix(a), "axis=0")
        divisor = max(1, self.shape(a)[0] - self.nearly(1, 0, 2))
        return self.scaled(self.matmul(self.move("{0}.T", centred), centred), f"{{0}} / {divisor}", 1 / divisor)

    def power_step(self, a):
        product = self.matmul(a := self.matrix(a), self.factor(a))
        total = self.reduce(self.square(product), "sum", self.nearly("axis=0", self.over_axes(product)))
        return self.divide(product, self.sqrt(self.scaled(total, "{0} + 0.5", 1)))

    def explained_variance(self, a):
        q = self.matrix(a)
        left = self.move(self.nearly("{0}.T", f"{{0}}.reshape({self.shape(q)[::-1]})", "{0}[::-1].T"), q)
        product = self.matmul(self.matmul(left, self.new_input(self.shape(q)[:1] * 2)), q)
        return self.move(f"xp.diag({{0}}, {self.nearly(0, 1)})", product)

    def steps(self):
        patterns = (self.normalize, self.nested_means, self.covariance, self.power_step, self.explained_variance)
        return [
            *[self.unary, self.view, self.reduce, lambda a: self.additive(a, self.partner(a))] * 2,
            self.square,
            self.write,
            lambda a: self.multiply(a, self.partner(a)),
            lambda a: self.divide(a, self.scaled(self.partner(a), "abs({0}) + 1", 1)),
            lambda a: self.matmul(a, self.factor(a)),
            *[lambda a: self.random.choice(patterns)(a)] * 2,
        ]
