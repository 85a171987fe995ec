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
    pipe = samples.max_token_bucketize(10, lambda s: s["seconds"], buffer_size=buffer_size, include_padding=padded)
    batches = [[sample["seconds"] for sample in batch] for batch in pipe]
    assert all(batch and (max(batch) * len(batch) if padded else sum(batch)) <= 10 for batch in batches)
    assert sorted(length for batch in batches for length in batch) == sorted(n for n in lengths if n <= 10)


def test_token_batches_close_the_samples_that_they_drop():
    stream = StreamWrapper(io.BytesIO())
    assert list(IterableWrapper([[stream, 1]], deepcopy=False).max_token_bucketize(1)) == []
    assert stream.closed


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
