"""Runs the Python blocks of each page, in order, as one script in an empty folder."""

import re

import pytest

from support.programs import ROOT, python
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
