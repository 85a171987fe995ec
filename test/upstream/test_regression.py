"""The tests that upstream/apply.py adds fail on upstream's code, for the reported reason, until it is patched."""

import importlib.util
import re
import shutil
import sys
from pathlib import Path

import pytest

from support.programs import ROOT, python

APPLY = ROOT / "upstream/apply.py"


def run_tests(name, folder, *arguments):
    # Bytecode would be written through the links, into the installed torch.
    options = {"path": [folder], "cwd": folder, "env": {"PYTHONDONTWRITEBYTECODE": "1"}}
    return python(ROOT / "upstream/regression" / name, *arguments, check=False, **options).stderr


def failures(report):
    """Each failed test's part of unittest's report."""
    return re.split(r"^(?:FAIL|ERROR): (?=test_)", report, flags=re.MULTILINE)[1:]


def failed_tests(report):
    return {failure.split()[0] for failure in failures(report)}


def spoil(walk):
    """Make the walk find no input at all."""
    with open(walk, "a") as file:
        file.write("\n\ndef traverse_dps(datapipe):\n    return {id(datapipe): (datapipe, {})}\n")


@pytest.mark.timeout(240)
@pytest.mark.skipif(sys.platform != "linux", reason="the quick variant forks")
def test_patched_wheel_mends_torchdata(old_torchdata, old_wheel, tmp_path):
    # The variant that spawns imports torch five times.
    test, quick = "test_dataloader2_reset.py", ["-k", "fork", "-k", "graph", "-k", "seed", "-k", "TestWalk"]
    before = run_tests(test, old_torchdata, *quick)
    assert sum("cannot pickle 'ExFileObject'" in failure for failure in failures(before)) == 3, before

    python(APPLY, old_wheel, "--output", tmp_path)
    # 0.9.0 has no wheel for Python 3.13. That for 3.12 serves, without its compiled S3 reader.
    version = "{}.{}".format(*min(sys.version_info[:2], (3, 12)))
    options = ["--no-deps", "--no-index", "--no-compile", "--python-version", version, "--find-links", tmp_path]
    python("-m", "pip", "install", *options, "--target", tmp_path / "site", "torchdata==0.9.0")
    if sys.version_info >= (3, 13):
        (tmp_path / "site/torchdata/_torchdata.so").unlink()
    after = run_tests(test, tmp_path / "site", *quick)
    assert re.search(r"^Ran 5 tests .*\n\nOK$", after, re.MULTILINE), after

    spoil(tmp_path / "site/torchdata/_traverse.py")
    assert failed_tests(run_tests(test, tmp_path / "site", *quick[2:])) == {
        "test_graph_after_an_epoch",
        "test_same_seed_gives_the_same_order",
        "test_pipes_beside_and_behind_what_cannot_be_pickled",
        "test_to_map_datapipe_is_not_serialized",
    }


def test_patch_mends_torch(tmp_path):
    # A torch made of links to the installed one, except for the folder that the patch touches.
    installed = Path(importlib.util.find_spec("torch").origin).parent
    shutil.copytree(installed / "utils/data", tmp_path / "torch/utils/data")
    for folder in "", "utils":
        for entry in (installed / folder).iterdir():
            link = tmp_path / "torch" / folder / entry.name
            if not link.exists():
                link.symlink_to(entry)

    before = run_tests("test_datapipe_traverse.py", tmp_path)
    during_an_epoch, in_process, with_workers, _, seeded = failures(before)
    assert "worker (pid" in with_workers
    # Workers print their errors as they die, ahead of the report.
    for text in during_an_epoch, in_process, seeded, before.partition("ERROR: test_")[0]:
        assert "cannot pickle '_thread.lock'" in text, before
    python(APPLY, tmp_path)
    after = run_tests("test_datapipe_traverse.py", tmp_path)
    assert re.search(r"^Ran 5 tests .*\n\nOK$", after, re.MULTILINE), after
    assert not (installed / "utils/data/_traverse.py").exists()

    spoil(tmp_path / "torch/utils/data/_traverse.py")
    assert failed_tests(run_tests("test_datapipe_traverse.py", tmp_path)) >= {
        "test_graph_during_an_epoch",
        "test_same_seed_gives_the_same_order",
        "test_pipes_beside_and_behind_what_cannot_be_pickled",
    }
