"""Mends the graph walk of torchdata 0.6-0.9, or of torch 2, so that an epoch can start with open files in a buffer.

A folder is patched in place. A wheel is left as it is, and a patched one is written beside it.
"""

from __future__ import annotations

import argparse
import base64
import copy
import csv
import hashlib
import io
import os
import re
import sys
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path

HERE = Path(__file__).resolve().parent
VERSIONS = {"torchdata": r"0\.[6-9]\.", "torch": r"2\."}
WALKS = {"torchdata": "torchdata/_traverse.py", "torch": "torch/utils/data/_traverse.py"}
TESTS = {"torchdata": "test_dataloader2_reset.py", "torch": "test_datapipe_traverse.py"}

# Each edit is a file, a text in it, and what to put in the place of its first occurrence.
OLD_IMPORT, NEW_IMPORT = b"from torch.utils.data.graph import ", b"from torchdata._traverse import "
TORCH_IMPORT = b"from torch.utils.data._traverse import traverse_dps as _traverse_by_attributes\n"
TORCH_CALL = b"    if only_datapipe:\n        return _traverse_by_attributes(datapipe)\n\n"
EDITS = {
    "torchdata": [
        ("torchdata/dataloader2/graph/__init__.py", OLD_IMPORT, NEW_IMPORT),
        ("torchdata/datapipes/iter/util/cacheholder.py", OLD_IMPORT, NEW_IMPORT),
        ("torchdata/datapipes/utils/_visualization.py", OLD_IMPORT, NEW_IMPORT),
    ],
    "torch": [
        ("torch/utils/data/graph.py", line, addition + line)
        for addition, line in [
            (TORCH_IMPORT, b"from torch.utils.data"),
            (TORCH_CALL, b"    dp_id = id("),
        ]
    ],
}


class Refusal(Exception):
    """The target cannot be patched, and has not been changed."""


def plan(read: Callable[[str], bytes], package: str, with_test: bool) -> dict[str, bytes]:
    """The new contents of each file that has to change. `read` returns no bytes for a file that is missing."""
    # A build records its version in the package; a checkout has only version.txt.
    built = re.search(rb"(?m)^__version__\b.*?['\"](.+?)['\"]", read(f"{package}/version.py"))
    version = (built[1] if built else read("version.txt")).decode(errors="replace").strip()
    if version and not re.match(VERSIONS[package], version):
        raise Refusal(f"this is {package} {version}, and the patch is for torchdata 0.6 to 0.9 and torch 2")

    licence = re.match(rb"# Copyright.*\n(#.*\n)*", read(f"{package}/__init__.py").replace(b"\r\n", b"\n"))
    header = licence[0] + b"\n" if licence else b""
    # The walk comes first, so that the package can be imported after each write.
    files = {WALKS[package]: header + (HERE / "_traverse.py").read_bytes()}
    if with_test:
        files[f"test/{TESTS[package]}"] = header + (HERE / "regression" / TESTS[package]).read_bytes()
    for name, old, new in EDITS[package]:
        data = files.get(name) or read(name)
        new = new.replace(b"\n", b"\r\n") if b"\r\n" in data else new
        if new not in data and old not in data:
            raise Refusal(f"{name} is missing, or is not as in upstream's torchdata 0.6 to 0.9 or torch 2")
        files[name] = data if new in data else data.replace(old, new, 1)
    return {name: data for name, data in files.items() if data != read(name)}


def updated_record(record: bytes, files: dict[str, bytes], rename: Callable[[str], str] = str) -> bytes:
    """A RECORD, the list from which pip checks and uninstalls a package, with the rows of `files` made true."""
    rows = {row[0]: row[1:] for row in csv.reader(record.decode().splitlines()) if row}
    for name, data in files.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
        rows[name] = [f"sha256={digest}", str(len(data))]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([rename(name), *row] for name, row in rows.items())
    return text.getvalue().encode()


def write(path: Path, data: bytes | memoryview) -> None:
    # Not in place, because conda and uv link installed files to their caches.
    temporary = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    try:
        temporary.write_bytes(data)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def patch_folder(folder: Path, package: str | None) -> bool:
    def read(name: str) -> bytes:
        return (folder / name).read_bytes() if (folder / name).is_file() else b""

    package = package or next((name for name in EDITS if (folder / name).is_dir()), None)
    if package is None:
        raise Refusal("it holds no torchdata/ or torch/; give the folder above the package, such as site-packages")
    records = list(folder.glob(f"{package}-*.dist-info/RECORD"))
    files = plan(read, package, with_test=(folder / "test").is_dir() and not records)
    for name, data in files.items():
        write(folder / name, data)
        print("wrote", name)
    for record in records if files else ():
        write(record, updated_record(record.read_bytes(), files))
    return bool(files)


def patch_wheel(path: Path, output: Path) -> bool:
    parts = re.fullmatch(r"((torchdata|torch)-([^-]+))-(.+\.whl)", path.name)
    if not parts:
        raise Refusal("it is no folder, and is not named as a wheel of torchdata or torch is")
    stem, package, version, tags = parts.groups()
    suffix = ".resetfix" if "+" in version else "+resetfix"

    def rename(name: str) -> str:
        return name.replace(stem, stem + suffix, 1) if name.startswith(f"{stem}.") else name

    with zipfile.ZipFile(path) as wheel:
        entries = {entry.filename: entry for entry in wheel.infolist()}
        metadata, record = f"{stem}.dist-info/METADATA", f"{stem}.dist-info/RECORD"
        if not entries.keys() >= {metadata, record}:
            raise zipfile.BadZipFile(f"no {metadata} or RECORD")
        files = plan(lambda name: wheel.read(name) if name in entries else b"", package, with_test=False)
        if not files:
            return False
        files[metadata] = re.sub(rb"(?m)^Version: \S+", rb"\g<0>" + suffix.encode(), wheel.read(metadata), count=1)
        files[record] = updated_record(wheel.read(record), files, rename)
        result = io.BytesIO()
        with zipfile.ZipFile(result, "w") as patched:
            for name in {**files, **entries}:
                # A copy keeps the mode and the date, so that the same wheel always gives the same bytes.
                entry = copy.copy(entries.get(name, entries[metadata]))
                entry.filename = rename(name)
                patched.writestr(entry, files[name] if name in files else wheel.read(name))
    output.mkdir(parents=True, exist_ok=True)
    write(output / f"{stem}{suffix}-{tags}", result.getbuffer())
    print(output / f"{stem}{suffix}-{tags}")
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", type=Path, help="a folder that holds torchdata/ or torch/, or a wheel of either")
    parser.add_argument("--package", choices=EDITS, help="which to patch in a folder with both (default: torchdata)")
    parser.add_argument("--output", type=Path, metavar="DIR", help="where to write a wheel (default: beside it)")
    options = parser.parse_args()
    target = options.target
    if not target.exists():
        parser.error(f"{target} does not exist")
    if options.output and target.is_dir():
        parser.error("--output is for a wheel; a folder is patched in place")
    try:
        if target.is_dir():
            changed = patch_folder(target, options.package)
        else:
            changed = patch_wheel(target, options.output or target.parent)
    except Refusal as error:
        sys.exit(f"error: {target}: {error}. Nothing was changed.")
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        sys.exit(f"error: {target} is a damaged wheel ({error}). Download it again.")
    except OSError as error:
        sys.exit(f"error: cannot patch {target}: {error}. Put that right and run this again.")
    if not changed:
        print(f"{target} is already patched", file=sys.stderr)


if __name__ == "__main__":
    main()
