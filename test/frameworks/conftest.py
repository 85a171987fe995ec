import os

import pytest
import torch

from support.training import write_numbers

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")


@pytest.fixture
def shards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shards").mkdir()
    return write_numbers(tmp_path / "shards")


@pytest.fixture
def accelerate():
    if not hasattr(torch.cpu, "device_count"):
        pytest.skip("Accelerate cannot run several ranks on the CPU with this torch")
    return pytest.importorskip("accelerate")


@pytest.fixture
def transformers(accelerate):
    module = pytest.importorskip("transformers")
    if not module.is_torch_available():
        pytest.skip("transformers does not take this torch")
    # Its import is lazy, and the forks would each pay for it.
    assert module.Trainer
    return module
