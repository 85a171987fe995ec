import functools
import http.client
import http.server
import io
import pickle
import random
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from torch.utils.data import DataLoader

from support.archives import Trickle, contents, given, opened, zip_bytes
from support.programs import run
from support.resources import descriptors
from torchdata.datapipes._io import member as io_member

FILES = {f"d/{index}.bin": random.Random(index).randbytes(index * 40_000) for index in range(5)}
EXPECTED = [(f"a.zip/{name}", data) for name, data in FILES.items()]
METHODS = [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
needs_zip = pytest.mark.skipif(not shutil.which("zip"), reason="needs the zip program")


@pytest.mark.parametrize("method", METHODS)
def test_members(method):
    assert contents(given("a.zip", zip_bytes({"d/": b"", **FILES}, method)).load_from_zip()) == EXPECTED


def test_metadata_of_macos_is_left_out():
    data = zip_bytes({"d/a.csv": b"1", "__MACOSX/": b"", "__MACOSX/._d": b"?", "__MACOSX/d/._a.csv": b"?"})
    assert contents(given("a.zip", data).load_from_zip()) == [("a.zip/d/a.csv", b"1")]


def test_empty_archive():
    assert contents(given("a.zip", zip_bytes({})).load_from_zip()) == []


@pytest.mark.parametrize("in_memory", [1000, 1 << 24])
def test_source_that_cannot_seek(monkeypatch, in_memory):
    monkeypatch.setattr(io_member, "_COPY_IN_MEMORY_BYTES", in_memory)
    source = Trickle(zip_bytes(FILES), 5000)
    assert contents(list(given("a.zip", source).load_from_zip())[::-1]) == EXPECTED[::-1]
    assert source.closed


def test_archive_from_an_http_server(tmp_path):
    (tmp_path / "a.zip").write_bytes(zip_bytes(FILES))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server, ThreadPoolExecutor(1) as pool:
        server.timeout = 30
        pool.submit(server.handle_request)
        with closing(http.client.HTTPConnection(*server.server_address, timeout=30)) as connection:
            connection.request("GET", "/a.zip")
            members = list(given("a.zip", connection.getresponse()).load_from_zip())
    assert contents(members) == EXPECTED


def test_members_outlive_the_pass_and_the_last_one_closes_the_file(tmp_path):
    pipe = opened(tmp_path, {"a.zip": zip_bytes(FILES)}).load_from_zip().shuffle()
    before = descriptors(only_files=True)
    members = list(pipe)
    assert len(list(pipe)) == len(FILES)
    while members:
        assert len(descriptors(only_files=True) - before) == 1
        path, stream = members.pop()
        assert stream.read() == FILES[path.split("a.zip/")[1]]
        stream.close()
    assert descriptors(only_files=True) <= before


def test_members_are_read_from_many_threads(tmp_path):
    members = list(opened(tmp_path, {"a.zip": zip_bytes(FILES)}).load_from_zip())
    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(lambda member: member[1].read(), members)) == list(FILES.values())


def test_member_pickles_with_its_position():
    _, stream = list(given("a.zip", zip_bytes(FILES)).load_from_zip())[-1]
    stream.read(7)
    assert pickle.loads(pickle.dumps(stream)).read() == stream.read() == FILES["d/4.bin"][7:]


def test_torch_loader_restarts_with_members_in_a_shuffle_buffer(tmp_path):
    loader = DataLoader(opened(tmp_path, {"a.zip": zip_bytes(FILES)}).load_from_zip().shuffle(), batch_size=None)
    next(iter(loader))
    assert sorted(data for _, data in contents(loader)) == sorted(FILES.values())


def test_nested_archive_is_read_once():
    class Counting(io.BytesIO):
        total = 0

        def read(self, size=-1):
            data = super().read(size)
            self.total += len(data)
            return data

    outer = zip_bytes({"in.zip": zip_bytes(FILES)})
    source = Counting(outer)
    members = list(given("a.zip", source).load_from_zip().load_from_zip())
    assert contents(members[::-1]) == [(f"a.zip/in.zip/{name}", data) for name, data in FILES.items()][::-1]
    assert source.total < 1.5 * len(outer)


def test_paths_stay_below_the_archive():
    data = zip_bytes({"/abs.txt": b"", "../../up.txt": b"", "./d//e.txt": b""})
    paths = [path for path, _ in given("x/a.zip", data).load_from_zip()]
    assert paths == ["x/a.zip/abs.txt", "x/a.zip/up.txt", "x/a.zip/d/e.txt"]


def test_backslashes_from_windows():
    entries = {zipfile.ZipInfo("d\\"): b"", zipfile.ZipInfo("d\\e.txt"): b"1"}
    for entry in entries:
        entry.create_system = 0
    assert contents(given("a.zip", zip_bytes(entries)).load_from_zip()) == [("a.zip/d/e.txt", b"1")]


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_names_that_do_not_declare_their_encoding(encoding):
    name = "café".encode(encoding)
    data = zip_bytes({"x" * len(name): b"1"}).replace(b"x" * len(name), name)
    assert contents(given("a.zip", data).load_from_zip()) == [("a.zip/café", b"1")]


@needs_zip
@pytest.mark.parametrize("options", [[], ["-fz"], ["-fd"]], ids=["plain", "zip64", "streamed"])
def test_archives_of_the_zip_program(tmp_path, options):
    (tmp_path / "d").mkdir()
    (tmp_path / "d" / "猫.txt").write_bytes(b"cat" * 100)
    run(["zip", "-r", *options, "a.zip", "d"], cwd=tmp_path)
    assert contents(given("a", (tmp_path / "a.zip").read_bytes()).load_from_zip()) == [("a/d/猫.txt", b"cat" * 100)]


@needs_zip
def test_encrypted_member(tmp_path):
    (tmp_path / "s.txt").write_bytes(b"text")
    run(["zip", "-P", "word", "a.zip", "s.txt"], cwd=tmp_path)
    data = (tmp_path / "a.zip").read_bytes()
    with pytest.raises(RuntimeError, match=r"a\.zip/s\.txt: it is encrypted.*decompress"):
        contents(given("a.zip", data).load_from_zip())
    assert [archive.read("s.txt", b"word") for _, archive in given("a.zip", data).decompress()] == [b"text"]


def test_every_truncation_is_an_error_even_after_a_stored_zip():
    data = zip_bytes({"in.zip": zip_bytes({"x": b"1"}), "y": b"2"}, zipfile.ZIP_STORED)
    for size in range(len(data)):
        with pytest.raises(zipfile.BadZipFile, match=r"Cannot read a\.zip"):
            contents(given("a.zip", data[:size]).load_from_zip())


@pytest.mark.parametrize("method", METHODS[:3])
def test_no_changed_byte_loses_or_alters_data_silently(method):
    files = {"1": b"one" * 9, "2": b"two", "3": b"three"}
    data = zip_bytes(files, method)
    for index in range(len(data)):
        for mask in (0x01, 0x80):
            damaged = data[:index] + bytes([data[index] ^ mask]) + data[index + 1 :]
            try:
                found = contents(given("a.zip", damaged).load_from_zip())
            except Exception as error:
                assert "a.zip" in str(error).split("This exception is thrown")[0]
            else:
                assert [content for _, content in found] == list(files.values()), index


def test_deflate64_is_not_taken_for_damage():
    data = bytearray(zip_bytes({"x": b"1"}))
    data[data.index(b"PK\x01\x02") + 10] = 9
    with pytest.raises(NotImplementedError, match=r"a\.zip/x.*method 9.*Pack it again"):
        contents(given("a.zip", bytes(data)).load_from_zip())


def test_error_in_a_member_leaves_out_the_credentials_in_a_url():
    data = zip_bytes({"x": b"content"}, zipfile.ZIP_STORED).replace(b"content", b"contend")
    with pytest.raises(zipfile.BadZipFile, match=r"^Cannot read https://example\.invalid/a\.zip/x: Bad CRC"):
        contents(given("https://me:secret@example.invalid/a.zip", data).load_from_zip())


def test_text_stream_is_refused(tmp_path):
    with pytest.raises(TypeError, match=r"a\.zip is open as text.*open_files\('b'\)"):
        list(opened(tmp_path, {"a.zip": zip_bytes(FILES)}, "t").load_from_zip())


def test_a_link_gives_its_targets_content_or_an_error():
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        links = {"a": "d/b", "d/b": "../-", "folder": "d", "outside": "../-"}
        # `zip` gives what it reads from standard input the mode of a pipe.
        for name, content in {"-": "text", "d/c": "other", **links}.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (0o120777 if name in links else 0o010600) << 16
            archive.writestr(entry, content)
    *members, (_, outside) = given("z", data.getvalue()).load_from_zip()
    assert contents(members) == [("z/-", b"text"), ("z/d/c", b"other"), ("z/a", b"text"), ("z/d/b", b"text")]
    with pytest.raises(FileNotFoundError, match="z/outside: it is a link"):
        outside.read()
