import pytest


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch, short_retries):
    monkeypatch.chdir(tmp_path)
