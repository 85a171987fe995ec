import re

import pytest

from support.programs import ROOT, script
from support.shards import write_shards, write_tar

pytest.importorskip("PIL")
pytest.importorskip("tqdm")

EXAMPLE = ROOT / "examples" / "shuffle_then_decode.py"


def test_shuffle_then_decode(tmp_path):
    output = script(EXAMPLE, cwd=tmp_path).stdout
    beginnings = re.findall(r"Epoch \d: 1000 samples, beginning with (.*)", output)
    assert len(set(beginnings)) == 3
    assert "Mapper(decode_sample)" in output
    unbroken, resumed = re.findall(r"(?:came|there with) (demo-\S+)\.$", output, re.MULTILINE)
    assert resumed == unbroken


def test_shuffle_then_decode_on_the_users_shards(tmp_path):
    write_shards(tmp_path, 3, 4, extensions=(".txt", ".bin"), compression="gz")
    assert "Epoch 3: 12 samples" in script(EXAMPLE, tmp_path, cwd=tmp_path).stdout


def test_shuffle_then_decode_fails_on_samples_that_fell_apart(tmp_path):
    write_tar(tmp_path / "unsorted.tar", [f"{number}{end}" for end in (".txt", ".bin") for number in range(20)])
    result = script(EXAMPLE, tmp_path, cwd=tmp_path, check=False)
    assert result.returncode == 1
    assert "tar --sort=name" in result.stderr
    assert "Epoch" not in result.stdout
