"""Random programs that write into arrays while others hold the old values. Each line runs on NumPy and on vkfuse."""

import contextlib
import multiprocessing
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np

import vkfuse as vf
from support.daemons import PATIENCE_S
from support.oracle import assert_same
from vkfuse._core.small_results import LARGE_NBYTES

_NAMES = "abcdef"
_PUBLISHED = "first", "second"
# Below this, float32 adds whole numbers exactly in any order, with room for one more line.
_EXACT = 1 << 14


def _set_last(x, y):
    x[-1] = y.max()


def _add_and_look_back(x, y):
    before = x[:1].copy()
    x += y.min()
    return before - x[-1:]


def _swap_ends(x, y):
    first = x[0].copy()
    x[0] = x[-1]
    x[-1] = first
    y -= 1
    return x


_FUNCTIONS = {each.__name__: each for each in (_set_last, _add_and_look_back, _swap_ends)}
_JITTED = {name: vf.jit(each) for name, each in _FUNCTIONS.items()}


def _scopes():
    """`source` marks what a write reads. NumPy does not always read an overlapping one first."""
    published = {}
    numpys = {
        "xp": np, "source": np.copy, "evaluate": lambda *_: None, "send": np.copy, "receive": lambda x: x,
        "publish": lambda name, x: published.update({name: x.copy()}), "lookup": lambda name: published[name].copy(),
    }  # fmt: skip
    ours = {
        "xp": vf, "source": lambda x: x, "evaluate": vf.eval, "send": ForkingPickler.dumps, "receive": pickle.loads,
        "publish": vf.publish, "lookup": lambda name: vf.lookup(name).copy(),
    }  # fmt: skip
    return {"np": np, **numpys, **_FUNCTIONS}, {"np": np, **ours, **_JITTED}


class StatefulProgram:
    """Its variables have one dtype and at least one axis, and all its arithmetic is exact."""

    def __init__(self, random, dtype, *, is_large):
        self.random, self.dtype, self.is_large = random, np.dtype(dtype), is_large
        self.lines, self.published, self.is_sending, self.children = [], set(), False, []
        self.numpys, self.ours = _scopes()
        for name in _NAMES:
            self.make(name)

    def run(self, line):
        self.lines.append(line)
        with np.errstate(over="ignore"):
            exec(line, self.numpys)
        exec(line, self.ours)

    def check(self, text):
        self.lines.append(f"check({text})")
        assert_same(eval(text, self.ours), eval(text, self.numpys))

    def name(self):
        return self.random.choice(_NAMES)

    def shape(self, text):
        return eval(text, self.numpys).shape

    def window(self, name, lengths):
        """A strided part with these lengths, anywhere in the array."""
        parts = []
        for n, length in zip(self.shape(name), lengths, strict=True):
            step = self.random.choice([1, 1, 2, 3])
            step = step if (length - 1) * step < n else 1
            start = self.random.randrange(n - (length - 1) * step)
            parts.append(f"{start}:{start + (length - 1) * step + 1}:{step}")
        return f"{name}[{', '.join(parts)}]" + self.random.choice(["", "", "", "[::-1]"])

    def part(self, name):
        shape = self.shape(name)
        if self.random.random() < 0.25:
            return f"{name}[...]"
        if len(shape) > 1 and self.random.random() < 0.3:
            axis = self.random.randrange(2)
            return f"{name}[{':, ' * axis}{self.random.randrange(shape[axis])}]"
        return self.window(name, [self.random.randint(1, self.random.choice([min(n, 4), n])) for n in shape])

    def operand(self, shape):
        """Something that broadcasts to `shape`. It is often a part of the array that is being written."""
        fitting = [x for x in _NAMES if len(own := self.shape(x)) == len(shape) and min(np.subtract(own, shape)) >= 0]
        if fitting and self.random.random() < 0.7:
            return self.window(self.random.choice(fitting), shape)
        name = self.name()
        element = f"{name}[{', '.join(str(self.random.randrange(n)) for n in self.shape(name))}]"
        return self.random.choice([str(self.random.randrange(9)), element, f"{self.part(name)}.max()"])

    def indices(self, name):
        found = [self.random.randrange(-(n := self.shape(name)[0]), n) for _ in range(self.random.randint(1, 5))]
        return self.random.choice(["{}", "xp.asarray({})"]).format(found), (len(found), *self.shape(name)[1:])

    def make(self, name):
        columns = self.random.choice([1, 3, 8, 61, 64])
        rows = self.random.randint(1, 12)
        if self.is_large and self.random.random() < 0.7:
            rows += LARGE_NBYTES // self.dtype.itemsize // columns
        shape = self.random.choice([(rows, columns), (rows, columns), (rows * columns,)])
        values = f"np.random.default_rng({len(self.lines)}).integers(50, size={shape})"
        self.run(f"{name} = xp.asarray({values}.astype('{self.dtype}'))")

    def view(self, name):
        other = self.name()
        flat = [f"{other}.reshape(-1)"] * self.numpys[other].flags.c_contiguous * (self.numpys[other].base is None)
        self.run(f"{name} = {self.random.choice([self.part(other), self.part(other), f'{other}.T', *flat])}")

    def copy(self, name):
        self.run(f"{name} = {self.random.choice([other := self.name(), self.part(other)])}.copy()")

    def compute(self, name):
        other = self.random.choice([name, self.name(), self.part(self.name())])
        formula = self.random.choice(["{} + {}", "{} - {}", "xp.maximum({}, {})"])
        self.run(f"{name} = {formula.format(other, self.operand(self.shape(other)))}")

    def compute_two(self, name):
        other = self.operand(self.shape(name))
        self.run(f"{name}, {self.name()} = {name} + {other}, {other} - {name}")

    def reduce(self, name):
        self.run(f"{name} = {self.part(self.name())}.max(axis=0, keepdims=True)")

    def gather(self, name):
        self.run(f"{name} = {(other := self.name())}[{self.indices(other)[0]}]")

    def write(self, name):
        target = self.part(name)
        forms = "{0} = source({1})", "{0} = {0} + {1}", "{0} += {1}", "{0} -= {1}", "np.maximum({0}, {1}, out={0})"
        self.run(self.random.choice(forms).format(target, self.operand(self.shape(target))))

    def write_by_index(self, name):
        key, shape = self.indices(name)
        forms = "{}[{}] = source({})", "{}[{}] += {}", "np.add.at({}, {}, source({}))"
        self.run(self.random.choice(forms).format(name, key, self.operand(shape)))

    def write_by_mask(self, name):
        target = self.part(name)
        mask = f"{target} > {self.operand(self.shape(target))}"
        self.run(f"{target}[{mask}] {self.random.choice(['=', '+='])} {self.random.randrange(9)}")

    def write_in_a_loop(self, name):
        n = self.shape(name)[0]
        start = self.random.randrange(n)
        body = self.random.choice(["{0}[i] = {0}[i - 1] + 1", "{0}[i], {0}[0] = {0}[0].copy(), {0}[i].copy()"])
        self.run(f"for i in range({start}, {min(n, start + 4)}): {body.format(name)}")

    def write_under_jit(self, name):
        function = self.random.choice(list(_FUNCTIONS))
        if apart := [x for x in _NAMES if not np.may_share_memory(self.numpys[x], self.numpys[name])]:
            self.run(f"result = {function}({name}, {self.random.choice(apart)})")
            if np.ndim(self.numpys["result"]):
                self.run(f"{self.name()} = result")
            self.run("del result")

    def evaluate(self, name):
        self.run(f"evaluate({', '.join([name, *self.random.sample(_NAMES, self.random.choice([0, 0, 1, 5]))])})")

    def read(self, name):
        self.check(self.random.choice([name, self.part(name), f"{name}.max()"]))

    def publish(self, name):
        key = self.random.choice(_PUBLISHED)
        is_reading = key in self.published and self.random.random() < 0.6
        self.published.add(key)
        self.run(f"{name} = lookup({key!r})" if is_reading else f"publish({key!r}, {name})")

    def send(self, name):
        self.run(f"{name} = receive(sent).copy(); del sent" if self.is_sending else f"sent = send({name})")
        self.is_sending = not self.is_sending

    def fork(self, _):
        """The child waits until the parent has gone on. Then it goes its own way, and checks what it has."""

        def child(link):
            link.recv()
            self.go(6, _PRIVATE)
            self.check_variables()

        if not self.children:
            self.lines.append("fork()")
            ours, theirs = (context := multiprocessing.get_context("fork")).Pipe()
            (process := context.Process(target=child, args=(theirs,))).start()
            self.children.append((process, ours))

    def join(self, _=None):
        while self.children:
            process, link = self.children.pop()
            self.lines.append("join()")
            link.send(None)
            process.join(PATIENCE_S)
            assert process.exitcode == 0

    def go(self, count, kinds):
        for kind in self.random.choices(list(kinds), list(kinds.values()), k=count):
            kind(self, self.name())
            for name in _NAMES if self.dtype.kind == "f" else ():
                if abs(self.numpys[name]).max() > _EXACT:
                    self.run(f"{name}[...] = {name}.clip(-9, 9)")

    def check_variables(self):
        for name in self.random.sample(_NAMES, len(_NAMES)):
            self.check(name)


_P = StatefulProgram
# Kinds of line, with their weights. A child runs only the first.
_PRIVATE = {
    _P.make: 2, _P.view: 3, _P.copy: 3, _P.compute: 4, _P.compute_two: 1, _P.reduce: 1, _P.gather: 1, _P.write: 9,
    _P.write_by_index: 4, _P.write_by_mask: 2, _P.write_in_a_loop: 1, _P.write_under_jit: 3, _P.evaluate: 6, _P.read: 4,
}  # fmt: skip
_ALL = _PRIVATE | {_P.publish: 3, _P.send: 2, _P.fork: 0.7, _P.join: 1}


def check_a_program(random, dtype, line_count, *, is_large):
    program = StatefulProgram(random, dtype, is_large=is_large)
    with contextlib.ExitStack() as stack:
        stack.callback(lambda: [vf.unpublish(key) for key in program.published])
        stack.callback(program.join)
        try:
            program.go(line_count, _ALL)
            program.check_variables()
            for key in sorted(program.published):
                program.check(f"lookup({key!r})")
            if program.is_sending:
                program.check("receive(sent)")
            program.join()
        except Exception as error:
            error.add_note("\n".join(program.lines))
            raise
