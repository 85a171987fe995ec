import datetime
import os
import random
from contextlib import closing
from pathlib import Path

import pytest

from support.opened_shards import Opened
from support.served_shards import serve_folder, take_bytes_asked, write_counted
from torchdata.datapipes.__main__ import main
from torchdata.datapipes.iter.shards.jsonl_format import JsonlFormat
from torchdata.datapipes.iter.shards.parquet_format import ParquetFormat

pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

ROWS = [
    {
        "id": number,
        "text": random.Random(number).randbytes(500).hex(),
        "a.b": None if number % 3 else datetime.date(2020, 1, 1),
        "a": {"b": [number] * (number % 4), "c": b"\0"},
    }
    for number in range(300)
]


def opened(location="0.parquet", columns=None, **options):
    return Opened(location, format=ParquetFormat(columns), **options)


def write(rows=ROWS, group=64, **options):
    pq.write_table(pa.Table.from_pylist(rows), "0.parquet", row_group_size=group, **options)


@pytest.mark.parametrize("columns", [None, ["a", "id"], ["a.b"]])
@pytest.mark.parametrize("group", [7, 300])
def test_any_numbers_give_their_rows(request, group, columns):
    write(group=group)
    rng, url = random.Random(0), serve_folder(request, ".").url + "/0.parquet"
    expected = [{name: row[name] for name in columns or row} for row in ROWS]
    shards = opened(columns=columns), opened(url, columns), opened(columns=columns, counts={"0.parquet": 300})
    assert shards[0].count == shards[1].count and shards[0].count[:3] == (300, os.path.getsize("0.parquet"), group)
    for shard, size in zip(shards * 2, [300, 270, 1, 9, 9, 300], strict=True):
        numbers = sorted(rng.sample(range(300), size))
        assert shard.samples(numbers[: size // 2], numbers[size // 2 :]) == [expected[number] for number in numbers]


def test_row_groups_may_be_uneven_or_empty():
    table = pa.Table.from_pylist(ROWS)
    with pq.ParquetWriter("0.parquet", table.schema) as writer:
        for start, length in (0, 0), (0, 7), (7, 0), (7, 200), (207, 93):
            writer.write_table(table.slice(start, length))
    assert opened().samples(range(8), range(8, 300)) == ROWS


def test_files_from_pandas_and_datasets():
    rows = [{"id": row["id"], "text": row["text"], "tokens": row["a"]["b"]} for row in ROWS]
    frame = pytest.importorskip("pandas").DataFrame(rows).astype({"text": "category"})
    for table in frame, pytest.importorskip("datasets").Dataset.from_list(rows):
        table.to_parquet("0.parquet")
        table.to_json("0.jsonl", orient="records", lines=True)
        assert opened().samples() == Opened("0.jsonl", format=JsonlFormat()).samples() == rows


@pytest.mark.parametrize(("columns", "requests", "share"), [(None, 1, 1), (["text"], 1, 1), (["id"], 30, 0.03)])
def test_small_row_groups_take_few_requests_for_the_chosen_columns(request, columns, requests, share):
    write(group=10, write_statistics=False)
    server = serve_folder(request, ".")
    shard = opened(server.url + "/0.parquet", columns)
    shard.samples([0])
    take_bytes_asked(server)
    assert len(shard.samples()) == 300 and len(server.requests) <= requests
    assert take_bytes_asked(server) <= share * shard.count.size


def test_a_huge_row_group_is_fetched_once_and_never_held_whole(request):
    rng = random.Random(0)
    values = [rng.randbytes(1000) for _ in range(30_000)]
    pq.write_table(pa.table({"data": values}), "0.parquet")
    server = serve_folder(request, ".")
    shard, before = opened(server.url + "/0.parquet"), pa.total_allocated_bytes()
    with closing(shard.store.reader(shard.location, shard.count)) as reader:
        for start in range(0, 30_000, 1500):
            assert [row["data"] for row in reader.read(range(start, start + 1500))] == values[start : start + 1500]
            assert pa.total_allocated_bytes() - before < 15e6
    assert len(server.requests) < 40 and take_bytes_asked(server) < 1.01 * shard.count.size


@pytest.mark.parametrize("columns", ["text", [], [1], ["txt"], ["a.c"]])
def test_bad_columns_are_refused(columns):
    write()
    with pytest.raises(ValueError, match=r"`columns` (must be a list|from \['id', 'text')"):
        opened(columns=columns)


def test_a_damaged_row_group_is_an_error_or_is_skipped():
    write(write_page_checksum=True)
    at = pq.read_metadata("0.parquet").row_group(1).column(1).dictionary_page_offset + 500
    data = Path("0.parquet").read_bytes()
    Path("0.parquet").write_bytes(data[:at] + b"junk" + data[at + 4 :])
    with pytest.raises(ValueError, match=r"0\.parquet as Parquet"):
        opened().samples()
    with pytest.warns(UserWarning, match=r"0\.parquet.*rows 64 to 127"):
        assert opened(tolerant=True).samples(range(99), range(99, 300)) == ROWS[:64] + [None] * 64 + ROWS[128:]


@pytest.mark.parametrize(("data", "fault"), [(b"", "empty"), (b"<html><body>", "HTML"), (b"PAR1\x15" * 9, "cut short")])
def test_a_file_without_a_footer_is_an_error_or_keeps_its_count(data, fault):
    write()
    opened()
    Path("0.parquet").write_bytes(data)
    with pytest.raises(ValueError, match=rf"0\.parquet as Parquet: .*{fault}"):
        opened()
    with pytest.warns(UserWarning, match=r"0\.parquet"):
        assert opened(tolerant=True).samples([0], [1, 299]) == [None] * 3


@pytest.mark.parametrize("tolerant", [False, True])
def test_a_stale_count_or_an_outage_is_an_error(request, tolerant, monkeypatch):
    monkeypatch.setenv("TORCHDATA_RETRY_SECONDS", "0")
    write([{"id": number} for number in range(128)], compression="none")
    for count in 0, 127, 129:
        with pytest.raises(ValueError, match=r"count of 0\.parquet is wrong"):
            opened(counts={"0.parquet": count}, tolerant=tolerant).samples([0])
    shard, server = opened(tolerant=tolerant), serve_folder(request, ".")
    write([{"id": number} for number in range(128)[::-1]], compression="none")
    with pytest.raises(ValueError, match=r"0\.parquet.*has changed"):
        shard.samples([0])
    shard = opened(server.url + "/0.parquet", tolerant=tolerant)
    shard.samples([0])
    server.routes["/0.parquet"].status = 503
    with pytest.raises(OSError, match="503"):
        shard.samples([100])


def test_the_command_gathers_counts_and_prefers_tar(request, capsys):
    write()
    write_counted(".", [2])
    assert main(["index", "."]) == main(["index", ".", "--format", "parquet"]) == main(["index", "*.parquet"]) == 0
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()] == ["2.", "300.", "300."]
    server = serve_folder(request, ".")
    assert opened(server.url + "/0.parquet").count == opened().count
    assert take_bytes_asked(server) < 1000
