"""Runs programs in interpreters of their own."""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]


def _kill_group(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def _completed(command, status, stdout, stderr, *, check):
    assert not check or status == 0, f"exit status {status}\n{stdout}\n{stderr}"
    return subprocess.CompletedProcess(command, status, stdout, stderr)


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
            _kill_group(process)


def run(command, *, check=True, timeout=100, **options):
    with started(command, **options) as process:
        stdout, stderr = process.communicate(timeout=timeout)
    return _completed(command, process.returncode, stdout, stderr, check=check)


def python(*arguments, **options):
    return run([sys.executable, *arguments], **options)


def _script_main(arguments, cwd, environment, outputs):
    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY), descriptor)
    multiprocessing.set_start_method(None, force=True)
    sys.argv = arguments
    sys.path.insert(0, os.path.dirname(arguments[0]))
    runpy.run_path(arguments[0], run_name="__main__")


def script(*arguments, cwd, check=True, timeout=100):
    """As `python(path, ...)`, but seconds quicker: the process comes from the fork server, which has imported torch."""
    arguments = list(map(str, arguments))
    with tempfile.NamedTemporaryFile("r") as out, tempfile.NamedTemporaryFile("r") as errors:
        process = multiprocessing.get_context("forkserver").Process(
            target=_script_main, args=(arguments, cwd, dict(os.environ), [out.name, errors.name])
        )
        process.start()
        try:
            process.join(timeout)
            status = process.exitcode
        finally:
            _kill_group(process)
        stdout, stderr = out.read(), errors.read()
    assert status is not None, f"still running after {timeout} s\n{stdout}\n{stderr}"
    return _completed(arguments, status, stdout, stderr, check=check)
