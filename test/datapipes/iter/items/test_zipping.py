import io
import operator
import traceback

import pytest

from support.cases.items import numbers
from support.sources import Counting
from torchdata.datapipes.iter import IterableWrapper
from torchdata.datapipes.map import SequenceWrapper
from torchdata.datapipes.utils import StreamWrapper


def test_the_reference_is_read_only_as_far_as_needed():
    reference = Counting()
    assert list(IterableWrapper([2, 0]).zip_with_iter(reference, abs, keep_key=True)) == [(2, (2, 2)), (0, (0, 0))]
    assert reference.pulled == 3


def test_a_key_that_a_full_buffer_has_dropped_is_an_error():
    running = iter(IterableWrapper([9, 0]).zip_with_iter(numbers(10), abs, buffer_size=2))
    assert next(running) == (9, 9)
    with pytest.raises(BufferError, match=r"No matching key can be found.* for 0\..*raise `buffer_size`"):
        next(running)


def test_a_duplicate_reference_key_is_named():
    with pytest.raises(ValueError, match=r"Duplicate key.*: 7"):
        list(numbers().zip_with_iter(IterableWrapper([7, 7]), abs))


def test_unmatched_streams_are_closed_and_matched_ones_are_not():
    pairs = [(key, StreamWrapper(io.BytesIO())) for key in (1, 0)]
    assert len(list(numbers(1).zip_with_iter(Counting(pairs), abs, operator.itemgetter(0)))) == 1
    assert [stream.closed for _, stream in pairs] == [True, False]


@pytest.mark.parametrize("values", ["a", {0: "a"}])
def test_a_key_that_the_map_lacks_is_a_key_error(values):
    with pytest.raises(KeyError, match=r"1, from `key_fn`, is not a valid key in the given MapDataPipe"):
        list(numbers().zip_with_map(SequenceWrapper(values), abs))


@pytest.mark.parametrize("table", [SequenceWrapper({}), IterableWrapper([]).to_map_datapipe()])
def test_a_missing_key_shows_no_credentials(table):
    urls = ["https://host/a.tar?sig=" + "hunter2"]
    with pytest.raises(KeyError, match=r"host/a\.tar") as caught:
        list(IterableWrapper(urls).zip_with_map(table, str))
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
