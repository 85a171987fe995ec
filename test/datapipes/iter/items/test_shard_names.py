import itertools
from pathlib import PurePosixPath

import pytest

from torchdata.datapipes.iter import IterableWrapper
from torchdata.datapipes.iter.items.shard_names import Pattern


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


def test_the_most_braces_fit_the_stack():
    assert list(expand("x{1..1}" * 100)) == ["x1" * 100]
    assert len(list(expand("x{a,b" * 100 + "}y" * 100))) == 101


def test_other_text_stays_as_it_is():
    assert list(expand(PurePosixPath("{x}/a,b%s\\1-{1..2}{}"))) == ["{x}/a,b%s\\1-1{}", "{x}/a,b%s\\1-2{}"]


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("{000..000}.tar", "000.tar"),
        ("{a,b}{1..2}", "a1 a2 b1 b2"),
        (
            "{train-{08..09},val}.tar{,.gz}",
            "train-08.tar train-08.tar.gz train-09.tar train-09.tar.gz val.tar val.tar.gz",
        ),
        ("{{1..2}}", "{1} {2}"),
        ("{a,{1..2}", "{a,1 {a,2"),
        ("a},{b,c}", "a},b a},c"),
        ("a/{0..1}.tar::s3://b/0.tar::c.tar", "a/0.tar a/1.tar s3://b/0.tar c.tar"),
        ("http://[::1]:80/a.tar::http://u@[fe80::1]/b.tar", "http://[::1]:80/a.tar http://u@[fe80::1]/b.tar"),
        ("simplecache::s3://b/{0..1}.tar", "simplecache::s3://b/0.tar simplecache::s3://b/1.tar"),
        ("zip://a.tar::s3://b/all.zip", "zip://a.tar::s3://b/all.zip"),
        ("http://h/a?role=iam::1::http://h/b", "http://h/a?role=iam::1 http://h/b"),
    ],
)
def test_lists_and_joined_patterns(pattern, names):
    assert list(expand(pattern)) == names.split()
    assert Pattern(pattern).count() == len(names.split())


@pytest.mark.parametrize(
    ("pattern", "phrase"),
    [
        ("{a,b}" * 2000, "100 braces"),
        ("{1.." + "9" * 5000 + "}", "100 digits"),
        ("{" + "}" * 10**7, "200,000 characters"),
    ],
    ids=range(3),
)
def test_limits(pattern, phrase):
    with pytest.raises(ValueError, match=phrase):
        Pattern(pattern)
