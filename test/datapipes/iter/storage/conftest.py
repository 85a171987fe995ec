import pytest

from support.http_server import http_server


@pytest.fixture
def server(request):
    return http_server(request)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def retry_time(short_retries):
    pass
