import gc
import multiprocessing
import os
import sys
from contextlib import suppress

import filelock
import pytest

from support.programs import python
from torchdata.datapipes._io import retries

# The regression test, test_reported_pipeline.py, needs only pytest and expecttest, so this file needs no more.
with suppress(ModuleNotFoundError):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=50,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")

# Otherwise each process of the fork server spends seconds on importing torch.
multiprocessing.set_forkserver_preload(["torch"])


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    # What an earlier test has left must not be finalized in the middle of this one.
    gc.collect()
    # Otherwise each collection goes over torch, and every other library that has been imported.
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def cache_home(tmp_path_factory):
    """Keeps the scans that `TarSamples` remembers out of the real home folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache-home")))
        yield


@pytest.fixture
def short_retries(monkeypatch):
    """Remote reads give up at the fifth failure in a row. A limit in seconds would run out when the machine stalls."""
    pause = retries.Retries.pause
    monkeypatch.setattr(retries.Retries, "pause", lambda self, error: self.failures < 4 and pause(self, error))
    monkeypatch.setattr(retries, "_FIRST_PAUSE_SECONDS", 0.001)
    monkeypatch.setattr(retries, "_FIRST_CONTACT_SECONDS", 60)
    monkeypatch.setattr(retries, "_silent_since", {})


@pytest.fixture(scope="session")
def shared_folder(tmp_path_factory):
    """A folder that all of pytest's processes share."""
    folder = tmp_path_factory.getbasetemp()
    return folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder


@pytest.fixture(scope="session")
def old_wheel(shared_folder):
    """The wheel of torchdata 0.9.0, from pip's index."""
    folder = shared_folder / "old-wheel"
    # 0.9.0 has no wheel for Python 3.13. Its one compiled file is optional, so the wheel for 3.12 serves.
    version = "{}.{}".format(*min(sys.version_info[:2], (3, 12)))
    with filelock.FileLock(f"{folder}.lock"):
        if not list(folder.glob("*.whl")):
            options = ["--no-deps", "--only-binary=:all:", "--python-version", version, "--dest", folder]
            python("-m", "pip", "download", *options, "torchdata==0.9.0")
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="session")
def old_torchdata(shared_folder, old_wheel):
    """A folder with torchdata 0.9.0 installed in it. Use it as `python(script, path=[old_torchdata])`."""
    folder, import_error = shared_folder / "old-torchdata", shared_folder / "old-torchdata-error"
    version = "{}.{}".format(*min(sys.version_info[:2], (3, 12)))
    with filelock.FileLock(f"{folder}.lock"):
        if not folder.exists():
            python("-m", "pip", "install", "--no-deps", "--python-version", version, "--target", folder, old_wheel)
            (folder / "torchdata" / "_torchdata.so").unlink(missing_ok=True)
            probe = python("-c", "import torchdata.dataloader2", path=[folder], cwd=folder, check=False)
            import_error.write_text(f"exit status {probe.returncode}\n{probe.stderr}" if probe.returncode else "")
    error = import_error.read_text()
    if "torch.utils" in error:
        pytest.skip(f"torchdata 0.9.0 does not load on this torch: {error.splitlines()[-1]}")
    assert not error
    return folder
