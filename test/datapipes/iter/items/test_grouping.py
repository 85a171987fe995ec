import pytest
from torch.utils.data.datapipes.iter import Grouper as TorchGrouper

from support.loaders import load
from torchdata.datapipes.iter import IterableWrapper


@pytest.mark.parametrize("options", [{}, {"group_size": 3, "guaranteed_group_size": 1}])
def test_each_group_has_its_own_key_also_when_the_buffer_is_full(options):
    letters, options = IterableWrapper("xXyzZxwWwy").sharding_filter(), {"buffer_size": 3, **options}
    groups = list(TorchGrouper(letters, str.lower, **options))
    assert list(letters.groupby(str.lower, **options)) == groups
    expected = [(group[0].lower(), group) for group in groups]
    assert list(letters.groupby(str.lower, keep_key=True, **options)) == expected
    assert list(load(TorchGrouper(letters, str.lower, keep_key=True, **options), 1)) == expected
