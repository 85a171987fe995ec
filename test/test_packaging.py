import shutil
import zipfile

from support.programs import ROOT, python


def test_the_wheel_holds_the_two_subpackages_and_nothing_of_upstreams(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "torchdata", source / "torchdata", ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "setup.py", "README.md", "LICENSE":
        shutil.copy(ROOT / name, source)
    expected = {path.relative_to(source).as_posix() for path in (source / "torchdata").rglob("*") if path.is_file()}
    python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, source)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        files = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert files == expected
    assert {name.split("/")[1] for name in files} == {"datapipes", "dataloader2"}
    assert {"torchdata/datapipes/py.typed", "torchdata/dataloader2/py.typed"} <= files


def test_upstreams_own_subpackages_still_import(tmp_path):
    program = "import torchdata.dataloader2, torchdata.nodes as nodes, torchdata.stateful_dataloader\n"
    program += "print(list(nodes.Loader(nodes.IterableWrapper(range(2)))))"
    assert python("-c", program, cwd=tmp_path).stdout.strip() == "[0, 1]"
