import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.cases.items import numbers
from torchdata.datapipes.iter import IterableWrapper
from torchdata.datapipes.utils import StreamWrapper


@given(st.lists(st.integers(0, 48).map(lambda quarters: quarters / 4)), st.integers(1, 9), st.booleans())
def test_token_batches_fit_and_hold_every_sample_that_can(lengths, buffer_size, padded):
    # Dicts, because they cannot be compared.
    samples = IterableWrapper([{"seconds": length} for length in lengths])
    pipe = samples.max_token_bucketize(10, lambda s: s["seconds"], 0, 10, buffer_size, padded)
    batches = [[sample["seconds"] for sample in batch] for batch in pipe]
    assert all(batch and (max(batch) * len(batch) if padded else sum(batch)) <= 10 for batch in batches)
    assert sorted(length for batch in batches for length in batch) == sorted(n for n in lengths if n <= 10)


def test_token_batches_close_the_samples_that_they_drop():
    stream = StreamWrapper(io.BytesIO())
    assert list(IterableWrapper([[stream, 1]], deepcopy=False).max_token_bucketize(1, max_len=1)) == []
    assert stream.closed


def test_a_sample_that_fits_no_batch_is_an_error():
    with pytest.raises(ValueError, match=r"length 3, but `max_token_count` is 2.*`max_len=2`"):
        list(IterableWrapper(["a", "bbb"]).max_token_bucketize(2))


def test_long_samples_of_an_endless_stream_are_not_held_back():
    lengths = IterableWrapper([9] + [1] * 99).cycle().max_token_bucketize(9, int, buffer_size=20).unbatch()
    assert 8 <= list(lengths.header(1000)).count(9) <= 12


def test_rows2columnar_keeps_uneven_rows_in_line():
    assert list(IterableWrapper([[{"a": 1}, {"a": 2, "b": 3}]]).rows2columnar()) == [{"a": [1, 2], "b": [None, 3]}]


def test_bucketbatch_explains_a_key_for_single_samples():
    with pytest.raises(TypeError, match="gets a whole bucket"):
        list(numbers().bucketbatch(2, sort_key=len))


def test_rows2columnar_selects_from_dict_rows():
    batches = IterableWrapper([[{"a": 1, "b": 2}, {"b": 4, "a": 3}]])
    assert list(batches.rows2columnar()) == [{"a": [1, 3], "b": [2, 4]}]
    assert list(batches.rows2columnar(["b"])) == [{"b": [2, 4]}]


def test_rows2columnar_needs_a_name_for_each_value():
    with pytest.raises(IndexError, match="Name each in `column_names`"):
        list(IterableWrapper([[(1, 2)]]).rows2columnar(["a"]))
