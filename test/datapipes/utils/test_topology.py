"""The quick way through a plain chain finds what the graph walk finds."""

from functools import partial

import pytest

from torchdata.datapipes.iter import FileLister, IterableWrapper, SampleMultiplexer
from torchdata.datapipes.map import SequenceWrapper
from torchdata.datapipes.utils import topology


def source():
    return IterableWrapper(["a", "b"])


def sharded():
    pipe = source().sharding_filter()
    pipe.apply_sharding(2, 1)
    return pipe


@pytest.mark.parametrize(
    ("pipe", "is_plain"),
    [
        (FileLister(".").shuffle().sharding_filter().open_files("b").load_from_tar().webdataset().batch(2), True),
        (source().map(partial(max, source())).cycle().prefetch(), True),
        (sharded(), True),
        (IterableWrapper([source()]), False),
        (IterableWrapper({source(): 1}), False),
        (IterableWrapper([(source(),)]).shuffle(), False),
        (source().zip(source()).header(1), False),
        (SampleMultiplexer({source(): 1}), False),
        (SequenceWrapper("ab").to_iter_datapipe(), False),
        (source().fork(2)[0], None),
    ],
)
def test_both_ways_agree(pipe, is_plain, monkeypatch):
    assert topology.graph_of(pipe) == topology.traverse_dps(pipe)
    quick = topology._plain_chain(pipe)
    monkeypatch.setattr(topology, "_plain_chain", lambda _: None)
    assert quick in (None, topology.upstream_of(pipe))
    assert is_plain in (None, quick is not None)
