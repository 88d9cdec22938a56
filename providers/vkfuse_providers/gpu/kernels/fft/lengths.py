"""How a length falls into passes, and a pass into stages."""

import functools
import math

from vkfuse_plan.dtypes import DTypeName

# The radices of the kernel that serves all lengths.
COMMON_RADICES = (8, 7, 5, 4, 3, 2)
MOST_STAGES = 8
# In a kernel for one length. Only a prime may be a larger radix.
LARGEST_PRIME = 31
_LONGEST_RADIX = {"complex64": 20, "complex128": 10}


def largest_prime(*, is_fixed: bool) -> int:
    return LARGEST_PRIME if is_fixed else 7


def factors(n: int, largest: int) -> tuple[list[int], int]:
    """The prime factors up to `largest`, in descending order, and the product of the others."""
    found = []
    for prime in range(2, largest + 1):
        while n % prime == 0:
            found.append(prime)
            n //= prime
    return found[::-1], n


def split(n: int, longest: int) -> list[int]:
    """Few and even factors, in descending order, of a length without large primes. Only a prime exceeds `longest`."""
    primes, _ = factors(n, LARGEST_PRIME)
    for count in range(1, len(primes)):
        parts = [1] * count
        for prime in primes:
            parts[parts.index(min(parts))] *= prime
        if all(part <= longest or part in primes for part in parts):
            return sorted(parts, reverse=True)
    return primes


def radices(n: int, dtype: DTypeName, *, is_fixed: bool) -> tuple[int, ...]:
    """The first is best a high power of two, since neighbouring threads later take its rows."""
    if is_fixed:
        return tuple(sorted(split(n, _LONGEST_RADIX[dtype]), key=lambda radix: -(radix & -radix)))
    found = []
    for radix in COMMON_RADICES:
        while n % radix == 0:
            found.append(radix)
            n //= radix
    return tuple(found)


@functools.lru_cache(maxsize=256)
def padded(at_least: int) -> int:
    """The length for a convolution. There are few in each octave, so that their kernels serve many lengths."""
    return min(odd << max(0, math.ceil(math.log2(at_least / odd))) for odd in (1, 3, 5, 7, 9, 45))
