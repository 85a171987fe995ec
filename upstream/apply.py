"""Makes torchdata 0.6-0.9, or torch 2, find the DataPipe graph without pickling it.

A folder is patched in place. A wheel is left as it is, and a patched one is written beside it.
"""

from __future__ import annotations

import argparse
import ast
import base64
import codecs
import contextlib
import copy
import csv
import difflib
import hashlib
import io
import os
import re
import shutil
import subprocess
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
WALK = HERE.parent / "torchdata" / "datapipes" / "utils" / "traverse.py"
LOCAL_VERSION = "resetfix"
# The SHA-256 of each file that an earlier release of this script added. These may be replaced or removed.
EARLIER_FILES = {
    "e34d7ec2faf7aa2ed0eec5b1d9c620ac123122a333c0a13d85dc5d8d648b1722",
    "78acc4902e6cce6d0216e27611ba8de1194adf83bcb7aadb338022f325a63e54",
    "1bb445bf35509c12150a9075d605ec927f9f05cf1d491d3faaf4b6c594c40eca",
}

FROM_TORCH = "torch.utils.data.graph"
FROM_WALK = "torchdata._traverse"
TORCH_IMPORT = "from torch.utils.data._traverse import traverse_dps as _traverse_by_attributes\n"
TORCH_CALL = "    if only_datapipe:\n        return _traverse_by_attributes(datapipe)\n\n"


class Refusal(Exception):
    """The target cannot be patched, and has not been changed."""


class Change(NamedTuple):
    """One file's contents before and after. None means that there is no such file."""

    name: str
    old: bytes | None
    new: bytes | None


def import_the_walk(source: str, revert: bool) -> str:
    """Point a torchdata module's import of `traverse_dps` at the walk, or back at torch."""
    imports = [
        node
        for node in ast.parse(source.encode()).body
        if isinstance(node, ast.ImportFrom)
        and node.module in (FROM_TORCH, FROM_WALK)
        and "traverse_dps" in {alias.name for alias in node.names}
    ]
    if len(imports) != 1 or not {alias.name for alias in imports[0].names} <= {
        "DataPipe",
        "DataPipeGraph",
        "traverse_dps",
    }:
        raise ValueError(f"it does not import traverse_dps from {FROM_TORCH} as expected")
    lines, index = io.StringIO(source).readlines(), imports[0].lineno - 1
    lines[index] = lines[index].replace(str(imports[0].module), FROM_TORCH if revert else FROM_WALK, 1)
    return "".join(lines)


def call_the_walk(source: str, revert: bool) -> str:
    """Make torch's graph.py hand over to the walk, or stop doing so. Lines are only added, so none need be kept."""
    source = source.replace(TORCH_IMPORT, "").replace(TORCH_CALL, "")
    body = ast.parse(source.encode()).body
    functions = {node.name: node for node in body if isinstance(node, ast.FunctionDef)}
    imports = [
        node for node in body if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("torch.utils.data")
    ]
    helper = functions.get("_traverse_helper")
    if not (imports and helper and "traverse_dps" in functions) or "_traverse_by_attributes" in source:
        raise ValueError("it lacks the expected imports, traverse_dps or _traverse_helper, or was patched by hand")
    if [argument.arg for argument in helper.args.args[:2]] != ["datapipe", "only_datapipe"]:
        raise ValueError("its _traverse_helper has other arguments than expected")
    if revert:
        return source
    lines = io.StringIO(source).readlines()
    # After the helper's check of its argument, so that torch's error message stays.
    first = next(statement for statement in helper.body if not isinstance(statement, (ast.If, ast.Expr)))
    lines.insert(first.lineno - 1, TORCH_CALL)
    lines.insert(imports[0].lineno - 1, TORCH_IMPORT)
    return "".join(lines)


class Patch(NamedTuple):
    """What to do to one package."""

    supported: str
    version_pattern: str
    edit: Callable[[str, bool], str]
    edited: tuple[str, ...]
    neighbour: str  # The added files get its licence header.
    walk: str
    test: str


PATCHES = {
    "torchdata": Patch(
        supported="torchdata 0.6 to 0.9",
        version_pattern=r"0\.[6-9]\.",
        edit=import_the_walk,
        edited=(
            "torchdata/dataloader2/graph/__init__.py",
            "torchdata/datapipes/iter/util/cacheholder.py",
            "torchdata/datapipes/utils/_visualization.py",
        ),
        neighbour="torchdata/__init__.py",
        walk="torchdata/_traverse.py",
        test="test_dataloader2_reset.py",
    ),
    "torch": Patch(
        supported="torch 2",
        version_pattern=r"2\.",
        edit=call_the_walk,
        edited=("torch/utils/data/graph.py",),
        neighbour="torch/utils/data/graph.py",
        walk="torch/utils/data/_traverse.py",
        test="test_datapipe_traverse.py",
    ),
}


def plan(read: Callable[[str], bytes | None], package: str, *, with_test: bool, revert: bool) -> list[Change]:
    """The changes that are still to make, in an order that keeps the package importable at each step."""
    patch = PATCHES[package]
    # A build records its version in the package; a checkout has only version.txt.
    built = re.search(rb"^__version__\b.*?['\"](.+?)['\"]", read(f"{package}/version.py") or b"", re.MULTILINE)
    version = (built[1] if built else read("version.txt") or b"").decode(errors="replace").strip()
    if version and not re.match(patch.version_pattern, version):
        raise Refusal(f"this is {package} {version}, and the patch is for {patch.supported}")

    edits = []
    for name in patch.edited:
        old = read(name)
        if old is None:
            raise Refusal(f"{name} is missing, so this is not upstream's {patch.supported}")
        newline = newline_of(old)
        try:
            new = patch.edit(old.replace(newline, b"\n").decode(), revert).encode().replace(b"\n", newline)
        except (SyntaxError, ValueError) as error:
            raise Refusal(f"{name} is not as in upstream's {patch.supported}: {error}") from None
        edits.append(Change(name, old, new))

    sources = {patch.walk: WALK}
    if with_test:
        sources[f"test/{patch.test}"] = HERE / "regression" / patch.test
    header, additions = licence_header(read(patch.neighbour) or b""), []
    for name, source in sources.items():
        old, ours = read(name), header + with_lf(source.read_bytes())
        is_current = old is not None and with_lf(old) == ours
        if not (old is None or is_current or hashlib.sha256(with_lf(old)).hexdigest() in EARLIER_FILES):
            raise Refusal(f"{name} differs from {source}; move it away and run this again")
        additions.append(Change(name, old, None if revert else old if is_current else ours.replace(b"\n", newline)))
    return [change for change in (edits + additions if revert else additions + edits) if change.old != change.new]


def licence_header(data: bytes) -> bytes:
    """The comment that opens a file and a blank line, if that comment is about copyright or a licence."""
    comment = re.match(rb"(?:#.*\n)+", with_lf(data).lstrip(codecs.BOM_UTF8))
    return comment[0] + b"\n" if comment and re.search(rb"(?i)copyright|licen[cs]e", comment[0]) else b""


def newline_of(data: bytes) -> bytes:
    """CRLF if every line ends so. Files with mixed endings count as LF, which leaves their other lines alone."""
    return b"\r\n" if data.count(b"\r\n") == data.count(b"\n") > 0 else b"\n"


def with_lf(data: bytes) -> bytes:
    return data.replace(b"\r\n", b"\n")


def unified_diff(changes: list[Change]) -> Iterator[bytes]:
    for name, old, new in changes:
        before = "/dev/null" if old is None else f"a/{name}"
        after = "/dev/null" if new is None else f"b/{name}"
        lines = [io.BytesIO(data or b"").readlines() for data in (old, new)]
        for line in difflib.diff_bytes(difflib.unified_diff, lines[0], lines[1], before.encode(), after.encode()):
            yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"


def record_row(name: str, data: bytes) -> list[str]:
    """A file's row in a RECORD, the list from which pip checks and uninstalls a package."""
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
    return [name, f"sha256={digest}", str(len(data))]


def record_bytes(rows: list[list[str]], newline: str = "\n") -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator=newline).writerows(rows)
    return text.getvalue().encode()


def record_changes(folder: Path, package: str, changes: list[Change]) -> Iterator[Change]:
    """Keep an installed package's RECORD true, so that uninstalling leaves no file behind."""
    for path in folder.glob(f"{package}-*.dist-info/RECORD"):
        old = new = path.read_bytes()
        newline = newline_of(old).decode()
        for name, before, after in changes:
            if name.startswith(f"{package}/"):
                stale, row = (
                    b"" if data is None else record_bytes([record_row(name, data)], newline) for data in (before, after)
                )
                new = new.replace(stale, row) if stale else new.replace(row, b"") + row
        if new != old:
            yield Change(path.relative_to(folder).as_posix(), old, new)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path that takes the place of `path` if the block succeeds.

    conda and uv link installed files to their caches, which writing in place would change too.
    """
    temporary = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    try:
        yield temporary
        if path.exists():
            shutil.copymode(path, temporary)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def write_folder(folder: Path, changes: list[Change]) -> None:
    # Every file is written before any is replaced, so that a full disk or a read-only folder changes nothing.
    with contextlib.ExitStack() as stack:
        for name, _, new in reversed(changes):
            if new is not None:
                stack.enter_context(replacing(folder / name)).write_bytes(new)
    for name, old, new in changes:
        if new is None:
            (folder / name).unlink()
        print("removed" if new is None else "added" if old is None else "changed", name)


def tell_git(folder: Path, changes: list[Change], revert: bool) -> None:
    """Announce the added files, without which `git diff` leaves them out."""
    names = [name for name, old, new in changes if old is None or new is None]
    if names and (folder / ".git").exists():
        command = ["git", *(["reset", "--quiet"] if revert else ["add", "--intent-to-add"]), "--", *names]
        try:
            subprocess.run(command, cwd=folder, check=True, timeout=60)
        except (OSError, subprocess.SubprocessError):
            print(f"warning: git's index is not updated; in {folder}, run: {' '.join(command)}", file=sys.stderr)


def patch_folder(folder: Path, options: argparse.Namespace) -> list[Change]:
    def read(name: str) -> bytes | None:
        return (folder / name).read_bytes() if (folder / name).is_file() else None

    # Where both are installed, torch is patched only on request.
    package = options.package or next((name for name in PATCHES if (folder / name).is_dir()), None)
    if package is None:
        raise Refusal("it holds no torchdata/ or torch/; give the folder above the package, such as site-packages")
    changes = plan(read, package, with_test=(folder / "test").is_dir(), revert=options.revert)
    if not options.diff:
        write_folder(folder, [*changes, *record_changes(folder, package, changes)])
        tell_git(folder, changes, options.revert)
    return changes


def write_wheel(wheel: zipfile.ZipFile, path: Path, changes: list[Change], stem: str, new_stem: str) -> None:
    """Copy `wheel` with `changes`, and with `new_stem` as its name and version in place of `stem`."""
    contents = {name: new for name, _, new in changes if new is not None}
    metadata, record = f"{stem}.dist-info/METADATA", f"{stem}.dist-info/RECORD"
    version = new_stem.partition("-")[2].encode()
    contents[metadata] = re.sub(rb"(?m)^Version: \S+", b"Version: " + version, wheel.read(metadata), count=1)
    entries = {entry.filename: entry for entry in wheel.infolist() if not entry.is_dir()}
    entries.update({name: entries[metadata] for name in contents if name not in entries})
    entries[record] = entries.pop(record)
    rows: list[list[str]] = []
    with replacing(path) as temporary, zipfile.ZipFile(temporary, "w") as patched:
        for name, model in entries.items():
            # A copy keeps the mode and the date, so that the same wheel always gives the same bytes.
            entry = copy.copy(model)
            entry.filename = new_stem + name.partition(stem)[2] if name.startswith(f"{stem}.") else name
            if name == record:
                data = record_bytes([*rows, [entry.filename, "", ""]])
            else:
                data = contents[name] if name in contents else wheel.read(name)
                rows.append(record_row(entry.filename, data))
            patched.writestr(entry, data)


def patch_wheel(path: Path, options: argparse.Namespace) -> list[Change]:
    if options.revert:
        raise Refusal("patching leaves the original wheel as it is; to undo the patch, install that one again")
    parts = re.fullmatch(r"([^-]+)-([^-]+)-(.+\.whl)", path.name)
    if not parts or parts[1] not in ([options.package] if options.package else PATCHES):
        raise Refusal(f"it is no folder, and is not named as a wheel of {options.package or 'torchdata or torch'} is")
    with zipfile.ZipFile(path) as wheel:
        names = set(wheel.namelist())
        changes = plan(
            lambda name: wheel.read(name) if name in names else None, parts[1], with_test=False, revert=False
        )
        if changes and not options.diff:
            stems = [match[1] for name in names if (match := re.fullmatch(r"([^/]+)\.dist-info/RECORD", name))]
            if len(stems) != 1 or f"{stems[0]}.dist-info/METADATA" not in names:
                raise zipfile.BadZipFile("no RECORD or METADATA")
            new_stem = f"{stems[0]}{'.' if '+' in stems[0] else '+'}{LOCAL_VERSION}"
            patched = (options.output or path.parent) / f"{new_stem}-{parts[3]}"
            patched.parent.mkdir(parents=True, exist_ok=True)
            write_wheel(wheel, patched, changes, stems[0], new_stem)
            print(patched)
    return changes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path, help="a folder that holds torchdata/ or torch/, or a wheel of either")
    parser.add_argument("--diff", action="store_true", help="print the patch and change nothing")
    parser.add_argument("--revert", action="store_true", help="undo the patch in a folder")
    parser.add_argument(
        "--package", choices=PATCHES, help="which to patch where a folder holds both (default: torchdata)"
    )
    parser.add_argument(
        "--output", type=Path, metavar="DIR", help="where to write a patched wheel (default: beside it)"
    )
    options = parser.parse_args()
    target = options.target
    if not target.exists():
        parser.error(f"{target} does not exist")
    if options.output and target.is_dir():
        parser.error("--output is for a wheel; a folder is patched in place")
    try:
        changes = (patch_folder if target.is_dir() else patch_wheel)(target, options)
    except Refusal as error:
        sys.exit(f"error: {target}: {error}. Nothing was changed.")
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        sys.exit(f"error: {target} is a damaged wheel ({error}). Download it again.")
    except OSError as error:
        sys.exit(f"error: cannot patch {target}: {error}. Put that right and run this again.")
    if not changes:
        print(f"{target} is {'not' if options.revert else 'already'} patched", file=sys.stderr)
    elif options.diff:
        sys.stdout.buffer.writelines(unified_diff(changes))


if __name__ == "__main__":
    main()
