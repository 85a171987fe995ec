import math

import pytest

from support.cases.items import numbers
from support.sources import Counting


@pytest.mark.parametrize("limit", [0, 1, 5])
def test_header_reads_nothing_past_its_limit(limit):
    source = Counting()
    assert [*iter(source.header(limit))] == list(range(limit))
    assert source.pulled == limit


@pytest.mark.parametrize(("limit", "length"), [(None, 6), (math.inf, 6), (10**30, 6), (2.5, 2), (1e1, 6)])
def test_header_takes_computed_limits(limit, length):
    pipe = numbers().header(limit)
    assert len(pipe) == len(list(pipe)) == length


@pytest.mark.parametrize("limit", [5, None])
def test_header_does_not_guess_an_unknown_length(limit):
    with pytest.raises(TypeError, match=r"The length of this HeaderIterDataPipe cannot be determined\."):
        len(Counting("ab").header(limit))


def test_set_length_never_truncates():
    pipe = Counting("abc").set_length(1)
    assert (len(pipe), list(pipe)) == (1, ["a", "b", "c"])
