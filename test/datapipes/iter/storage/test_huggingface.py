from pathlib import Path

import pytest
from torch.utils.data import DataLoader

from support.errors import all_text_of
from support.stores import offline_datasets
from torchdata.datapipes.iter import HuggingFaceHubReader

ROWS = [{"x": index} for index in range(6)]


@pytest.fixture(autouse=True)
def local_dataset(request, in_empty_folder):
    offline_datasets(request)
    Path("data").mkdir()
    for name, text in {"train-0": "0\n1\n2", "train-1": "3\n4\n5", "test": "9"}.items():
        Path(f"data/{name}.csv").write_text(f"x\n{text}\n")


@pytest.mark.parametrize("streaming", [True, False])
def test_reads_a_split(streaming):
    assert list(HuggingFaceHubReader("./data", split="train", streaming=streaming)) == ROWS


def test_several_splits_need_a_choice_and_the_token_stays_out():
    with pytest.raises(ValueError, match=r"\['train', 'test'\].*`split=`") as caught:
        list(HuggingFaceHubReader("./data", token="hf_SECRET"))
    assert "SECRET" not in all_text_of(caught.value)


def test_workers_shard_once():
    pipe = HuggingFaceHubReader("./data", split="train").sharding_filter()
    assert list(DataLoader(pipe, batch_size=None, num_workers=2, multiprocessing_context="fork")) == ROWS
