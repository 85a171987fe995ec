"""The training example is killed, and comes back on the same ranks or on more."""

import http.server
import json
import os
import re
import runpy
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import partial

import pytest

from support.loaders import is_running
from support.programs import ROOT, run, started
from support.resources import wait_until

pytest.importorskip("PIL")
pytest.importorskip("tqdm")
pytestmark = pytest.mark.timeout(300)


def command(ranks, *arguments):
    # No host name to resolve, and a port of the system's choosing.
    torchrun = ["-m", "torch.distributed.run", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    example = [ROOT / "examples" / "distributed_training.py", *arguments]
    return [sys.executable, *torchrun, "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", *example]


def options(folder):
    return {"env": {"GLOO_SOCKET_IFNAME": "lo", "XDG_CACHE_HOME": str(folder / "cache")}, "cwd": folder}


def kill_after_a_checkpoint(folder, *arguments):
    # However late the signal comes, the checkpoint is of the first 100 steps.
    with started(command(2, "killed", "--steps=100", *arguments), stderr=subprocess.DEVNULL, **options(folder)) as job:
        ranks = [int(re.search(r"pid (\d+)", job.stdout.readline())[1]) for _ in range(2)]
        try:
            wait_until((folder / "killed" / "checkpoint.pt").exists, 100)
        finally:
            for pid in job.pid, *ranks:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, ranks)))


def restart(folder, ranks, *arguments):
    output = run(command(ranks, "killed", *arguments), timeout=140, **options(folder)).stdout
    return int(re.search(r"starts at step (\d+)", output)[1]), output


def test_on_the_same_ranks_it_ends_with_the_same_weights(tmp_path):
    unbroken = run(command(2, "unbroken", "--steps=200"), timeout=140, **options(tmp_path)).stdout
    kill_after_a_checkpoint(tmp_path)
    step, restarted = restart(tmp_path, 2, "--steps=200")
    assert 0 < step < 200
    (weights,) = re.findall(r"weights after 200 steps: \w+", unbroken)
    assert weights in restarted


def logged(folder):
    """Each step's number and samples, from the logs, which are then removed."""
    steps = []
    for log in folder.glob("samples-*.log"):
        steps += [(int(step), keys) for step, *keys in map(str.split, log.read_text().splitlines())]
        log.unlink()
    return steps


class Quiet(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


def test_over_http_it_is_killed_on_two_ranks_and_finishes_the_epoch_on_three(tmp_path):
    paths = runpy.run_path(str(ROOT / "examples" / "demo_shards.py"))["write_shards"](tmp_path, 5, 480)
    (tmp_path / "sizes.json").write_text(json.dumps({os.path.basename(path): 480 for path in paths}))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        # Six steps on two ranks take as many samples as four on three, so that no batch is short.
        arguments = [f"--shards=http://127.0.0.1:{server.server_port}/demo-{{000..004}}.tar", "--save-every=6"]
        try:
            kill_after_a_checkpoint(tmp_path, *arguments, "--log-samples")
            before = logged(tmp_path / "killed")
            start, _ = restart(tmp_path, 3, *arguments, "--log-samples", "--steps=150")
        finally:
            server.shutdown()
    assert 0 < start < 150
    end = start + (2400 - 16 * start) // 24
    steps = [keys for step, keys in before if step < start]
    steps += [keys for step, keys in logged(tmp_path / "killed") if step < end]
    seen = [key for keys in steps for key in keys]
    assert len(seen) == len(set(seen)) == 2400
