"""Random numbers as pure functions of a seed. Stored positions depend on them, so they use no library's generator."""

import hashlib
import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

_MASK = (1 << 64) - 1
_GOLDEN, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def hashes(seed: int, numbers: Integers) -> NDArray[np.uint64]:
    """The outputs with these numbers of the generator SplitMix64. Different numbers never give the same output."""
    x = numbers.astype(np.uint64) * np.uint64(_GOLDEN) + np.uint64((seed + _GOLDEN) & _MASK)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(_FIRST)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(_SECOND)
    return x ^ (x >> np.uint64(31))


def below(limits: Any, seed: int, numbers: Integers) -> Integers:
    """For each of the numbers, a random integer from 0 up to its limit."""
    return (hashes(seed, numbers) >> np.uint64(1)).astype(np.int64) % limits


def derived_seed(*numbers: int) -> int:
    seed = 0
    for number in numbers:
        x = ((seed ^ number) + _GOLDEN) & _MASK
        x = (x ^ x >> 30) * _FIRST & _MASK
        x = (x ^ x >> 27) * _SECOND & _MASK
        seed = x ^ x >> 31
    return seed


def digest(data: Any) -> int:
    """62 bits that stand for plain data. Anything that JSON cannot hold is a TypeError."""
    return int.from_bytes(hashlib.sha256(json.dumps(data, sort_keys=True).encode()).digest()[:8], "big") >> 2
