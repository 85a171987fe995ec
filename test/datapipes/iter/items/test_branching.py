import pickle

import pytest

from support.cases.items import numbers

both = pytest.mark.parametrize(
    "branch",
    [lambda **options: numbers(20).round_robin_demux(2, **options), lambda **options: pairs().unzip(2, **options)],
    ids=["round_robin_demux", "unzip"],
)


def pairs():
    return numbers(10).map(double)


def double(number):
    return 2 * number, 2 * number + 1


@both
def test_a_lagging_branch_overflows_the_buffer(branch):
    with pytest.raises(BufferError):
        list(branch(buffer_size=3)[0])


@both
def test_restarting_one_branch_restarts_all(branch):
    even, odd = branch()
    iter(even)
    running = iter(odd)
    next(running)
    with pytest.warns(UserWarning, match="Some child DataPipes are not exhausted") as caught:
        iter(even)
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match="iterator has been invalidated"):
        next(running)


@both
@pytest.mark.filterwarnings("ignore:Some child DataPipes")
def test_branches_still_share_their_source_after_pickling(branch):
    branches = branch(buffer_size=2)
    for _ in range(3):
        assert list(branches[0].zip(branches[1])) == [double(n) for n in range(10)]
        branches = pickle.loads(pickle.dumps(branches))


def test_each_round_robin_branch_knows_its_length():
    assert [len(branch) for branch in numbers(23).round_robin_demux(3)] == [8, 8, 7]
    assert [len(branch) for branch in numbers(1).round_robin_demux(3)] == [1, 0, 0]


def test_one_column_needs_no_buffer():
    (odd,) = pairs().unzip(2, buffer_size=0, columns_to_skip=[0])
    assert list(odd) == list(range(1, 20, 2))


def test_a_column_to_skip_may_count_from_the_end():
    (even,) = pairs().unzip(2, columns_to_skip=[-1])
    assert list(even) == list(range(0, 20, 2))


def test_a_short_item_is_an_error():
    with pytest.raises(IndexError, match="without a column 2"):
        list(pairs().unzip(3)[2])
