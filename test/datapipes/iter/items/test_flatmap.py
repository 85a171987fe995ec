import pytest

from support.cases.items import numbers
from support.sources import Counting
from torchdata.datapipes.iter import IterableWrapper


@pytest.mark.parametrize(
    "pipe", [numbers().flatmap(range), numbers().shuffled_flatmap(range), numbers().map_batches(list, 2)]
)
def test_length_is_unknown(pipe):
    with pytest.raises(TypeError, match=r"length relies on the output of its function\."):
        len(pipe)


def test_shuffled_flatmap_can_equal_flatmap():
    expected = list(numbers().flatmap(range))
    assert list(numbers().shuffled_flatmap(range, buffer_size=1)) == expected
    assert list(numbers().shuffled_flatmap(range).set_shuffle(False)) == expected
    assert list(numbers().shuffled_flatmap(range).set_seed(0)) != expected


def test_shuffled_flatmap_measures_the_column_that_it_yields():
    pipe = IterableWrapper([("abc", 0), ("de", 1)]).shuffled_flatmap(input_col=0)
    assert len(pipe) == len(list(pipe)) == 5


def test_list_does_not_use_up_a_source_to_measure_it():
    assert sorted(list(Counting(iter(["ab", "c"])).shuffled_flatmap())) == ["a", "b", "c"]  # noqa: C414


def test_shuffled_flatmap_opens_no_more_than_its_buffer():
    source = Counting()
    running = iter(source.shuffled_flatmap(lambda _: Counting(), buffer_size=3))
    assert len([next(running) for _ in range(50)]) == 50
    assert source.pulled == 4


def test_map_batches_goes_on_when_its_function_empties_the_batch():
    def drain(batch):
        while batch:
            yield batch.pop()

    assert list(numbers(5).map_batches(drain, 2)) == [1, 0, 3, 2, 4]
