"""The benchmark command, on tiny data. Nothing here asserts on a time."""

import re
import urllib.request
from importlib.util import find_spec
from xml.etree import ElementTree

import pytest

from support.programs import ROOT, python
from support.resources import no_leaks
from torchdata.datapipes.iter import IterableWrapper

for module in ("PIL", "matplotlib", "psutil"):
    pytest.importorskip(module)

PAGE = "before\n<!-- comparison -->\nstale\n<!-- /comparison -->\nbetween\n<!-- growth -->\n<!-- /growth -->\nafter\n"


def benchmarks(*arguments, **options):
    return python("-m", "benchmarks", "--quick", *arguments, cwd=ROOT, **options)


def table(text):
    """For each row, its cells by their heads."""
    lines = [[cell.strip(" *`") for cell in line.split("|")[1:-1]] for line in text.splitlines() if line[:2] == "| "]
    return {cells[0]: dict(zip(lines[0], cells, strict=True)) for cells in lines[1:]}


def number(cell):
    return float(cell.replace(",", ""))


@pytest.fixture
def package(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    import benchmarks.speed
    import benchmarks.tables

    return benchmarks


def test_every_row_is_measured_and_written(tmp_path, package):
    (page := tmp_path / "performance.md").write_text(PAGE)
    printed = benchmarks("--peers", "old", "nodes", "--write", tmp_path).stdout
    rows = table(printed)
    left_out = re.findall(r"^`(\S+)` is left out", printed, re.MULTILINE)
    assert set(left_out) <= {"cold", "cold-large", "indexed-cold", "mount", "mount-large"}
    assert list(rows) == [row.name for row in package.rows.ROWS if row.name not in left_out]
    assert number(rows.pop("resume-decoded")["ours"]) <= 10
    assert all(number(cells["ours"]) > 0 for cells in rows.values())
    assert number(rows["position"]["ours"]) < 10_000
    items = rows["items"]
    assert number(items["Lead"]) == pytest.approx(number(items["ours"]) / number(items["torchdata.nodes"]), rel=0.07)
    assert "torchdata 0.9.0 is left out" in printed
    assert page.read_text("utf-8") == PAGE.replace("stale\n", printed)
    assert ElementTree.parse(tmp_path / "benchmarks.svg").getroot().tag.endswith("svg")


def test_peers_are_measured_or_left_out_with_a_note():
    printed = benchmarks("--rows", "jpeg", "--peers", "webdataset", "spdl").stdout
    (cells,) = table(printed).values()
    for peer in ("webdataset", "spdl"):
        assert number(cells[peer]) > 0 if find_spec(peer) else f"{peer} is left out" in printed


def test_a_place_that_the_system_lacks_is_left_out_with_a_note(tmp_path, package, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    rows = [row for row in package.rows.ROWS if row.name == "mount"]
    results, notes = package.runner.run(rows, {"ours": package.job.Job("ours", tmp_path, quick=True)}, 1, None)
    assert (results, notes) == ({}, ["`mount` is left out: it needs mfusepy and FUSE 3."])


def test_the_server_gives_ranges_and_ends_with_its_block(tmp_path, package):
    (tmp_path / "a").write_bytes(b"0123456789")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with no_leaks(), package.places.reachable("http", tmp_path) as url:
        for headers, expected in (
            ({}, b"0123456789"),
            ({"Range": "bytes=2-4"}, b"234"),
            ({"Range": "bytes=8-99"}, b"89"),
        ):
            with direct.open(urllib.request.Request(f"{url}/a", headers=headers), timeout=20) as reply:
                assert reply.read() == expected
    with pytest.raises(OSError, match="refused"):
        direct.open(f"{url}/a", timeout=20)


def test_more_data_takes_no_more_room(tmp_path, package):
    job = package.job.Job("ours", tmp_path, scale=3, quick=True)
    package.shards.SMALL.write(job)
    assert (len(list(tmp_path.iterdir())), len({path.stat().st_ino for path in tmp_path.iterdir()})) == (24, 8)
    assert package.speed.shard_epochs(job, package.shards.SMALL)["later"] > 0
    results = {package.rows.ROWS[0]: {"ours": 2000, "more": 1500}}
    assert list(table(package.tables.growth(results, "more"))["tar"].values())[-3:] == ["2,000", "1,500", "0.75"]


def test_the_tar_samples_benchmark_fills_its_tables():
    output = python("-m", "benchmarks.samples", "--quick", cwd=ROOT).stdout
    assert [len(each.splitlines()) - 2 for each in output.strip().split("\n\n")] == [3, 4, 3, 2]


def test_the_text_benchmark_fills_its_table():
    pytest.importorskip("datasets")
    output = python("-m", "benchmarks.text", "--quick", "--repeats=1", cwd=ROOT).stdout
    rows = [line.split(" | ") for line in output.splitlines() if line.startswith(("| Parquet", "| JSON Lines"))]
    assert [cells[1] for cells in rows] == ["ours", "datasets"] * 2 and all(number(cells[2]) > 0 for cells in rows)


def test_the_text_benchmark_has_its_peer_make_the_same_rows(package):
    pytest.importorskip("pyarrow")
    from benchmarks.text import pack, tokenize

    texts = [letter * size for letter, size in zip("abcde", (5, 2043, 5000, 1, 70), strict=True)]
    (ours,) = IterableWrapper([tokenize({"text": text}) for text in texts]).pack_sequences(2048).batch(9).collate()
    assert all(ours.pop(name).tolist() == rows.tolist() for name, rows in pack(texts).items()) and not ours


def test_wrong_items_give_no_figure(tmp_path, package):
    job = package.job.Job("ours", tmp_path, quick=True)
    package.shards.Corpus("small", 2900, package.shards.SMALL.contents).write(job)
    with pytest.raises(RuntimeError, match="ours gave the wrong items"):
        package.speed.shard_epochs(job, package.shards.SMALL)


def test_requirements_and_leads_follow_the_direction_of_the_unit(package):
    rows = {row.name: row for row in package.rows.ROWS}
    assert "behind webdataset" in rows["jpeg"].miss({"ours": 99, "webdataset": 100})
    assert rows["jpeg"].miss({"ours": 101, "webdataset": 100, "spdl": 200}) is None
    assert "at most 10 %" in rows["resume-time"].miss({"ours": 10.1})
    assert rows["resume-time"].miss({"ours": 9.9}) is None
    figures = {"ours": 20, "webdataset": 10, "spdl": 40}
    text = package.tables.comparison({rows["tar"]: figures, rows["memory"]: {**figures, "spdl": 5}})
    assert re.findall(r"\*\*(.*?)\*\*", text) == ["40.0", "5.00"]
    assert [cells["Lead"] for cells in table(text).values()] == ["0.50", "0.25"]


@pytest.mark.parametrize(
    ("option", "message"), [("--write", "it needs the lines <!-- comparison -->"), ("--old", "torchdata==0.9.0` first")]
)
def test_a_wrong_folder_is_refused_before_measuring(tmp_path, option, message):
    (tmp_path / "performance.md").write_text("no markers")
    result = benchmarks(option, tmp_path, check=False)
    assert result.returncode == 2
    assert message in result.stderr
    assert "Measuring" not in result.stderr
