import itertools
from pathlib import PurePosixPath

import pytest

from torchdata.datapipes.iter import IterableWrapper


def expand(pattern):
    return IterableWrapper([pattern]).shard_expand()


@pytest.mark.parametrize(
    ("pattern", "phrase"),
    [("{01..999}", "must not start with 0"), ("{0000..999}", "must be shorter"), ("{0..1}{9..2}", "bad range")],
)
def test_bad_ranges(pattern, phrase):
    with pytest.raises(ValueError, match=phrase):
        next(iter(expand(pattern)))


def test_huge_ranges_are_not_stored():
    names = expand("{0..999999999999}-{0..999999999999}")
    assert list(itertools.islice(names, 2)) == ["0-0", "0-1"]


def test_other_text_stays_as_it_is():
    assert list(expand(PurePosixPath("{x}/{a,b}%s\\1-{1..2}{}"))) == ["{x}/{a,b}%s\\1-1{}", "{x}/{a,b}%s\\1-2{}"]
