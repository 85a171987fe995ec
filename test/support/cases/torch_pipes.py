"""The pipes that are torch's own, so that a torch which breaks one is noticed."""

from operator import neg

from support.cases.items import numbers, zipped
from support.contract import Case
from torchdata.datapipes.iter import FileLister, Sampler
from torchdata.datapipes.map import SequenceWrapper


def parity(number):
    return number % 2


def letters():
    return SequenceWrapper("abcd")


def files(request):
    folder = request.getfixturevalue("tmp_path")
    for name in "ab":
        (folder / name).write_text(name * 3)
    return FileLister(str(folder))


CASES = [
    Case("iter.Batcher", lambda _: numbers().batch(4), 2),
    Case("iter.Collator", lambda _: numbers().batch(2).collate(), 3),
    Case("iter.Concater", lambda _: numbers().concat(numbers(2)), 8),
    Case("iter.Demultiplexer", lambda _: zipped(numbers().demux(2, parity))),
    Case("iter.FileLister", files),
    Case("iter.FileOpener", lambda request: files(request).open_files("b")),
    Case("iter.Filter", lambda _: numbers().filter(bool)),
    Case("iter.Forker", lambda _: zipped(numbers().fork(2)), 6),
    Case("iter.Grouper", lambda _: numbers().groupby(parity)),
    Case("iter.IterableWrapper", lambda _: numbers(), 6),
    Case("iter.Mapper", lambda _: numbers().map(neg), 6),
    Case("iter.Multiplexer", lambda _: numbers().mux(numbers(2)), 4),
    Case("iter.Sampler", lambda _: Sampler(numbers()), 6),
    Case("iter.ShardingFilter", lambda _: numbers().sharding_filter(), 6),
    Case("iter.Shuffler", lambda _: numbers().shuffle(), 6, ordered=False),
    Case("iter.StreamReader", lambda request: files(request).open_files("b").read_from_stream(2)),
    Case("iter.UnBatcher", lambda _: numbers().batch(4).unbatch()),
    Case("iter.Zipper", lambda _: numbers().zip(numbers(4)), 4),
    Case("map.Batcher", lambda _: letters().batch(3), 2),
    Case("map.Concater", lambda _: letters().concat(letters()), 8),
    Case("map.Mapper", lambda _: letters().map(ord), 4),
    Case("map.SequenceWrapper", lambda _: letters(), 4),
    Case("map.Shuffler", lambda _: letters().shuffle(), 4, ordered=False),
    Case("map.Zipper", lambda _: letters().zip(letters()), 4),
]
