"""The GLSL of the short transforms that a thread does in its registers."""

import functools
import math
from collections.abc import Sequence
from typing import TypeAlias

import vkfuse_shaders

# A variable times a known factor. Signs and quarter turns thus cost no instruction.
_Term: TypeAlias = tuple[float, str]
_Point: TypeAlias = tuple[_Term, _Term]


def _root(k: int, n: int) -> complex:
    """From an angle of at most an eighth of a turn, as roots.glsl has it."""
    quadrant = round(4 * k / n)
    angle = math.pi * (4 * k - quadrant * n) / (2 * n)
    return complex(math.cos(angle), -math.sin(angle)) * (1, -1j, -1, 1j)[quadrant % 4]


class _Writer:
    def __init__(self, suffix: str) -> None:
        self._suffix, self.lines = suffix, list[str]()

    def spelt(self, *terms: _Term) -> str:
        """Their sum, with the plain ones first, onto which the products are fused."""
        (by, total), *others = sorted(terms, key=lambda term: (abs(term[0]) != 1, term[0] < 0))
        total = {1.0: total, -1.0: f"-{total}"}.get(by, f"{total} * {by!r}{self._suffix}")
        for by, name in others:
            total = f"{total} {'-+'[by > 0]} {name}" if abs(by) == 1 else f"mad({name}, {by!r}{self._suffix}, {total})"
        return total

    def _sum(self, *terms: _Term) -> _Term:
        kept = [term for term in terms if term[0]]
        if len(kept) == 1:
            return kept[0]
        self.lines.append(f"Real t{len(self.lines)} = {self.spelt(*kept)};")
        return 1, f"t{len(self.lines) - 1}"

    def _combined(self, *parts: tuple[complex, _Point]) -> _Point:
        real = [term for by, ((a, x), (b, y)) in parts for term in ((by.real * a, x), (-by.imag * b, y))]
        imag = [term for by, ((a, x), (b, y)) in parts for term in ((by.imag * a, x), (by.real * b, y))]
        return self._sum(*real), self._sum(*imag)

    def _of_odd_prime(self, v: Sequence[_Point]) -> list[_Point]:
        """Terms j and -j share their cosine and sine, and so do results k and -k."""
        n, half = len(v), range(1, len(v) // 2 + 1)
        sums, differences = ({j: self._combined((1, v[j]), (sign, v[-j])) for j in half} for sign in (1, -1))
        found = [self._combined((1, v[0]), *((1, each) for each in sums.values()))] * n
        for k in half:
            even = self._combined((1, v[0]), *((_root(j * k, n).real, sums[j]) for j in half))
            odd = self._combined(*((_root(j * k, n).imag, differences[j]) for j in half))
            found[k], found[-k] = (self._combined((1, even), (turn, odd)) for turn in (1j, -1j))
        return found

    def dft(self, v: Sequence[_Point]) -> list[_Point]:
        """Factors that share no divisor need no roots between them, if the indices go round in their own ways."""
        n = len(v)
        if n == 2:
            return [self._combined((1, v[0]), (sign, v[1])) for sign in (1, -1)]
        divisors = [d for d in range(2, math.isqrt(n) + 1) if n % d == 0]
        if not divisors:
            return self._of_odd_prime(v)
        outer = max(divisors, key=lambda d: (math.gcd(d, n // d) == 1, d))
        inner, is_coprime = n // outer, math.gcd(outer, n // outer) == 1
        step = outer if is_coprime else 1
        columns = [self.dft([v[(i * inner + j * step) % n] for i in range(outer)]) for j in range(inner)]
        turned = [
            [self._combined((1 if is_coprime else _root(j * k, n), column[k])) for j, column in enumerate(columns)]
            for k in range(outer)
        ]
        rows = list(map(self.dft, turned))
        return [rows[k % outer][k % inner if is_coprime else k // outer] for k in range(n)]


@functools.cache
def butterfly(n: int, suffix: str) -> str:
    """`suffix` is that of the dtype's literals."""
    writer = _Writer(suffix)
    found = writer.dft([((1, f"v{j}.x"), (1, f"v{j}.y")) for j in range(n)])
    results = [f"v{k} = Complex({writer.spelt(x)}, {writer.spelt(y)});" for k, (x, y) in enumerate(found)]
    powers = [f"Complex w{j} = times(w{(j - 1) // 4 * 4}, w{(j - 1) % 4 + 1});" for j in range(5, n)]
    each = " ".join(f"step({j})" for j in range(n))
    dft = " ".join([*writer.lines, *results])
    return vkfuse_shaders.source("butterfly.glsl", n=n, each=each, powers=" ".join(powers), dft=dft)
