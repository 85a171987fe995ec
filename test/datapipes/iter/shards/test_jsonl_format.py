import bz2
import gzip
import json
import lzma
import os
import random
from functools import partial
from pathlib import Path

import pytest

from support.opened_shards import Opened
from support.served_shards import serve_folder, take_bytes_asked
from torchdata.datapipes.__main__ import main
from torchdata.datapipes.iter.shards import jsonl_format

opened = partial(Opened, format=jsonl_format.JsonlFormat())
# U+2028 and U+0085 end a line for `str.splitlines`, but not in JSON Lines.
ROWS = [{"id": number, "text": "é\u2028\x85\n" * (number * 37 % 90)} for number in range(300)]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
PLAIN = "".join(line + "\n" for line in LINES).encode()
FORMS = {
    "plain": (PLAIN, 1),
    "no last newline": (PLAIN[:-1], 1),
    "CRLF and BOM": (PLAIN.decode().replace("\n", "\r\n").encode("utf-8-sig"), 1),
    "blank lines": (b"\n" * 9000 + PLAIN.replace(b"\n", b"\n \t\n") + b"\n" * 9000, 1),
    "joined with BOMs": (b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES), 1),
    "UTF-16": (PLAIN.decode().encode("utf-16"), 0),
    "gzip": (gzip.compress(PLAIN[:999]) + gzip.compress(PLAIN[999:]), 0),
    "bz2": (bz2.compress(PLAIN), 0),
    "xz": (lzma.compress(PLAIN), 0),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_numbers_give_their_rows(request, form):
    (data, unit), rng = FORMS[form], random.Random(0)
    Path("0.jsonl").write_bytes(data)
    local = opened("0.jsonl")
    assert local.count[:3] == (300, len(data), unit) and (unit or local.count.unpacked == len(PLAIN))
    assert main(["index", "."]) == 0
    for shard in local, opened(serve_folder(request, ".").url + "/0.jsonl"), opened("0.jsonl", {"0.jsonl": 300}):
        for size in 1, 9, 270, 300:
            numbers = sorted(rng.sample(range(300), size))
            assert shard.samples(numbers[: size // 2], numbers[size // 2 :]) == [ROWS[number] for number in numbers]
    assert list(local.store.keys("0.jsonl", local.count))[::299] == ["0.jsonl/0", "0.jsonl/299"]


def test_one_row_fetches_little(request):
    Path("0.jsonl").write_bytes(PLAIN * 10)
    assert main(["index", "0.jsonl"]) == 0
    server = serve_folder(request, ".")
    shard = opened(server.url + "/0.jsonl")
    take_bytes_asked(server)
    assert shard.samples([2000]) == [ROWS[200]]
    assert take_bytes_asked(server) < 10_000


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("line", "fault"),
    [
        (b'{"a": 1,}', "at column"),
        (b"// a", "with '//"),
        (b'{"a": "\xe9"}', "not UTF-8"),
        (b'{"a":' * 100_000, "recursion"),
    ],
    ids=range(4),
)
def test_a_bad_row_names_its_file_and_line(line, fault, compress):
    Path("0.jsonl").write_bytes(compress(b"\n\n" + PLAIN + line + b"\n" + PLAIN))
    with pytest.raises(ValueError, match=rf"line 303 of 0\.jsonl: .*{fault}"):
        opened("0.jsonl").samples([300])
    with pytest.warns(UserWarning, match=r"line 303 of 0\.jsonl"):
        assert opened("0.jsonl", tolerant=True).samples() == [*ROWS, None, *ROWS]


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_a_file_that_is_cut_short_is_an_error_or_keeps_its_count(compress):
    size = Path("0.jsonl").write_bytes(compress(PLAIN))
    opened("0.jsonl")
    os.truncate("0.jsonl", size // 2)
    with pytest.raises(ValueError, match=r"0\.jsonl"):
        opened("0.jsonl")
    with pytest.warns(UserWarning, match=r"0\.jsonl"):
        rows = opened("0.jsonl", tolerant=True).samples()
    kept = rows.index(None)
    assert kept > 50 and rows == ROWS[:kept] + [None] * (300 - kept)


@pytest.mark.parametrize("tolerant", [False, True])
def test_a_stale_count_or_index_is_an_error(tolerant):
    Path("0.jsonl").write_bytes(PLAIN)
    for count in 0, 299, 301:
        with pytest.raises(ValueError, match=r"count of 0\.jsonl is wrong"):
            opened("0.jsonl", {"0.jsonl": count}, tolerant).samples()
    shard = opened("0.jsonl", tolerant=tolerant)
    Path("0.jsonl").write_bytes(b"".join(PLAIN.splitlines(keepends=True)[::-1]))
    with pytest.raises(ValueError, match=r"0\.jsonl.*has changed"):
        shard.samples([5])


@pytest.mark.parametrize(
    ("data", "fault"),
    [(b"<html><body>", "HTML"), (b"", "no sample"), (b"{" + b" " * 20_000, "Line 1 .*limit")],
    ids=range(3),
)
def test_other_files_are_refused(data, fault, monkeypatch):
    monkeypatch.setattr(jsonl_format, "MAX_LINE_BYTES", 10_000)
    Path("0.jsonl").write_bytes(data)
    with pytest.raises(ValueError, match=fault):
        opened("0.jsonl")
