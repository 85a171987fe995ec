"""The language model example stops, and goes on with other ranks and weights."""

import json
import re
import runpy
import sys
from collections import Counter

import pytest
import torch

from support.programs import ROOT, run
from torchdata.datapipes.iter import IterableWrapper, ParquetSamples

pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")

EXAMPLE = ROOT / "examples" / "pretrain_language_model.py"


@pytest.fixture
def example():
    if not pytest.importorskip("transformers").is_torch_available():
        pytest.skip("transformers does not take this torch")
    return runpy.run_path(str(EXAMPLE))


def train(folder, ranks, *arguments):
    """The loss at each checkpoint, and the documents that were trained on."""
    torchrun = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [sys.executable, *torchrun, "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", EXAMPLE, folder]
    env = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    output = run([*command, "--log-tokens", "--save-every=5", *arguments], env=env, timeout=280).stdout
    documents = []
    for log in folder.glob("tokens-*.log"):
        tokens = [token for line in log.read_text().splitlines() for row in json.loads(line) for token in row]
        documents += re.findall(r"[wb]\d{6}", "".join(map(chr, tokens)))
        log.unlink()
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (.*)", output)}, documents


@pytest.mark.timeout(600)
def test_it_resumes_on_other_ranks_with_new_weights(example, tmp_path):
    # With its end token, each document has 8 tokens. So a batch has 64 whole ones, and a window of 128 has two batches.
    web, books = ([f"{letter}{number:06}" for number in range(count)] for letter, count in (("w", 4000), ("b", 900)))
    for name in "web", "books":
        (tmp_path / name).mkdir()
    (tmp_path / "web" / "0.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in web))
    pq.write_table(pa.table({"text": books}), tmp_path / "books" / "0.parquet")

    # Of the four workers, two stop inside a window.
    early, before = train(tmp_path, 2, "--window=128", "--steps=5", "--web=3", "--books=1")
    late, after = train(tmp_path, 1, "--window=128", "--steps=35", "--web=1", "--books=1")
    assert list(early) == [5] and list(late) == [10, 15, 20, 25, 30, 35] and late[35] < early[5]
    assert (len(before), len(after)) == (2 * 5 * 64, 30 * 64)
    assert sum(text[0] == "b" for text in before) / len(before) == pytest.approx(0.25, abs=0.02)
    assert sum(text[0] == "b" for text in after[-1000:]) / 1000 == pytest.approx(0.5, abs=0.02)
    # The run reads a part of the web, and the books once and a part again.
    seen = Counter(before + after)
    assert max(seen[text] for text in web) == 1
    assert {seen[text] for text in books} == {1, 2}


def test_its_loss_on_a_packed_row_is_that_of_the_documents(example, tmp_path):
    example["write_text"](tmp_path)
    rows = ParquetSamples(tmp_path / "books").header(3)
    documents = [example["tokenize"](row)[-size:] for row, size in zip(rows, (9, 2, 5), strict=True)]
    (batch,) = IterableWrapper(documents).pack_sequences(20, pad_id=example["PAD"]).batch(1).collate()
    model = example["make_model"]()
    for parameter in model.parameters():
        # A new model hardly attends to anything, so its loss would hide a border that does not hold.
        torch.nn.init.normal_(parameter)
    alone = [model(ids, labels=ids).loss * (ids.numel() - 1) for ids in (torch.tensor([each]) for each in documents)]
    expected = sum(alone) / sum(len(each) - 1 for each in documents)
    torch.testing.assert_close(example["loss_of"](model, batch), expected)
    assert not torch.isclose(model(**batch).loss, expected, rtol=1e-3)
