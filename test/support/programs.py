"""Runs programs in interpreters of their own."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]


@contextmanager
def started(command, *, path=(), env=None, **options):
    """A running process that can import `support`. Its whole process group ends with the block."""
    search = [*map(str, path), str(ROOT / "test")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(search), **(env or {})}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
    with subprocess.Popen(list(map(str, command)), env=environment, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run(command, *, check=True, timeout=100, **options):
    with started(command, **options) as process:
        stdout, stderr = process.communicate(timeout=timeout)
    assert not check or process.returncode == 0, f"exit status {process.returncode}\n{stdout}\n{stderr}"
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def python(*arguments, **options):
    return run([sys.executable, *arguments], **options)
