import pytest

from support.loaders import load
from torchdata.dataloader2 import DataLoader2
from torchdata.datapipes.iter import Grouper, IterableWrapper


@pytest.mark.parametrize("run", [DataLoader2, lambda pipe: load(pipe, 1)], ids=["in process", "worker"])
@pytest.mark.parametrize("options", [{}, {"group_size": 3, "guaranteed_group_size": 1}])
def test_each_group_has_its_own_key_also_when_the_buffer_is_full(run, options):
    letters, options = "xXyzZxwWwy", {"buffer_size": 3, **options}
    keyed = IterableWrapper(letters).sharding_filter().groupby(str.lower, keep_key=True, **options)
    expected = [(group[0].lower(), group) for group in IterableWrapper(letters).groupby(str.lower, **options)]
    assert list(run(keyed)) == list(run(keyed.concat())) == expected
    assert type(keyed) is Grouper
