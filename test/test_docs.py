"""Runs the Python blocks of each page, in order, as one script in an empty folder."""

import os
import re
import shlex
import sys

import pytest

from support.programs import ROOT, python, run
from support.shards import write_shards

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.stem)
def test_python_blocks(page, tmp_path):
    if "<!-- runs with shards -->" in page.read_text():
        write_shards(tmp_path, 4, 60, extensions=(".txt",))
    script = tmp_path / "page.py"
    script.write_text("\n".join(blocks(page, "python")))
    python(script, cwd=tmp_path)


def run_shell_blocks(page, **options):
    lines = ['pip() { python -m pip "$@"; }', *blocks(page, "sh")]
    return run(["bash", "-euc", "\n".join(lines)], **options).stdout


def test_the_readmes_commands(tmp_path):
    # An environment that counts as set up, and stands for this one. CI runs the set-up itself.
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "python").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    (tmp_path / "bin" / "python").chmod(0o755)
    for extras in "images,progress", "test":
        (tmp_path / f".installed-{extras}").write_text("torch\n")
    one_test = f"{__file__} -k 'links and README' -p no:cacheprovider"
    env = {"VENV": str(tmp_path), "TORCH": "torch", "PYTEST_ADDOPTS": one_test, "PYTEST_XDIST_AUTO_NUM_WORKERS": "0"}
    output = run_shell_blocks(ROOT / "README.md", cwd=ROOT, env=env)
    assert "Epoch 3: 1000 samples" in output
    assert " passed" in output


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="torchdata 0.9.0 has no wheel for this Python")
def test_the_commands_that_patch_a_pinned_install(old_wheel, tmp_path):
    (tmp_path / "upstream").symlink_to(ROOT / "upstream")
    env = {
        "PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"],
        "PIP_FIND_LINKS": str(old_wheel.parent),
        "PIP_NO_INDEX": "1",
        "PIP_TARGET": str(tmp_path / "target"),
    }
    run_shell_blocks(ROOT / "docs" / "reset-bug.md", cwd=tmp_path, env=env)
    assert (tmp_path / "target" / "torchdata-0.9.0+resetfix.dist-info").is_dir()


def test_no_other_page_has_a_block_that_is_not_run():
    languages = {(page.name, name) for page in PAGES for name in re.findall(r"^```(\w+)", page.read_text(), re.M)}
    unusual = {entry for entry in languages if entry[1] not in ("python", "text")}
    assert unusual == {("README.md", "sh"), ("reset-bug.md", "sh")}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], anchor
