import re

import pytest

from support.programs import ROOT, python
from support.shards import write_shards

pytest.importorskip("PIL")
pytest.importorskip("tqdm")


def test_shuffle_then_decode(tmp_path):
    output = python(ROOT / "examples" / "shuffle_then_decode.py", cwd=tmp_path).stdout
    beginnings = re.findall(r"Epoch \d: 1000 samples, beginning with (.*)", output)
    assert len(set(beginnings)) == 3
    assert "Mapper(decode_sample)" in output


def test_shuffle_then_decode_on_the_users_shards(tmp_path):
    write_shards(tmp_path, 3, 4, extensions=(".txt", ".bin"), compression="gz")
    assert "Epoch 3: 12 samples" in python(ROOT / "examples" / "shuffle_then_decode.py", tmp_path).stdout
