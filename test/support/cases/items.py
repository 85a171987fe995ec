from support.contract import Case
from torchdata.datapipes.iter import IterableWrapper, SampleMultiplexer
from torchdata.datapipes.map import SequenceWrapper


def numbers(count=6):
    return IterableWrapper(range(count))


CASES = [
    Case("iter.Cycler", lambda _: numbers().cycle(2), 12),
    Case("iter.FlatMapper", lambda _: numbers().flatmap(range)),
    Case("iter.Header", lambda _: numbers().header(4), 4),
    Case("iter.LengthSetter", lambda _: numbers(4).flatmap(range).set_length(6), 6),
    Case("iter.MapToIterConverter", lambda _: SequenceWrapper("abc").to_iter_datapipe(), 3),
    Case("iter.Repeater", lambda _: numbers().repeat(2), 12),
    Case("iter.SampleMultiplexer", lambda _: SampleMultiplexer({numbers(): 1, numbers(3): 2}), 9, ordered=False),
]
