import pytest

from support.errors import all_text_of
from support.stores import ais_cluster
from torchdata.datapipes.iter import IterableWrapper


def test_lists_every_page_and_loads(request):
    wanted = {f"train/{index} ?#.bin": b"%d" % index for index in range(5)}
    server = ais_cluster(request, {**wanted, "test/0.bin": b""})
    pipe = IterableWrapper(["ais://bucket/train/"]).list_files_by_ais(server.url).load_files_by_ais(server.url)
    assert [(url.removeprefix("ais://bucket/"), stream.read()) for url, stream in pipe] == list(wanted.items())


def test_a_listing_is_sorted_and_has_no_folder_markers(request):
    server = ais_cluster(request, dict.fromkeys(["d/c", "d/", "d/b", "d/a"], b""))
    urls = IterableWrapper(["ais://bucket/d/"]).list_files_by_ais(server.url)
    assert list(urls) == [f"ais://bucket/d/{name}" for name in "abc"]


def test_a_drop_is_resumed_from_the_named_provider(request):
    server = ais_cluster(request, {"a": b"0123456789"})
    server.routes["/v1/objects/bucket/a"].drops = [4]
    ((_, stream),) = IterableWrapper(["gcp://bucket/a"]).load_files_by_ais(server.url)
    assert stream.read() == b"0123456789"
    assert server.request_headers[-1]["Range"] == "bytes=4-9" and "provider=gcp" in server.requests[-1]


@pytest.mark.parametrize("form", ["list_files_by_ais", "load_files_by_ais"])
def test_errors_name_the_bucket_and_not_the_password(request, form):
    endpoint = ais_cluster(request, {}).url.replace("://", "://me:SECRET@")
    with pytest.raises(Exception, match="gone") as caught:
        list(getattr(IterableWrapper(["ais://gone/a"]), form)(endpoint))
    assert "SECRET" not in all_text_of(caught.value)
