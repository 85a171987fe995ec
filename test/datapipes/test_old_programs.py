"""Programs written for torchdata 0.9.0 get the same results and no new warnings."""

import json

import pytest

from support.programs import python
from support.user_programs import PROGRAMS, outcome


@pytest.fixture(scope="module")
def old_outcomes(old_torchdata):
    pytest.importorskip("portalocker", reason="the disk cache of 0.9.0 needs it")
    return json.loads(python("-m", "support.user_programs", path=[old_torchdata], cwd=old_torchdata).stdout)


@pytest.mark.parametrize("name", PROGRAMS)
def test_same_outcome(name, old_outcomes):
    assert outcome(name) == old_outcomes[name]
