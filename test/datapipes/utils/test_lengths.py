import pytest

from support.cases.items import numbers
from support.sources import Counting
from torchdata.datapipes.utils.lengths import known_length

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize(
    "build",
    [
        lambda source: source.header(5),
        lambda source: source.header(5).map(str).batch(2).header(9),
        lambda source: source.enumerate().to_map_datapipe(),
        lambda source: source.header(5).enumerate().to_map_datapipe(),
        lambda source: source.set_length(2).shuffled_flatmap(),
        lambda source: source.set_length(2).shuffled_flatmap().header(1),
    ],
)
def test_a_guess_or_a_pass_is_refused_at_any_depth(build):
    source = Counting(["a", "b"])
    with pytest.raises(TypeError):
        known_length(build(source))
    assert source.pulled == 0


def test_exact_lengths_are_given():
    assert known_length(numbers().header(4)) == 4
    assert known_length(numbers().header(9)) == 6
    assert known_length(Counting().header(5).set_length(5).header(3)) == 3
    assert known_length(numbers().enumerate().to_map_datapipe()) == 6


def test_a_loaded_map_knows_its_length():
    pipe = Counting("ab").enumerate().to_map_datapipe()
    assert pipe[0] == "a"
    assert known_length(pipe) == 2


def test_len_reads_the_source_again_after_a_refusal():
    pipe = Counting(["ab", "c"]).set_length(2).shuffled_flatmap()
    with pytest.raises(TypeError, match="has to read its source"):
        known_length(pipe)
    assert len(pipe) == 3
