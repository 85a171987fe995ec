import warnings

import pytest

from torchdata.dataloader2 import DataLoader2
from torchdata.datapipes.iter import IterableWrapper


def warnings_of(pipe):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        items = list(DataLoader2(pipe))
    return items, [str(warning.message) for warning in caught if "keep_key" in str(warning.message)]


def test_the_loader_warns_exactly_where_torch_gives_a_wrong_key():
    items, said = warnings_of(IterableWrapper("xxyzz").groupby(str, keep_key=True, buffer_size=3).header(9))
    assert len(said) == any(key != group[0] for key, group in items)


@pytest.mark.parametrize(
    "group",
    [
        lambda pipe: pipe.groupby(str, keep_key=True, buffer_size=None),
        lambda pipe: pipe.groupby(str, buffer_size=3).map(lambda group: (str(group[0]), group)),
    ],
)
def test_both_remedies_give_the_right_keys(group):
    items, said = warnings_of(group(IterableWrapper("xxyzz")))
    assert sorted((key, list(group)) for key, group in items) == [("x", ["x", "x"]), ("y", ["y"]), ("z", ["z", "z"])]
    assert not said
