import gzip
import io
import json
import os
import pty
import random
import shutil
import subprocess
import sys
import tarfile
import wave
from html.parser import HTMLParser
from pathlib import Path

import pytest

from support.served_shards import serve_folder, take_bytes_asked
from torchdata.datapipes.__main__ import main
from torchdata.datapipes.iter import IterableWrapper

Image = pytest.importorskip("PIL.Image")
pyarrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")

MARKUP = "<script>alert(1)</script><img src=x onerror=alert(1)>\x1b[2J\x9b"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch, short_retries):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capsys):
    def run(*arguments, status=0):
        try:
            found = main(list(arguments))
        except SystemExit as stop:
            found = stop.code
        output, errors = capsys.readouterr()
        assert found == status, output + errors
        return output + errors if status else output

    return run


def picture():
    Image.frombytes("RGB", (30, 20), random.Random(0).randbytes(1800)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def sound():
    with wave.open(file := io.BytesIO(), "wb") as writer:
        writer.setparams((1, 2, 8000, 0, "NONE", ""))
        writer.writeframes(bytes(1600))
    return file.getvalue()


def write_tar(path, members):
    with tarfile.open(path, "w:gz" if path.endswith("gz") else "w") as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))


def samples_of(shard):
    return [{"__key__": f"k{n:02}", "png": picture(), "txt": f"text {n:02}"} for n in range(6 * shard, 6 * shard + 6)]


def by_webdataset(shard):
    with pytest.importorskip("webdataset").TarWriter(f"{shard}.tar") as writer:
        for sample in samples_of(shard):
            writer.write(sample)


def by_gnu_tar(shard):
    """Unsorted, as a folder's files are."""
    if not shutil.which("tar"):
        pytest.skip("needs tar")
    for sample in (samples := samples_of(shard)):
        Path(sample["__key__"] + ".png").write_bytes(sample["png"])
        Path(sample["__key__"] + ".txt").write_text(sample["txt"])
    names = [sample["__key__"] + extension for extension in (".png", ".txt") for sample in samples]
    subprocess.run(["tar", "czf", f"{shard}.tar.gz", *names], check=True)


def by_us(shard):
    if not shard:
        list(IterableWrapper(samples_of(0) + samples_of(1)).save_to_shards("{:d}.tar", max_samples=6))


def by_pyarrow(shard):
    rows = [{"image": {"bytes": sample["png"], "path": None}, "txt": sample["txt"]} for sample in samples_of(shard)]
    parquet.write_table(pyarrow.Table.from_pylist(rows), f"{shard}.parquet", row_group_size=4)


def as_lines(shard):
    lines = "".join(json.dumps({"txt": sample["txt"]}) + "\n" for sample in samples_of(shard))
    Path(f"{shard}.jsonl.gz").write_bytes(gzip.compress(lines.encode()))


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize(
    ("write", "suffix", "names"),
    [
        (by_webdataset, "tar", [".png", ".txt"]),
        (by_gnu_tar, "tar.gz", [".png", ".txt"]),
        (by_us, "tar", [".png", ".txt"]),
        (by_pyarrow, "parquet", ["image.bytes", "txt"]),
        (as_lines, "jsonl.gz", ["txt"]),
    ],
)
def test_the_commands_read_what_each_writer_wrote(write, suffix, names, is_remote, run, request):
    write(0), write(1)
    shards = (serve_folder(request, ".").url + "/" if is_remote else "") + "{0..1}." + suffix
    facts = json.loads(run("info", shards, "--json"))
    size = sum(path.stat().st_size for path in Path().glob(f"*.{suffix}"))
    assert [facts[name] for name in ("shards", "samples", "bytes", "estimates")] == [2, 12, size, []]
    assert facts["index"] == ("yes" if write in (by_us, by_pyarrow) else "no")
    assert list(facts["fields"]) == names
    assert facts["fields"][names[-1]] == {"share": 1, "min": 7, "mean": 7, "max": 7}
    assert "Samples: 12\n" in run("info", shards)
    assert run("verify", shards, "--decode") == "Shards: 2. Samples: 12. Problems: 0.\n"
    shown = run("show", shards, "7")
    assert "txt: text 07\n" in shown and shown.count("image, 30 x 20") == len(names) - 1
    key = "k08" if "tar" in suffix else os.path.normpath(shards.replace("{0..1}", "1")) + "/2"
    assert "text 08" in run("show", shards, key)
    assert run("show", shards).count("txt: text") == 5
    for missing in "12", "nothing":
        assert missing in run("show", shards, missing, status=1)


@pytest.mark.parametrize("suffix", ["tar", "tar.gz", "jsonl"])
def test_info_reads_little_of_a_large_data_set_and_names_its_estimates(suffix, run, request):
    values = [random.Random(n).randbytes(8000) for n in range(2500)]
    if suffix == "jsonl":
        Path("0.jsonl").write_text("".join(json.dumps({"a": value[:4000].hex()}) + "\n" for value in values))
    else:
        write_tar(f"0.{suffix}", [(f"{n}.bin", value) for n, value in enumerate(values)])
    server, size = serve_folder(request, "."), os.path.getsize(f"0.{suffix}")
    for n in range(1, 100):
        server.add(f"/{n}.{suffix}", server.routes[f"/0.{suffix}"])
    facts = json.loads(run("info", f"{server.url}/{{0..99}}.{suffix}", "--json"))
    assert facts["estimates"] == ["samples", "bytes", "fields"]
    assert (facts["samples"], facts["bytes"]) == (pytest.approx(250_000, rel=0.15), 100 * size)
    assert take_bytes_asked(server) < 3 * size
    assert json.loads(run("info", ".", "--json"))["samples"] == pytest.approx(2500, rel=0.1)
    assert f"(estimate)\nBytes:   {size:,}\n" in run("info", ".")
    run("index", ".", "--to", "elsewhere")
    facts = json.loads(run("info", ".", "--json", "--counts", "elsewhere/counts.json"))
    assert (facts["samples"], facts["index"], facts["estimates"]) == (2500, "yes", ["fields"])


@pytest.mark.parametrize("is_remote", [False, True])
def test_verify_reports_every_problem_by_shard_and_key(is_remote, run, request):
    for shard in range(8):
        members = [(f"{shard}-{n}.png", picture()) for n in range(5)]
        write_tar(f"{shard}.tar", members + {4: [("bad.png", b"no"), ("worse.json", b"{")]}.get(shard, []))
    write_tar("5.tar", [("0-3.png", picture())])
    run("index", ".")
    Path("1.tar").write_bytes(Path("1.tar").read_bytes()[:3000])
    write_tar("2.tar", [("other.txt", b"")])
    Path("3.tar").write_bytes((data := Path("3.tar").read_bytes())[:2559] + b"x" + data[2560:])
    Path(".torchdata-index/6.tar.idx").write_text("{}")
    os.remove("7.tar")
    shards = serve_folder(request, ".").url + "/{0..7}.tar?token=secret" if is_remote else "{0..7}.tar"
    *lines, last = run("verify", shards, "--decode", status=1).splitlines()
    expected = [
        *(["1.tar"], ["2.tar", "is 1, not 5"], ["3.tar", "checksum"], ["4.tar", "'bad'"], ["4.tar", "'worse'"]),
        *(["6.tar.idx"], ["7.tar"], ["5.tar", "'0-3' is repeated", "0.tar"]),
    ]
    assert len(lines) == len(expected) and last.endswith("Problems: 8."), lines
    for line, words in zip(lines, expected, strict=True):
        assert all(word in line for word in words) and "secret" not in line
    assert "Problems: 6." in run("verify", shards, status=1)


def test_verify_reports_bad_rows_and_wrong_counts(run):
    Path("0.jsonl").write_text('{"a": 1}\nno\n{"a": 2}\n{"a"\n')
    Path("counts.json").write_text('{"0.jsonl": 3}')
    output = run("verify", "0.jsonl", "--counts", "counts.json", status=1)
    assert all(words in output for words in ("line 2 of", "line 4 of", "is 4, not 3", "Problems: 3."))
    parquet.write_table(pyarrow.table({"image": [picture(), picture()[:99]]}), "0.parquet")
    Path("1.parquet").write_bytes(Path("0.parquet").read_bytes()[:-9])
    first, second, _ = run("verify", "*.parquet", "--decode", status=1).splitlines()
    assert first.startswith("0.parquet: Cannot decode 'image.png' of sample '1'") and "1.parquet" in second


def test_a_key_that_is_twice_in_one_tar_is_a_problem_but_links_are_none(run):
    write_tar("0.tar", [("a.txt", b"1"), ("b.txt", b"2"), ("a.txt", b"3")])
    assert "a.txt" in run("verify", "0.tar", status=1)
    Path("a.txt").write_bytes(bytes(2 << 20))
    os.link("a.txt", "b.txt")
    with tarfile.open("1.tar", "w") as tar:
        tar.add("a.txt"), tar.add("b.txt")
    assert "Samples: 2. Problems: 0." in run("verify", "1.tar")
    assert json.loads(run("info", "1.tar", "--json"))["fields"][".txt"]["min"] == 2 << 20


def test_verify_draws_a_bar_on_a_terminal(run, monkeypatch):
    as_lines(0), as_lines(1)
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as screen, open(theirs, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        run("verify", ".")
        drawn = b""
        while b"2 of 2" not in drawn:
            drawn += screen.read(1000)
    assert b"[" + b"#" * 20 + b" " * 20 + b"] 1 of 2 shards" in drawn


def test_data_stays_text_in_the_page_and_the_terminal(run):
    name = MARKUP.replace("/", "")
    members = {".png": picture(), ".wav": sound(), ".txt": MARKUP.encode(), "." + name: b"\xff", ".jpg": b"no"}
    write_tar(f"{name}.tar", [(name + "\udcff" + extension, data) for extension, data in members.items()])
    for command, status in (["show", "."], 0), (["info", "."], 0), (["verify", ".", "--decode"], 1):
        output = run(*command, status=status)
        assert r"\x1b[2J\x9b" in output and output.replace("\n", "").isprintable()
    run("show", ".", "--html", "page.html")
    parser, tags, texts = HTMLParser(), [], []
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes).get("src", "")[:15]))
    parser.handle_data = texts.append
    parser.feed(Path("page.html").read_text("utf-8"))
    others = [tag for tag in tags if tag[0] not in ("meta", "title", "style", "article", "h2", "dl", "dt", "dd")]
    assert others == [("img", "data:image/jpeg"), ("audio", "data:audio/wav;")]
    assert MARKUP in texts


def test_show_takes_several_shards_and_digits_with_a_leading_zero_as_a_key(run):
    write_tar("a.tar", [("001.txt", b"first")])
    write_tar("b.tar", [("7.txt", b"second")])
    texts = [line for line in run("show", "a.tar", "b.tar", "1", "001", "b.tar/7").splitlines() if ".txt" in line]
    assert texts == ["  .txt: second", "  .txt: first", "  .txt: second"]


@pytest.mark.parametrize(
    ("arguments", "status", "phrase"),
    [
        (["info", "missing\x1b.tar"], 1, r"missing\x1b.tar"),
        (["verify", "missing/*.tar"], 1, "finds no shards"),
        (["show", "0.jsonl.gz", "--html", "missing/page.html"], 1, "missing/page.html"),
        (["show", "--html", "0.jsonl.gz", "1.jsonl.gz"], 2, "ends in .html"),
        (["verify", ".", "--jobs", "0"], 2, "--jobs"),
        (["info", ".", "--json", "s3://user:secret@bucket/0.tar"], 2, "s3://bucket/0.tar"),
        (["info"], 2, "SHARDS"),
    ],
)
def test_a_mistake_gives_one_line(arguments, status, phrase, run):
    as_lines(0)
    (line,) = run(*arguments, status=status).splitlines()
    assert line.startswith("error: ") and phrase in line
