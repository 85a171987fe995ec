"""Times this package beside its peers, and prints a Markdown table."""

import argparse
import sys
import tempfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

for _module in ("PIL", "matplotlib", "psutil"):
    if find_spec(_module) is None:
        sys.exit(f"The benchmarks need {_module}. Install it with `pip install '.[bench]'`.")

from benchmarks import runner, tables  # noqa: E402
from benchmarks.job import NODES, OLD, OURS, SPDL, TORCH, WEBDATASET, Job  # noqa: E402
from benchmarks.rows import ROWS, Row  # noqa: E402

_PEERS = {"old": OLD, "webdataset": WEBDATASET, "spdl": SPDL, "torch": TORCH, "nodes": NODES}


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)


def _options() -> argparse.Namespace:
    names = [row.name for row in ROWS]
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--rows", nargs="+", choices=names, default=names, metavar="ROW", help=f"any of: {', '.join(names)}")
    add("--peers", nargs="*", choices=list(_PEERS), default=list(_PEERS), help="those to compare with (default: all)")
    add("--old", type=Path, metavar="DIR", help="from `pip install --no-deps --target DIR torchdata==0.9.0`")
    add("--scale", type=_positive, default=1, metavar="N", help="compare with N times the data, not with the peers")
    add("--repeats", type=_positive, metavar="N", help="take the median of N runs (default: 3)")
    add("--quick", action="store_true", help="run once on tiny data: shows that all works, but not how fast")
    add("--write", type=Path, metavar="DIR", help="put the table in DIR/performance.md, and draw DIR/benchmarks.svg")
    options = parser.parse_args()
    options.repeats = options.repeats or (1 if options.quick else 3)
    options.section = "comparison" if options.scale == 1 else "growth"
    if options.old and not (options.old / "torchdata-0.9.0.dist-info").is_dir():
        parser.error(f"--old: run `pip install --no-deps --target {options.old} torchdata==0.9.0` first")
    if options.write:
        options.page = options.write / "performance.md"
        try:
            # Now, and not after minutes of measuring.
            tables.with_section(options.page.read_text("utf-8"), options.section, "")
        except (OSError, ValueError) as error:
            parser.error(f"--write cannot use {options.page}: {error}")
    return options


def _why_absent(peer: str, old: Path | None) -> str | None:
    if peer == OLD:
        return None if old else "`--old` was not given"
    if peer == WEBDATASET and not find_spec("webdataset"):
        return "it is not installed"
    if peer == SPDL and not (find_spec("spdl") and find_spec("spdl.io")):
        return "it is not installed"
    return None


def _peers(options: argparse.Namespace, rows: list[Row]) -> tuple[list[str], list[str]]:
    """The peers that take part, and a note on each that would but cannot."""
    wanted = [peer for name, peer in _PEERS.items() if name in options.peers and options.scale == 1]
    reasons = {peer: _why_absent(peer, options.old) for peer in wanted if any(peer in r.workload.peers for r in rows)}
    notes = [f"{peer} is left out: {reason}." for peer, reason in reasons.items() if reason]
    return [peer for peer, reason in reasons.items() if not reason], notes


def main() -> int:
    options = _options()
    rows = [row for row in ROWS if row.name in options.rows]
    peers, notes = _peers(options, rows)
    larger = f"{options.scale} times the data"
    with tempfile.TemporaryDirectory(prefix="torchdata-benchmarks-") as folder:
        columns = {contender: Job(contender, Path(folder), quick=options.quick) for contender in (OURS, *peers)}
        if options.scale > 1:
            columns[larger] = replace(columns[OURS], scale=options.scale)
        try:
            results, left_out = runner.run(rows, columns, options.repeats, options.old)
        except runner.Failed as error:
            sys.exit(str(error))

    misses = [] if options.quick else [miss for row, figures in results.items() if (miss := row.miss(figures))]
    notes += left_out
    notes += ["This was a quick run, whose figures mean little."] if options.quick else []
    notes += [f"Missed: {miss}" for miss in misses]
    table = tables.growth(results, larger) if options.scale > 1 else tables.comparison(results)
    report = "\n".join([table, "", tables.setting(columns, options.repeats), *notes])
    print(report)
    if options.write:
        options.page.write_text(tables.with_section(options.page.read_text("utf-8"), options.section, report), "utf-8")
        if options.scale == 1 and results:
            from benchmarks.chart import draw  # matplotlib is slow to import.

            draw(results, options.write / "benchmarks.svg")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
