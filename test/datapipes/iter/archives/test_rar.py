import pickle
import random
import tempfile

import pytest

from support.archives import Trickle, contents, given, opened, rar4_bytes, rar5_bytes
from support.resources import descriptors

rarfile = pytest.importorskip("rarfile")

FILES = {f"d/{index}.bin": random.Random(index).randbytes(index * 50_000) for index in range(4)}
both_formats = pytest.mark.parametrize("pack", [rar4_bytes, rar5_bytes])


@both_formats
def test_members_are_read_in_turns_after_the_pass_and_close_the_file(tmp_path, pack):
    before = descriptors(only_files=True)
    members = dict(opened(tmp_path, {"a.rar": pack({"d": None, **FILES})}).load_from_rar().shuffle())
    heads = {path: stream.read(10) for path, stream in members.items()}
    found = {path: heads[path] + stream.read() for path, stream in members.items()}
    assert found == {str(tmp_path / "a.rar" / name): data for name, data in FILES.items()}
    members.clear()
    assert descriptors(only_files=True) <= before


@both_formats
def test_source_that_cannot_seek_is_copied_until_the_last_member_goes(tmp_path, monkeypatch, pack):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    members = list(given("a.rar", Trickle(pack(FILES), 5000)).load_from_rar())
    assert [data for _, data in contents(members)] == list(FILES.values())
    assert len(list(tmp_path.iterdir())) == 1
    members.clear()
    assert not list(tmp_path.iterdir())


def test_nested_archive():
    data = rar5_bytes({"in.rar": rar4_bytes({"x": b"1"})})
    assert contents(given("a.rar", data).load_from_rar().load_from_rar()) == [("a.rar/in.rar/x", b"1")]


def test_member_seeks_and_pickles():
    [(_, stream)] = given("a.rar", rar5_bytes({"x": b"12345"})).load_from_rar()
    stream.seek(-2, 2)
    assert pickle.loads(pickle.dumps(stream)).read() == stream.read() == b"45"


@both_formats
def test_no_truncation_is_silent(pack):
    data = pack({"1": b"one", "2": b"two"})
    for size in range(len(data)):
        with pytest.raises(rarfile.Error, match=r"^Cannot read a\.rar"):
            list(given("a.rar", data[:size]).load_from_rar())


@both_formats
def test_changed_data_is_an_error_even_after_a_seek(pack):
    [(_, stream)] = given("a.rar", pack({"x": b"content"}).replace(b"content", b"contend")).load_from_rar()
    stream.seek(1)
    with pytest.raises(rarfile.BadRarFile, match=r"a\.rar/x.*CRC"):
        stream.read()


def test_compressed_member_without_a_program(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(rarfile, "CURRENT_SETUP", None)
    with pytest.raises(rarfile.RarCannotExec, match=r"a\.rar/x.*Install unrar"):
        contents(given("a.rar", rar4_bytes({"x": b"1"}, method=0x33)).load_from_rar())


def test_bsdtar_alone_is_not_blamed_on_the_archive(tmp_path, monkeypatch):
    # It answers as the real one does to the command line that rarfile builds.
    (tmp_path / "bsdtar").write_text('#!/bin/sh\n[ "$1" = --version ]\n')
    (tmp_path / "bsdtar").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(rarfile, "CURRENT_SETUP", None)
    with pytest.raises(rarfile.RarCannotExec, match=r"a\.rar/x.*Install unrar, unar or 7z\."):
        contents(given("a.rar", rar4_bytes({"x": b"1"}, method=0x33)).load_from_rar())


@pytest.mark.parametrize(
    "data",
    [rar4_bytes({"x": b"1", "link": b"x"}, links=["link"])]
    + [rar5_bytes({"x": b"1", "link": (kind, "x")}) for kind in (1, 2, 3, 4)],
    ids=["rar 4", "unix", "windows", "junction", "hard"],
)
def test_a_link_gives_its_targets_content(data):
    assert contents(given("a.rar", data).load_from_rar()) == [("a.rar/x", b"1"), ("a.rar/link", b"1")]


def test_a_link_that_leads_nowhere_is_an_error_when_read():
    [(_, stream)] = given("a.rar", rar5_bytes({"link": (1, "/etc/x")})).load_from_rar()
    with pytest.raises(FileNotFoundError, match=r"a\.rar/link: it is a link"):
        stream.read()


def test_a_reference_to_an_identical_file_has_its_content():
    data = rar5_bytes({"x": b"1", "copy": (5, "x")})
    assert contents(given("a.rar", data).load_from_rar()) == [("a.rar/x", b"1"), ("a.rar/copy", b"1")]
