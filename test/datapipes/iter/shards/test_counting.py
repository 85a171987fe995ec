import json
import os
import shlex
import tarfile
import zlib
from pathlib import Path

import numpy as np
import pytest

from support.errors import all_text_of
from support.http_server import Resource, http_server
from support.programs import python
from support.served_shards import keys, serve_folder, share, take_bytes_asked, write_counted
from torchdata.datapipes.__main__ import main
from torchdata.datapipes.iter import TarSamples
from torchdata.datapipes.iter.shards import indexing, tar_format
from torchdata.datapipes.iter.shards.count_files import Count, Counts

STORED = Path(__file__).parent / "stored"
SIZES = {"0.tar": 3, "1.tar": 5}
WIDS = {"shardlist": [{"url": name, "nsamples": count} for name, count in SIZES.items()]}
TIMM = {
    "splits": {
        "train": {"filenames": ["0.tar"], "shard_lengths": [3]},
        "val": {"filenames": ["1.tar"], "shard_lengths": [5]},
    }
}


@pytest.fixture
def scanned(monkeypatch):
    """The file names of the shards that are scanned."""
    names, scan = [], tar_format.scan_shard

    def recording(path, *arguments, **options):
        names.append(os.path.basename(path))
        return scan(path, *arguments, **options)

    monkeypatch.setattr(tar_format, "scan_shard", recording)
    return names


def test_local_shards_are_scanned_once_and_their_folder_is_left_alone(scanned):
    write_counted(".", [3, 5])
    assert len(TarSamples(".")) == len(TarSamples(os.getcwd())) == 8
    assert sorted(scanned) == sorted(os.listdir()) == ["0.tar", "1.tar"]
    # The same size, as tar pads it.
    write_counted(".", [2])
    os.utime("0.tar", (1, 1))
    assert len(TarSamples(".")) == 7
    assert scanned[2:] == ["0.tar"]


def test_scanning_needs_no_writable_home(monkeypatch):
    expected = write_counted(".", [4])
    monkeypatch.setenv("XDG_CACHE_HOME", os.path.abspath("0.tar"))
    assert keys(share(TarSamples("."), 2, 1)) == expected[2:]


def test_a_long_scan_reports_its_progress(monkeypatch, capsys):
    write_counted(".", [1, 1])
    monkeypatch.setattr(indexing, "_REPORT_SECONDS", -1)
    TarSamples(".")
    assert capsys.readouterr().err.splitlines()[-2:] == ["Shards counted: 1 of 2", "Shards counted: 2 of 2"]


def test_a_scan_with_damage_is_not_remembered():
    expected = write_counted(".", [8])
    os.truncate("0.tar", 5 * 3072 + 600)
    with pytest.warns(UserWarning, match=r"0\.tar"):
        assert keys(TarSamples(".", on_error="warn")) == expected[:5]
    with pytest.raises(tarfile.ReadError, match=r"0\.tar"):
        TarSamples(".")


@pytest.mark.parametrize("size", [5 * 3072 + 1536, 5 * 3072 + 600])
def test_a_shard_that_was_damaged_after_its_scan_keeps_its_count(size):
    expected = write_counted(".", [8, 2])
    before = TarSamples(".").fingerprint()
    os.truncate("0.tar", size)
    with pytest.warns(UserWarning, match=r"0\.tar"):
        pipe = TarSamples(".", on_error="warn")
        assert keys(pipe) == expected[:5] + expected[8:]
    assert (pipe.fingerprint(), pipe._skipped) == (before, 3)


def test_what_is_no_data_set_is_refused():
    write_counted(".", [0])
    with pytest.raises(ValueError, match=r"no sample in 0\.tar"):
        TarSamples("0.tar")
    os.mkfifo("fifo.tar")
    with pytest.raises(OSError, match="Only ordinary files"):
        TarSamples("fifo.tar")


@pytest.mark.parametrize(
    "files",
    [
        {"sizes.json": SIZES},
        {"_info.json": TIMM},
        {"0_stats.json": {"count": 9, "successes": 3}, "1_stats.json": {"count": 9, "successes": 5}},
        {"sizes.json": {"0.tar": 3}, ".torchdata-index/1.tar.idx": {"format": 1, "size": 20480, "samples": 5}},
    ],
    ids=["open_clip", "timm", "img2dataset", "mixed"],
)
def test_counts_are_found_beside_remote_shards(request, files):
    expected = write_counted(".", [3, 5])
    server = serve_folder(request, ".")
    for name, content in files.items():
        server.add(f"/{name}", Resource(json.dumps(content).encode()))
    pipe = TarSamples(server.url + "/{0..1}.tar?token=1")
    assert not [path for path in server.requests if ".tar?" in path or not path.endswith("?token=1")]
    assert keys(pipe) == expected


def test_the_statistics_of_video2dataset_are_no_count(request):
    write_counted(".", [3])
    Path("0_stats.json").write_text('{"count": 3, "successes": 2, "failed_to_subsample": 0}')
    with pytest.raises(ValueError, match=r"needs the number of samples in .*0\.tar"):
        TarSamples(serve_folder(request, ".").url + "/0.tar")


def test_a_store_may_refuse_to_say_that_a_file_is_missing(request):
    expected = write_counted(".", [3, 5])
    Path("_info.json").write_text(json.dumps(TIMM))
    server = serve_folder(request, ".")
    for name in (
        ".torchdata-index/counts.json",
        ".torchdata-index/0.tar.idx",
        ".torchdata-index/1.tar.idx",
        "sizes.json",
    ):
        server.add(f"/{name}", Resource(status=403))
    assert keys(TarSamples(server.url + "/{0..1}.tar")) == expected


def test_gathered_counts_spare_a_file_for_each_local_shard_until_it_changes(scanned):
    write_counted(".", [3, 5])
    assert main(["index", "."]) == 0
    for index in Path(".torchdata-index").glob("*.idx"):
        index.unlink()
    del scanned[:]
    assert (len(TarSamples(".")), scanned) == (8, [])
    # The same size, as tar pads it.
    write_counted(".", [2])
    os.utime("0.tar", (4e9, 4e9))
    assert (len(TarSamples(".")), scanned) == (7, ["0.tar"])


def test_the_command_adds_checksums_to_an_index_of_format_1():
    write_counted(".", [3])
    Path(".torchdata-index").mkdir()
    Path(".torchdata-index/0.tar.idx").write_text(json.dumps({"format": 1, "size": 10240, "samples": 3}))
    assert main(["index", "."]) == 0
    index = json.loads(Path(".torchdata-index/0.tar.idx").read_text())
    assert index["checksum"] == zlib.crc32(Path("0.tar").read_bytes())


def test_another_programs_file_is_passed_over(request):
    server = http_server(request)
    server.add("/sizes.json", Resource(b'{"thumbnail": [64, 64]}'))
    server.add("/_info.json", Resource(json.dumps(TIMM).encode()))
    with pytest.warns(UserWarning, match=r"sizes\.json.*thumbnail"):
        assert len(TarSamples(server.url + "/{0..1}.tar")) == 8


def test_without_counts_the_error_gives_a_command_that_works(request):
    expected = write_counted(".", [200, 5])
    server = serve_folder(request, ".")
    shards = server.url + "/{0..1}.tar"
    with pytest.raises(ValueError, match=r"pass counts='index/counts\.json'") as caught:
        TarSamples(shards)
    command = shlex.split(str(caught.value).splitlines()[1])
    assert python(*command[1:]).stdout == "Indexed. Shards: 2. Samples: 205.\n"
    pipe = TarSamples(shards, counts="index/counts.json")
    take_bytes_asked(server)
    assert keys(share(pipe, 41, 39)) == expected[195:200]
    assert take_bytes_asked(server) < 30_000


def test_without_counts_the_error_comes_early_and_shows_no_credentials(request):
    server = http_server(request)
    for number in range(500):
        server.add(f"/{number}.tar", Resource(b"shard"))
    with pytest.raises(ValueError, match="datapipes index") as caught:
        TarSamples(server.url.replace("//", "//user:secret@") + "/{0..499}.tar?token=secret")
    assert "secret" not in all_text_of(caught.value)
    assert len(server.requests) < 100
    with pytest.raises(FileNotFoundError, match=r"typo\.tar"):
        TarSamples(server.url + "/typo.tar")


def test_another_host_gets_no_storage_options(request):
    servers = http_server(request), http_server(request)
    for server in servers:
        counts = server.add("/sizes.json", Resource(json.dumps(SIZES).encode()))
        TarSamples(servers[0].url + "/0.tar", counts=counts, storage_options={"headers": {"Authorization": "key"}})
    assert [server.request_headers[0]["Authorization"] for server in servers] == ["key", None]


@pytest.mark.parametrize(
    "counts",
    [
        {"https://host/a/x%20y.tar?q=1": 3, "https://host/b/x%20y.tar": np.int64(5)},
        {"a/x%20y.tar": 3.0, Path("b/x%20y.tar"): "5", "x%20y.tar": 1},
        {"x y.tar": 4},
        {"C:\\old\\x y.tar": 4},
    ],
)
def test_the_names_that_counts_may_use(counts):
    assert len(TarSamples("https://host/{a,b}/x%20y.tar?q=1", counts=counts)) == 8


def test_accents_match_however_they_are_encoded():
    assert len(TarSamples("s3://bucket/caf\u00e9.tar", counts={"cafe\u0301.tar": 3})) == 3


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("content", [SIZES, TIMM, WIDS, {"energon_version": "7.4.1", "shard_counts": SIZES}])
def test_counts_files(content, encoding):
    Path("counts").write_text(json.dumps(content, indent=1), encoding, newline="\r\n")
    assert len(TarSamples("s3://bucket/{0..1}.tar", counts=Path("counts"))) == 8


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("", "not JSON"),
        ("0.tar,3", "not JSON"),
        ("[" * 100_000, "not JSON"),
        ("[3]", "JSON object"),
        ('{"0.tar": 3, "0.tar": 4}', r"0\.tar twice"),
        ('{"0.tar": 2.5}', r"count of 0\.tar must be a whole number"),
        *((f'{{"0.tar": {value}}}', "whole number") for value in ["-1", "true", "NaN", "1e99", '"1,000"', "null"]),
        ('{"splits": {"train": {"filenames": ["0.tar"]}}}', "shard_lengths"),
        ('{"splits": [1]}', "must hold objects"),
        ('{"format": 3, "shards": []}', "newer"),
        ('{"format": 2, "shards": ["0.tar"], "samples": [3]}', "equally long lists"),
        (
            json.dumps({"format": 2, "shards": ["0.tar"], **{name: [1] for name in Count._fields}, "unit": [None]}),
            "unit is not",
        ),
        ('{"1.tar": 3}', r"no count for s3://bucket/0\.tar.*such as 1\.tar"),
        ('{"a/0.tar": 3, "b/0.tar": 4}', "no count for"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_counts_files(text, phrase):
    Path("mine.json").write_text(text)
    with pytest.raises(ValueError, match=rf"mine\.json.*{phrase}"):
        TarSamples("s3://bucket/0.tar", counts="mine.json")


def test_counts_of_another_type():
    with pytest.raises(TypeError, match="`counts` must map file names"):
        TarSamples("0.tar", counts=[3])


def test_the_stored_summaries_are_read_and_written():
    counts = Counts.from_bytes((STORED / "counts-1.json").read_bytes(), "counts.json")
    assert counts.entries == {"0.tar": Count(3, 10240, unit=1), "1.tar.gz": Count(5, 321, unit=0)}
    counts = Counts.from_bytes(data := (STORED / "counts-2.json").read_bytes(), "counts.json")
    assert counts.entries == {"0.tar": Count(3, 10240, 1, 10240, 7), "1.tar.gz": Count(5, 321)}
    assert counts.to_summary() == data


def test_the_command_goes_on_where_it_stopped(scanned, capsys, request):
    write_counted(".", [3, 5, 2])
    sound = Path("1.tar").read_bytes()
    Path("1.tar").write_bytes(sound[:700])
    assert main(["index", ".", "--jobs", "1"]) == 1
    assert "1.tar" in capsys.readouterr().err
    Path("1.tar").write_bytes(sound)
    assert main(["index", "{0..1}.tar", "--jobs", "1"]) == main(["index", "2.tar"]) == 0
    assert scanned == ["0.tar", "1.tar", "1.tar", "2.tar"]
    server = serve_folder(request, ".")
    assert len(TarSamples(server.url + "/{0..2}.tar")) == len(TarSamples(".")) == 10
    assert set(server.requests) == {"/.torchdata-index/counts.json", "/0.tar"}
    assert main(["index", "0.tar", "--force"]) == 0
    assert scanned[4:] == ["0.tar"]


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [(["missing.tar"], "missing.tar"), (["http://host/0.tar"], "--to"), (["a/0.tar", "b/0.tar", "--to", "c"], "Two")],
)
def test_the_command_explains_its_errors(arguments, phrase, capsys):
    assert main(["index", *arguments]) == 1
    assert phrase in capsys.readouterr().err
