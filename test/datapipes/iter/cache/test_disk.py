import hashlib
import io
import os
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from support.http_server import Resource, http_server
from torchdata.datapipes.iter import EndOnDiskCacheHolder, IterableWrapper
from torchdata.datapipes.utils.traverse import traverse_dps


def files():
    return sorted(str(path) for path in Path().rglob("*") if path.is_file())


def fetch(name):
    return name, str(name).encode()


def unpack(name):
    return [(f"{name}/{index}", b"member") for index in range(3)]


def refuse(name):
    raise AssertionError(f"{name} should have been cached")


def downloads(source, fn=fetch, **options):
    source = IterableWrapper(source) if isinstance(source, (list, range)) else source
    return source.on_disk_cache("c/{}".format, **options).map(fn).end_caching(same_filepath_fn=True, timeout=2)


def archives(names, fn=unpack, between=lambda pipe: pipe, **options):
    return between(IterableWrapper(names).on_disk_cache(**options).map(fn).unbatch()).end_caching(timeout=2)


def test_over_a_thousand_files_cold_then_warm():
    expected = [f"c/{index}" for index in range(1010)]
    assert list(downloads(range(1010))) == list(downloads(range(1010), refuse)) == expected
    assert files() == sorted(expected)


def test_order_is_the_same_whatever_is_cached():
    list(downloads(["b"]))
    assert list(downloads(["a", "b", "c"])) == ["c/a", "c/b", "c/c"]


def test_cycle_above_and_below():
    calls = []
    pipe = downloads(IterableWrapper(["a", "b"]).cycle(2), lambda name: calls.append(name) or fetch(name))
    assert list(pipe.cycle(2)) == ["c/a", "c/b"] * 4
    assert calls == ["a", "b"]


def test_an_endless_input():
    paths = iter(downloads(IterableWrapper(["a", "b"]).cycle()))
    assert [next(paths) for _ in range(5)] == ["c/a", "c/b", "c/a", "c/b", "c/a"]


def test_a_peek_leaves_a_whole_entry_and_no_lock():
    peeking = iter(archives(["a", "b"]))
    assert next(peeking) == "a/0"
    assert files() == ["a.torchdata_list", "a/0", "a/1", "a/2"]
    assert list(archives(["a"], refuse)) == ["a/0", "a/1", "a/2"]


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failed_attempt_leaves_nothing(error):
    class Broken(io.BytesIO):
        def read(self, size):
            if self.tell():
                raise error
            return super().read(2)

    with pytest.raises(error):
        list(archives(["a"], lambda name: [("a/0", b"whole"), ("a/1", Broken(b"half"))]))
    assert files() == []
    assert list(archives(["a"])) == ["a/0", "a/1", "a/2"]


@pytest.mark.parametrize(
    "between", [lambda pipe: pipe.shuffle(), lambda pipe: pipe.batch(5).unbatch()], ids=["shuffle", "batch"]
)
def test_a_stage_that_reads_ahead_does_not_mix_entries(between):
    list(archives(["a", "b"], between=between))
    assert sorted(archives(["a"], refuse)) == ["a/0", "a/1", "a/2"]


def test_an_input_that_gives_nothing_is_tried_again():
    pipe = archives(["a"], between=lambda pipe: pipe.filter(lambda _: False))
    assert list(pipe) == list(pipe) == files() == []
    assert len(list(archives(["a"]))) == 3


def test_a_deleted_member_is_made_again():
    list(archives(["a"]))
    os.unlink("a/1")
    assert [Path(path).read_bytes() for path in archives(["a"])] == [b"member"] * 3


def test_the_key_may_be_one_of_several_files():
    assert list(archives(["a"], lambda _: [("a", b"1"), ("b", b"2")])) == list(archives(["a"], refuse)) == ["a", "b"]


def test_odd_names_survive_the_list():
    names = ["line\nbreak", '"quoted"', "space ", "größe", "cr\r", "x" * 255, "sep\u2028\x0c"]
    assert list(archives(["k"], lambda _: [(name, b"") for name in names])) == list(archives(["k"], refuse)) == names


def test_paths_may_be_path_objects():
    digests = {Path("c/a"): hashlib.sha256(b"a").hexdigest()}
    pipe = IterableWrapper(["a"]).on_disk_cache(Path("c").joinpath, digests).map(fetch)
    assert list(pipe.end_caching(same_filepath_fn=True)) == ["c/a"]


def test_hashes_guard_new_and_cached_files():
    options = {"hash_dict": {"c/a": hashlib.md5(b"a").hexdigest()}, "hash_type": "md5"}
    with pytest.raises(RuntimeError, match=r"c/a.*does not match"):
        list(downloads(["a"], lambda name: (name, b"wrong"), **options))
    with pytest.raises(RuntimeError, match="Unspecified hash for file c/b"):
        list(downloads(["b"], **options))
    assert files() == []
    Path("c/a").write_bytes(b"rotten")
    assert [Path(path).read_bytes() for path in downloads(["a"], **options)] == [b"a"]
    assert list(downloads(["a"], refuse, **options)) == ["c/a"]


def test_extra_check_rejects_a_cached_file():
    list(downloads(["a"], lambda name: (name, b"")))
    assert [Path(path).read_bytes() for path in downloads(["a"], extra_check_fn=os.path.getsize)] == [b"a"]


@pytest.mark.parametrize("data", ["text", io.StringIO("text"), ["te", "xt"]])
def test_text(data):
    pipe = IterableWrapper(["a"]).on_disk_cache().map(lambda name: (name, data)).end_caching("t")
    assert [Path(path).read_text() for path in pipe] == ["text"]


@pytest.mark.parametrize(("names", "count"), [(["a"], 2), (["a", "b"], 1)])
def test_a_path_written_twice_is_an_error(names, count):
    with pytest.raises(ValueError, match=r"same .*`filepath_fn`"):
        list(archives(names, lambda _: [("same", b"")] * count))


def at_one_path(*inputs, **options):
    pipe = IterableWrapper(inputs).on_disk_cache(lambda _: "data.csv", **options)
    return pipe.map(fetch).end_caching(same_filepath_fn=True)


@pytest.mark.parametrize(
    ("first", "second"), [("train/data.csv", "test/data.csv"), ("s3://b/get?id=1", "s3://b/get?id=2"), ([1], [2])]
)
def test_two_inputs_with_one_path_are_refused(first, second, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(os, "setxattr", raising=False)
        paths = iter(at_one_path(first, first, second))
        assert [next(paths), next(paths)] == ["data.csv"] * 2
        with pytest.raises(ValueError, match=r"data\.csv to two different inputs"):
            next(paths)
    os.unlink("data.csv")
    try:
        os.setxattr(".", "user.test", b"")
    except (OSError, AttributeError):
        pytest.skip("another pipeline is only noticed on a file system with extended attributes")
    list(at_one_path(first))
    with pytest.raises(ValueError, match=r"data\.csv to two different inputs"):
        list(at_one_path(second))
    assert list(at_one_path(second, hash_dict={"data.csv": hashlib.sha256(str(first).encode()).hexdigest()}))


def test_an_input_stays_the_same_when_it_is_signed_anew_or_moved_with_the_cache():
    assert len(list(at_one_path("https://b/a?Signature=1", "https://me:x@b/a?Signature=2"))) == 2
    os.mkdir("old")
    Path("old/a").touch()
    list(archives([os.path.abspath("old/a")], lambda name: [(f"{name}.txt", b"")], filepath_fn="{}.txt".format))
    os.rename("old", "new")
    assert list(archives(["new/a"], refuse, filepath_fn="{}.txt".format)) == ["new/a.txt"]


def test_caches_nest():
    inner = downloads(IterableWrapper(["a"]).on_disk_cache("outer/{}".format))
    assert list(inner.open_files("b").end_caching(filepath_fn=lambda path: f"outer/{path[-1]}")) == ["outer/a"]
    assert files() == ["c/a", "outer/a"]


@pytest.mark.parametrize("above", [True, False])
def test_shuffle_and_sharding_above_or_below(above):
    source = IterableWrapper(range(12))
    pipe = downloads(source.shuffle().sharding_filter()) if above else downloads(source).shuffle().sharding_filter()
    expected = [f"c/{index}" for index in range(12)]
    epochs = []
    for _ in ("cold", "warm"):
        torch.manual_seed(0)
        epochs.append(list(DataLoader(pipe, batch_size=None, num_workers=2, multiprocessing_context="fork")))
    assert epochs[0] == epochs[1] != expected
    assert sorted(epochs[0]) == sorted(expected)


def test_the_graph_is_a_chain_from_the_end_to_the_source():
    source = IterableWrapper([])
    graph, chain = traverse_dps(downloads(source)), []
    while graph:
        ((pipe, graph),) = graph.values()
        chain.append(pipe)
    assert isinstance(chain[0], EndOnDiskCacheHolder) and chain[-1] is source


def test_a_second_input_between_the_ends_is_refused():
    with pytest.raises(ValueError, match="cannot come between"):
        archives(["a"], between=lambda pipe: pipe.zip(IterableWrapper([1])))


def test_sharding_between_the_ends_is_refused_before_anything_is_written():
    shard = IterableWrapper(["a", "b"]).on_disk_cache().sharding_filter()
    pipe = shard.map(fetch).end_caching()
    shard.apply_sharding(2, 0)
    with pytest.raises(ValueError, match="cannot come between"):
        list(pipe)
    assert files() == []


def test_a_fork_between_the_ends_works():
    names, copies = IterableWrapper(["a", "b"]).on_disk_cache().fork(2)
    assert [Path(path).read_text() for path in names.zip(copies).end_caching("w")] == ["a", "b"]


def test_a_stage_that_replays_is_an_error():
    with pytest.raises((RuntimeError, ValueError), match=r"did not read the input for b|a/0 to two different"):
        list(archives(["a", "b"], between=lambda pipe: pipe.in_memory_cache()))
    assert not os.path.exists("b.torchdata_list")


def test_misuse():
    source = IterableWrapper([1])
    holder = source.on_disk_cache()
    with pytest.raises(RuntimeError, match="Expected `OnDiskCacheHolder` existing"):
        source.end_caching()
    with pytest.raises(RuntimeError, match="Please call `end_caching"):
        list(holder)
    with pytest.raises(ValueError, match="mutually exclusive"):
        holder.end_caching(filepath_fn=str, same_filepath_fn=True)
    with pytest.raises(ValueError, match="`timeout` must be"):
        holder.end_caching(timeout=-1)
    with pytest.raises(ValueError, match="Invalid hash_type"):
        source.on_disk_cache(hash_dict={}, hash_type="crc")
    pipe = holder.end_caching()
    for ended in (holder, pipe):
        with pytest.raises(RuntimeError, match="can only be invoked once"):
            ended.end_caching()
    with pytest.raises(TypeError, match="Pass a `filepath_fn`"):
        list(pipe)
    with pytest.raises(TypeError, match=r"needs \(name, data\) pairs"):
        list(IterableWrapper(["ab"]).on_disk_cache().end_caching())


@pytest.mark.parametrize("first", ["key", "other"])
def test_an_entry_with_a_skipped_download_is_tried_again(request, first):
    server = http_server(request)
    urls = [server.add(f"/{first}", Resource(b"1")), f"{server.url}/late"]
    pipe = IterableWrapper(["key"]).on_disk_cache().map(lambda _: urls).unbatch().read_from_http(skip_on_error=True)
    pipe = pipe.end_caching(filepath_fn=os.path.basename)
    with pytest.warns(UserWarning, match="404"):
        assert list(pipe) == [first]
    server.add("/late", Resource(b"2"))
    assert list(pipe) == list(pipe) == [first, "late"]
    assert len(server.requests) == 4


def test_a_dropped_download_is_not_cached(request, monkeypatch):
    monkeypatch.setenv("TORCHDATA_RETRY_SECONDS", "0")
    url = http_server(request).add("/a", Resource(b"0123456789", ranges=False, drops=[4]))
    pipe = IterableWrapper([url]).on_disk_cache(os.path.basename).read_from_http().end_caching(same_filepath_fn=True)
    with pytest.raises(ConnectionError):
        list(pipe)
    assert files() == []
    assert [Path(path).read_bytes() for path in pipe] == [b"0123456789"]
