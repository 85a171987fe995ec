import os
import re
import signal
import subprocess
import sys

import pytest

from support.loaders import is_running
from support.programs import ROOT, python, run, started
from support.resources import wait_until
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


@pytest.mark.timeout(300)
def test_training_that_is_killed_and_restarted_ends_with_the_same_weights(tmp_path):
    def command(folder):
        # No host name to resolve, and a port of the system's choosing.
        torchrun = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
        example = [ROOT / "examples" / "distributed_training.py", folder, "--steps=400"]
        return [sys.executable, *torchrun, "--local-addr=127.0.0.1", "--nproc-per-node=2", *example]

    options = {"env": {"GLOO_SOCKET_IFNAME": "lo"}, "cwd": tmp_path}
    unbroken = run(command("unbroken"), timeout=140, **options).stdout
    with started(command("killed"), stderr=subprocess.DEVNULL, **options) as job:
        ranks = [int(re.search(r"pid (\d+)", job.stdout.readline())[1]) for _ in range(2)]
        try:
            wait_until((tmp_path / "killed" / "checkpoint.pt").exists, 100)
        finally:
            for pid in job.pid, *ranks:
                os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, ranks)))
    restarted = run(command("killed"), timeout=140, **options).stdout
    assert 0 < int(re.search(r"starts at step (\d+)", restarted)[1]) < 400
    (weights,) = re.findall(r"weights after 400 steps: \w+", unbroken)
    assert weights in restarted
