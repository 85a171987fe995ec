"""The in-memory pipes yield what those of torchdata 0.9.0 do, in the same seeded order."""

import json

import pytest

from support.item_scenarios import SCENARIOS, outcomes
from support.programs import python


@pytest.fixture(scope="module")
def old_outcomes(old_torchdata):
    return json.loads(python("-m", "support.item_scenarios", path=[old_torchdata], cwd=old_torchdata).stdout)


@pytest.mark.parametrize("name", SCENARIOS)
def test_same_items(name, old_outcomes):
    assert any(items for passes in old_outcomes[name] for items in passes)
    assert outcomes(name) == old_outcomes[name]
