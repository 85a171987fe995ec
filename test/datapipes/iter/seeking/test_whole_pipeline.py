"""The parts that seek, all in one pipeline, as a user would write it."""

from itertools import islice

import pytest

from torchdata.dataloader2 import DataLoader2
from torchdata.datapipes.iter import IterableWrapper, Mix, ParquetSamples, TarSamples

pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")


def web_text(sample):
    return sample[".txt"].read().decode()


def book_text(row):
    return row["text"]


def tokenize(text):
    return [int(text)] * 256


def test_a_split_of_tar_shards_and_parquet_make_a_packed_blend(tmp_path):
    pages = IterableWrapper([{".txt": str(number)} for number in range(1, 1001)])
    list(pages.save_to_shards(f"{tmp_path}/{{}}.tar", max_samples=300))
    texts = ["no number", *map(str, range(2001, 2500))]
    pq.write_table(pa.table({"text": texts, "title": texts}), tmp_path / "0.parquet")

    train, validation = TarSamples(f"{tmp_path}/*.tar", shuffle=True).split(0.99, 0.01, seed=0)
    books = ParquetSamples(f"{tmp_path}/*.parquet", shuffle=True, columns=["text"])
    data = Mix({"web": (train.map(web_text), 0.7), "books": (books.map(book_text), 0.3)})
    pipe = data.map_or_skip(tokenize).pack_sequences(2048).batch(8).collate()
    with DataLoader2(pipe, num_workers=4) as loader:
        batches = list(islice(loader, 48))

    assert {batch["input_ids"].shape for batch in batches} == {(8, 2048)}
    seen = [number for batch in batches for number in batch["input_ids"][batch["position_ids"] == 0].tolist()]
    held_out = {int(web_text(sample)) for sample in validation}
    assert len(held_out) == 10 and set(seen) == {*range(1, 1001), *range(2001, 2500)} - held_out
    assert sum(number > 2000 for number in seen) / len(seen) == pytest.approx(0.3, abs=0.02)
