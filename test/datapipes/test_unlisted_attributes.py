"""Options, digests and indices are attributes, as in torchdata 0.9.0, and still stay out of errors."""

import pytest

from support.errors import all_text_of
from support.stores import ais_cluster, offline_datasets
from torchdata.datapipes.iter import HuggingFaceHubReader, IterableWrapper
from torchdata.datapipes.map import SequenceWrapper

SECRET = "hunter2"


def source():
    return IterableWrapper([])


@pytest.mark.parametrize(
    ("build", "attribute"),
    [
        (lambda: source().check_hash({"a": SECRET}), "hash_dict"),
        (lambda: source().open_files_by_fsspec(kwargs_for_open={"key": SECRET}), "kwargs_for_open"),
        (lambda: source().save_by_fsspec(kwargs_for_open={"key": SECRET}), "kwargs_for_open"),
        (lambda: source().list_files_by_fsspec(key=SECRET), "kwargs_for_connection"),
        (lambda: source().read_from_http(auth=SECRET), "query_params"),
    ],
)
def test_options(build, attribute):
    pipe = build()
    assert SECRET in repr(getattr(pipe, attribute))
    # Without torch's hook on the source, the pipe under test is the one that describes itself.
    vars(pipe)[pipe.input_name] = map(int, "x")
    with pytest.raises(ValueError, match=f"__iter__ of {type(pipe).__name__}") as caught:
        list(iter(pipe))
    assert SECRET not in all_text_of(caught.value)


def test_indices():
    with pytest.raises(IndexError) as caught:
        list(SequenceWrapper("a").to_iter_datapipe(list(range(10_000))))
    assert len(str(caught.value)) < 1000


def test_hugging_face_options(request):
    offline_datasets(request)
    pipe = HuggingFaceHubReader("csv", data_files="missing.csv", token=SECRET)
    assert pipe.config_kwargs["token"] == SECRET
    with pytest.raises(FileNotFoundError) as caught:
        list(pipe)
    assert SECRET not in all_text_of(caught.value)


def test_the_aistore_client(request):
    pipe = IterableWrapper([]).list_files_by_ais(ais_cluster(request, {"a": b""}).url)
    assert [entry.name for entry in pipe.client.bucket("bucket").list_objects().entries] == ["a"]


def test_the_path_manager_can_be_replaced():
    pipe = pytest.importorskip("iopath") and IterableWrapper([]).open_files_by_iopath()
    manager = type(pipe.pathmgr)()
    pipe.pathmgr = manager
    assert pipe.pathmgr is manager
