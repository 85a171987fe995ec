import pytest

from support.http_server import Resource, http_server
from torchdata.datapipes.iter import IterableWrapper
from torchdata.datapipes.iter.storage import gdrive

WARNING = b"<title>Google Drive - Virus scan warning</title>"
FORM = '<form id="download-form" action="{}"><input type="hidden" name="uuid" value="u&amp;1"></form>'


def attachment(parameters='filename="a.bin"', **options):
    return Resource(b"payload", headers={"Content-Disposition": f"attachment; {parameters}"}, **options)


def read(url, form="read_from_gdrive"):
    return [(name, stream.read()) for name, stream in getattr(IterableWrapper([url]), form)()]


def test_a_small_file_takes_one_request_and_a_sharing_link_works(server):
    server.add("/uc", attachment())
    assert read(f"{server.url}/file/d/1a-B/view?usp=sharing") == [("a.bin", b"payload")]
    assert server.requests == ["/uc?export=download&id=1a-B&usp=sharing"]


@pytest.mark.parametrize(
    ("page", "proof"),
    [
        (Resource(WARNING), "confirm=t"),
        (Resource(headers={"Set-Cookie": "download_warning_1=token"}), "confirm=token"),
        (Resource(WARNING + FORM.format("/uc?step=2").encode()), "step=2&uuid=u%261"),
    ],
)
def test_a_large_file_is_confirmed_and_resumed(server, page, proof):
    file = attachment(drops=[3])
    url = server.add("/uc", lambda request: file if proof in request.path else page)
    assert read(f"{url}?id=1") == [("a.bin", b"payload")]


def test_a_form_that_leads_elsewhere_is_not_followed(server, request):
    elsewhere = http_server(request)
    page = Resource(FORM.format(elsewhere.add("/a", attachment())).encode())
    with pytest.raises(RuntimeError, match="content-disposition"):
        read(server.add("/uc", page))
    assert elsewhere.requests == []


def test_a_spent_quota(server):
    with pytest.raises(RuntimeError, match=r"/uc.*quota was exceeded"):
        read(server.add("/uc", Resource(b"<title>Google Drive - Quota exceeded</title>")))


@pytest.mark.parametrize(
    ("parameters", "name"),
    [
        ("filename=\"gr_e\"; filename*=UTF-8''gr%C3%B6%C3%9Fe", "größe"),
        ('filename="größe; 1"'.encode().decode("latin-1"), "größe; 1"),
        ('filename="../a"', ".._a"),
    ],
)
def test_file_names(server, parameters, name):
    assert read(server.add("/uc", attachment(parameters))) == [(name, b"payload")]


def test_online_reader_chooses_by_host(server, monkeypatch):
    assert gdrive.is_drive_link("https://drive.google.com/uc?id=1")
    assert not gdrive.is_drive_link("https://drive.google.com.example/uc?id=1")
    url = server.add("/uc", attachment())
    assert read(url, "read_from_remote") == [(url, b"payload")]
    monkeypatch.setattr(gdrive, "_HOSTS", {"127.0.0.1"})
    assert read(url, "read_from_remote") == [("a.bin", b"payload")]
