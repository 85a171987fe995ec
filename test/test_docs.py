"""Runs the Python blocks of each page, in order, as one script in an empty folder, and checks what the pages list."""

import os
import re
import runpy
import shlex
import sys

import pytest

from support.programs import ROOT, run, script
from support.shards import write_shards

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.DOTALL | re.MULTILINE)


# test/frameworks calls the functions that frameworks.md defines.
SCRIPTS = [page for page in PAGES if blocks(page, "python") and page.stem != "frameworks"]


@pytest.mark.parametrize("page", SCRIPTS, ids=lambda page: page.stem)
def test_python_blocks(page, tmp_path):
    lines = page.read_text().splitlines()
    if "<!-- runs with shards -->" in lines:
        write_shards(tmp_path, 4, 60, extensions=(".txt",))
    if "<!-- runs with images -->" in lines:
        runpy.run_path(str(ROOT / "examples" / "demo_shards.py"))["write_shards"](tmp_path, shards=4, samples=40)
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")))
    script(tmp_path / "page.py", cwd=tmp_path)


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


def test_every_page_is_in_a_table_of_contents():
    tables = [ROOT / "README.md", ROOT / "docs" / "pipes" / "README.md"]
    rows = [(page, re.findall(r"^\| \[.*?\]\((.*?)\)", page.read_text(), re.MULTILINE)) for page in tables]
    listed = {(page.parent / target).resolve() for page, targets in rows for target in targets}
    assert {page.resolve() for page in PAGES[1:]} <= listed


def test_the_reference_is_up_to_date():
    tool = runpy.run_path(str(ROOT / "tools" / "write_reference.py"))
    written, current = tool["PAGE"].read_text(), tool["page_text"]()
    if tool["TORCH_VERSION"] not in written:
        # The signatures of torch's own classes depend on its version.
        written, current = (re.sub(f".*{tool['TORCHS']}.*", "", text) for text in (written, current))
    assert written.splitlines() == current.splitlines(), "Run `python tools/write_reference.py`."


def test_the_reference_has_every_functional_form():
    rows = [line.split(" | ") for line in (ROOT / "docs" / "reference.md").read_text().splitlines()]
    listed = {name for cells in rows if len(cells) == 3 for name in re.findall(r"`(\w+)", cells[1])}
    stub = (ROOT / "torchdata" / "datapipes" / "_forms.pyi").read_text()
    assert listed == set(re.findall(r"^    (\w+) = ", stub, re.MULTILINE))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], anchor
