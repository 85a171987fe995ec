"""Results as Markdown, and their place in a page."""

import math
import os
import platform
import re
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

import psutil

from benchmarks.job import NODES, OLD, OURS, SPDL, TORCH, WEBDATASET
from benchmarks.runner import Results

_DISTRIBUTIONS = {TORCH: "torch", NODES: "torchdata", WEBDATASET: "webdataset", SPDL: "spdl-io"}


def rounded(value: float, digits: int = 3) -> str:
    decimals = digits - 1 - math.floor(math.log10(abs(value))) if value else 0
    return f"{round(value, decimals):,.{max(decimals, 0)}f}"


def _table(heads: list[str], lines: Iterable[list[str]]) -> str:
    rule = "|---|---|---|" + "--:|" * len(heads)
    head, *body = (f"| {' | '.join(cells)} |" for cells in (["Row", "Work", "Unit", *heads], *lines))
    return "\n".join([head, rule, *body])


def comparison(results: Results) -> str:
    """Every contender's figure, the best in bold, and our lead over the best of the others."""
    order = (OURS, OLD, WEBDATASET, SPDL, TORCH, NODES)
    columns = [column for column in order if any(column in figures for figures in results.values())]
    lines = []
    for row, figures in results.items():
        cells = {column: rounded(value) for column, value in figures.items()}
        leads = [row.lead(figures[OURS], value) for column, value in figures.items() if column != OURS]
        if leads:
            best = (max if row.more_is_better else min)(figures, key=figures.__getitem__)
            cells[best] = f"**{cells[best]}**"
        lead = rounded(min(leads), 2 + (min(leads) >= 1)) if leads else ""
        lines.append([f"`{row.name}`", row.title, row.unit, *(cells.get(column, "") for column in columns), lead])
    return _table([*columns, "Lead"], lines)


def growth(results: Results, larger: str) -> str:
    """Our figure at the usual size and in the column `larger`."""
    lines = []
    for row, figures in results.items():
        usual, grown = figures[OURS], figures[larger]
        lines.append([f"`{row.name}`", row.title, row.unit, rounded(usual), rounded(grown), f"{grown / usual:.2f}"])
    return _table(["Usual size", larger, "Ratio"], lines)


def setting(contenders: Iterable[str], repeats: int) -> str:
    """The machine and the versions."""
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    names = dict.fromkeys(["torch", "pillow", *(_DISTRIBUTIONS[each] for each in contenders if each in _DISTRIBUTIONS)])
    return (
        f"Median of {repeats} on {model[1] if model else platform.machine()}, {os.cpu_count()} cores, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}.\n"
        f"Python {platform.python_version()}, {', '.join(f'{name} {metadata.version(name)}' for name in names)}."
    )


def with_section(page: str, name: str, text: str) -> str:
    """`page` with `text` between the markers of the section `name`."""
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, rest = page.partition(start)
    _, found, after = rest.partition(end)
    if not found:
        raise ValueError(f"it needs the lines {start} and {end}, between which the table goes")
    return f"{before}{start}\n{text}\n{end}{after}"
