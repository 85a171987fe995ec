"""Philox4x32-10 (Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3", 2011), as 64-bit values."""

import functools

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_LOW = 0xFFFFFFFF


@functools.lru_cache(maxsize=16)
def block(key: int, counter: int) -> tuple[int, int]:
    """The two random values for a 64-bit `key` and a 128-bit `counter`."""
    a, b, c, d = counter & _LOW, counter >> 32 & _LOW, counter >> 64 & _LOW, counter >> 96
    low_key, high_key = key & _LOW, key >> 32
    for _ in range(10):
        first, second = _MULTIPLIERS[0] * a, _MULTIPLIERS[1] * c
        a, b, c, d = second >> 32 ^ b ^ low_key, second & _LOW, first >> 32 ^ d ^ high_key, first & _LOW
        low_key, high_key = low_key + _KEY_STEPS[0] & _LOW, high_key + _KEY_STEPS[1] & _LOW
    return b << 32 | a, d << 32 | c


class Stream:
    """The values of one key. Block 0 is set aside for deriving other keys."""

    def __init__(self, key: int, drawn: int = 0) -> None:
        self.key = key % 2**64
        self.drawn = drawn

    def draw(self) -> int:
        counter, half = divmod(self.drawn, 2)
        self.drawn += 1
        return block(self.key, 1 + counter)[half]

    def derive(self, index: int) -> "Stream":
        """An independent stream for each index, whatever has been drawn."""
        half = index % 2
        return Stream(block(block(self.key, 0)[0], index - half)[half])
