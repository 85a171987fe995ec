"""What upstream/apply.py does to folders and wheels. test_regression.py runs the patched code."""

import ast
import base64
import csv
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import zipfile
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet
from packaging.utils import parse_wheel_filename

from support.programs import ROOT, python

WALK = ROOT / "upstream/_traverse.py"
GRAPH = "torchdata/dataloader2/graph/__init__.py"
CACHE = "torchdata/datapipes/iter/util/cacheholder.py"
DRAWING = "torchdata/datapipes/utils/_visualization.py"
TORCH_GRAPH = "torch/utils/data/graph.py"
EDITED = {"torchdata": {GRAPH, CACHE, DRAWING}, "torch": {TORCH_GRAPH}}
ADDED_WALK = {"torchdata": "torchdata/_traverse.py", "torch": "torch/utils/data/_traverse.py"}
ADDED_TEST = {"torchdata": "test/test_dataloader2_reset.py", "torch": "test/test_datapipe_traverse.py"}

both_packages = pytest.mark.parametrize("package", EDITED)


def apply(*arguments, **options):
    # Without site-packages, since it may use only the standard library.
    return python("-I", "-S", ROOT / "upstream/apply.py", *arguments, **options)


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and ".git" not in path.relative_to(folder).parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def changed(before, after):
    return {name for name in before.keys() | after.keys() if before.get(name) != after.get(name)}


def refused(target, *arguments):
    """The error for `target`, having checked that it is one line that names it, and that nothing changed."""
    before = snapshot(target.parent)
    result = apply(target, *arguments, check=False)
    assert result.returncode and not result.stdout and "Traceback" not in result.stderr
    assert snapshot(target.parent) == before
    assert str(target) in result.stderr.splitlines()[-1]
    return result.stderr


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


def record_row(data):
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
    return [f"sha256={digest}", str(len(data))]


def assert_record_is_true(files):
    (record,) = (name for name in files if name.endswith(".dist-info/RECORD"))
    listed = {row[0]: row[1:] for row in csv.reader(files[record].decode().splitlines())}
    actual = {name: record_row(data) for name, data in files.items()}
    assert listed == {**actual, record: ["", ""]}


@pytest.fixture
def tree(tmp_path, old_wheel):
    """Makes a folder that holds packages: the Python files of torchdata 0.9.0, or those of torch that matter."""

    def make(*packages):
        folder = tmp_path / "my tree [é]"
        folder.mkdir()
        if "torchdata" in packages:
            with zipfile.ZipFile(old_wheel) as wheel:
                wheel.extractall(folder, [name for name in wheel.namelist() if name.endswith(".py")])
        if "torch" in packages:
            installed = Path(importlib.util.find_spec("torch").origin).parents[1]
            (folder / TORCH_GRAPH).parent.mkdir(parents=True)
            for name in TORCH_GRAPH, "torch/version.py":
                shutil.copy(installed / name, folder / name)
        return folder

    return make


class TestFolder:
    @both_packages
    @pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
    def test_apply_twice(self, tree, package, newline):
        folder = tree(package)
        for name in EDITED[package]:
            edit(folder / name, lambda data: data.replace(b"\n", newline))
        original = snapshot(folder)
        apply(folder)
        patched = snapshot(folder)
        assert changed(original, patched) == {*EDITED[package], ADDED_WALK[package]}
        assert patched[ADDED_WALK[package]].endswith(WALK.read_bytes())
        assert all(patched[name].count(b"\n") == patched[name].count(newline) for name in EDITED[package])
        assert "already patched" in apply(folder).stderr
        assert snapshot(folder) == patched

    @both_packages
    def test_an_earlier_or_interrupted_patch_is_completed(self, tree, package):
        folder = tree(package)
        original = snapshot(folder)
        apply(folder)
        patched = snapshot(folder)
        (folder / ADDED_WALK[package]).write_text("# An earlier walk.\n")
        if package == "torchdata":
            (folder / CACHE).write_bytes(original[CACHE])
        apply(folder)
        assert snapshot(folder) == patched

    def test_no_import_of_the_pickling_walk_is_left(self, tree):
        folder = tree("torchdata")

        def importers():
            return {name for name, data in snapshot(folder).items() if b"torch.utils.data.graph import" in data}

        assert importers() == EDITED["torchdata"]
        apply(folder)
        assert importers() == set()

    @both_packages
    def test_a_checkout_gets_the_pull_request(self, tree, package):
        folder = tree(package)
        (folder / package / "version.py").unlink()
        (folder / "version.txt").write_text({"torchdata": "0.9.0a0\n", "torch": "2.9.0a0\n"}[package])
        (folder / "test").mkdir()
        original = snapshot(folder)
        apply(folder)
        patched = snapshot(folder)
        assert changed(original, patched) == {*EDITED[package], ADDED_WALK[package], ADDED_TEST[package]}
        assert patched[ADDED_WALK[package]].count(b"\n") <= 140
        for name in ADDED_WALK[package], ADDED_TEST[package]:
            assert patched[name].startswith(b"# Copyright") == (package == "torchdata")

    def test_record_of_an_installed_package_stays_true(self, old_wheel, tmp_path):
        shutil.unpack_archive(old_wheel, tmp_path, "zip")
        apply(tmp_path)
        assert_record_is_true(snapshot(tmp_path))

    def test_linked_caches_are_not_changed(self, tree, tmp_path):
        folder = tree("torchdata")
        original = snapshot(folder)
        os.link(folder / GRAPH, tmp_path / "hard")
        (folder / CACHE).rename(tmp_path / "soft")
        (folder / CACHE).symlink_to(tmp_path / "soft")
        apply(folder)
        assert changed(original, snapshot(folder)) >= {GRAPH, CACHE}
        assert [(tmp_path / name).read_bytes() for name in ("hard", "soft")] == [original[GRAPH], original[CACHE]]

    def test_beside_torchdata_torch_is_patched_only_on_request(self, tree):
        folder = tree("torchdata", "torch")
        for package, arguments in ("torchdata", []), ("torch", ["--package", "torch"]):
            before = snapshot(folder)
            apply(folder, *arguments)
            assert changed(before, snapshot(folder)) == {*EDITED[package], ADDED_WALK[package]}


class TestRefusals:
    def test_this_project(self, tree):
        folder = tree()
        shutil.copytree(ROOT / "torchdata", folder / "torchdata")
        assert "upstream's torchdata 0.6 to 0.9" in refused(folder)

    def test_current_torchdata_beside_torch(self, tree):
        folder, installed = tree("torch"), importlib.metadata.distribution("torchdata")
        shutil.copytree(installed.locate_file("torchdata"), folder / "torchdata")
        assert f"this is torchdata {installed.version}" in refused(folder)

    @pytest.mark.parametrize(
        ("package", "version"), [("torchdata", "0.5.1"), ("torchdata", "0.10.0"), ("torch", "1.13.1")]
    )
    def test_other_versions(self, tree, package, version):
        folder = tree(package)
        (folder / package / "version.py").write_text(f"__version__ = {version!r}\n")
        assert f"this is {package} {version}" in refused(folder)

    @pytest.mark.parametrize(("name", "text"), [(DRAWING, b"data.graph"), (TORCH_GRAPH, b"dp_id")])
    def test_a_file_that_is_not_as_expected(self, tree, name, text):
        folder = tree(name.partition("/")[0])
        edit(folder / name, lambda data: data.replace(text, b"other"))
        assert name in refused(folder)

    def test_a_failed_write_changes_nothing(self, tree):
        folder = tree("torchdata")
        (folder / ADDED_WALK["torchdata"]).mkdir()
        assert "_traverse.py" in refused(folder)

    def test_wrong_paths(self, tree):
        folder = tree("torchdata")
        assert "the folder above the package" in refused(folder / "torchdata")
        assert "does not exist" in refused(folder / "missing")
        assert "not named as a wheel" in refused(folder / GRAPH)


def unzip(path):
    with zipfile.ZipFile(path) as wheel:
        return {name: wheel.read(name) for name in wheel.namelist() if not name.endswith("/")}


def write_zip(path, files):
    with zipfile.ZipFile(path, "w") as wheel:
        for name, data in files.items():
            wheel.writestr(name, data)
    return path


class TestWheel:
    def test_patched_wheel(self, old_wheel, tmp_path):
        wheel = Path(shutil.copy(old_wheel, tmp_path))
        patched = Path(apply(wheel).stdout.strip())
        assert patched.parent == tmp_path and wheel.read_bytes() == old_wheel.read_bytes()

        _, version, _, tags = parse_wheel_filename(patched.name)
        assert str(version) == "0.9.0+resetfix" and version in SpecifierSet("==0.9.0")
        assert tags == parse_wheel_filename(wheel.name)[3]
        files = unzip(patched)
        assert_record_is_true(files)
        assert b"Version: 0.9.0+resetfix" in files["torchdata-0.9.0+resetfix.dist-info/METADATA"].splitlines()
        differing = changed(unzip(wheel), {name.replace("+resetfix", ""): data for name, data in files.items()})
        metadata = {f"torchdata-0.9.0.dist-info/{name}" for name in ("METADATA", "RECORD")}
        assert differing == {*EDITED["torchdata"], ADDED_WALK["torchdata"], *metadata}

        once = snapshot(tmp_path)
        apply(wheel)
        assert "already patched" in apply(patched).stderr
        assert snapshot(tmp_path) == once

    def test_torch_wheel_with_a_local_version_and_scripts(self, tree, tmp_path):
        files = snapshot(tree("torch")) | {
            "torch-2.9.0+cpu.dist-info/METADATA": b"Name: torch\nVersion: 2.9.0+cpu\n",
        }
        record = "torch-2.9.0+cpu.dist-info/RECORD"
        listed = {**files, "torch-2.9.0+cpu.data/scripts/a, b": b"#!python\n"}
        rows = [f'"{name}",{",".join(record_row(data))}\n' for name, data in listed.items()]
        files[record] = "".join([*rows, f"{record},,\n"])
        wheel = write_zip(tmp_path / "torch-2.9.0+cpu-py3-none-any.whl", files)
        script = zipfile.ZipInfo("torch-2.9.0+cpu.data/scripts/a, b")
        script.external_attr = 0o100755 << 16
        with zipfile.ZipFile(wheel, "a") as archive:
            archive.writestr(script, "#!python\n")
        apply(wheel, "--output", tmp_path / "new folder")
        patched = tmp_path / "new folder/torch-2.9.0+cpu.resetfix-py3-none-any.whl"
        assert_record_is_true(unzip(patched))
        with zipfile.ZipFile(patched) as archive:
            assert archive.getinfo("torch-2.9.0+cpu.resetfix.data/scripts/a, b").external_attr == script.external_attr
            assert ADDED_WALK["torch"] in archive.namelist()

    @pytest.mark.parametrize("damage", ["cut short", "overwritten", "no metadata"])
    def test_damaged_wheel(self, old_wheel, tmp_path, damage):
        wheel, data = tmp_path / old_wheel.name, old_wheel.read_bytes()
        if damage == "no metadata":
            write_zip(wheel, {name: data for name, data in unzip(old_wheel).items() if name.endswith(".py")})
        else:
            middle = len(data) // 2
            wheel.write_bytes(data[:middle] + (b"" if damage == "cut short" else bytes(64) + data[middle + 64 :]))
        assert "damaged wheel" in refused(wheel)


@pytest.mark.parametrize(
    "linter", [["black", "--check", "--line-length=120"], ["flake8", "--isolated", "--max-line-length=120", "--jobs=1"]]
)
def test_added_files_pass_upstreams_linters(linter):
    pytest.importorskip(linter[0])
    result = python("-m", *linter, WALK, *(ROOT / "upstream/regression").glob("*.py"), check=False)
    assert result.returncode == 0, result.stdout + result.stderr


def test_added_files_are_python_3_8():
    for path in WALK, *(ROOT / "upstream/regression").glob("*.py"):
        ast.parse(path.read_text(), feature_version=(3, 8))
