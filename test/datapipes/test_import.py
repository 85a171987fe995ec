"""Importing loads nothing optional, patches nothing and starts nothing; and modules import one way."""

import ast
import json
import shutil

import pytest

from support.programs import ROOT, python
from torchdata import datapipes

PACKAGE = ROOT / "torchdata" / "datapipes"
LOADED_ON_USE = {
    *("aistore", "boto3", "botocore", "datasets", "google", "google_crc32c", "graphviz", "iopath", "PIL", "pyarrow"),
    *("rarfile", "simplejpeg", "soundfile", "tqdm", "backports", "asyncio", "filelock", "fsspec", "requests"),
}
# `TarSamples` does the work of a whole chain of pipes, with their parts.
BUILT_ON = {
    "_commands": ("torchdata.datapipes.iter.shards", "torchdata.datapipes.iter.tar"),
    # Tar headers are checked, and links are followed, as `load_from_tar` does it.
    "archives": tuple(f"torchdata.datapipes.iter.tar.{part}." for part in ("headers", "links", "streamed")),
    "seeking": ("torchdata.datapipes.iter.items.packing.",),
    "shards": tuple(
        f"torchdata.datapipes.iter.{part}."
        for part in ("seeking", "tar", "items.repetition", "items.shard_names", "cache.locking")
    ),
}
PROBE = """
import json, multiprocessing, sys, threading
import torch, torch.distributed, torch.utils.data, torchdata

def attributes():
    modules = {name: module for name, module in sys.modules.items() if name.split(".")[0] == "torch"}
    owners = {name: module for name, module in modules.items() if isinstance(module, type(sys))}
    for name, module in list(owners.items()):
        if name.startswith("torch.utils.data"):
            owners |= {f"{name}.{key}": value for key, value in vars(module).items() if isinstance(value, type)}
    found = {(name, key): value for name, owner in owners.items() for key, value in vars(owner).items()}
    for base in (torch.utils.data.IterDataPipe, torch.utils.data.MapDataPipe):
        found |= {("form", base.__name__, name): form for name, form in base.functions.items()}
    # Ours take these two names, because torch's `routed_decode` unpickles data and its `groupby` gives wrong keys.
    for name in "routed_decode", "groupby":
        found.pop(("form", "IterDataPipe", name), None)
    return set(owners), found

# torch loads some of these itself, which would hide that we do.
for name in [name for name in sys.modules if name.split(".")[0] in sys.argv[2:]]:
    del sys.modules[name]
(owners, before), rng = attributes(), torch.get_rng_state()
__import__(sys.argv[1])
_, after = attributes()
added = [key for key in after.keys() - before.keys() if key[0] in owners and not isinstance(after[key], type(sys))]
print(json.dumps({
    "loaded": sorted({name.split(".")[0] for name in sys.modules} & set(sys.argv[2:])),
    "patched": added + [key for key, value in before.items() if key not in after or after[key] is not value],
    "started": threading.active_count() - 1 + len(multiprocessing.active_children()),
    "drew": not torch.equal(rng, torch.get_rng_state()),
}))
"""


@pytest.mark.parametrize("package", ["torchdata.datapipes", "torchdata.dataloader2"])
def test_importing_has_no_effects(package):
    effects = json.loads(python("-c", PROBE, package, *LOADED_ON_USE).stdout)
    assert effects == {"loaded": [], "patched": [], "started": 0, "drew": False}


@pytest.mark.parametrize(("version", "refused"), [("0.9.0+cpu", True), ("0.6.1", True), ("0.10.0", False)])
def test_files_of_an_old_torchdata_are_refused(tmp_path, version, refused):
    shutil.copytree(PACKAGE, tmp_path / "torchdata" / "datapipes")
    (tmp_path / "torchdata" / "__init__.py").write_text("")
    (tmp_path / "torchdata" / "version.py").write_text(f"__version__ = {version!r}")
    result = python("-c", "import torchdata.datapipes", path=[tmp_path], cwd=tmp_path, check=not refused)
    if refused:
        error = result.stderr.splitlines()[-1]
        assert error.startswith("ImportError") and version in error
        assert "pip uninstall -y torchdata torchdata-datapipes" in error


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_a_family_imports_only_itself_and_shared_modules():
    crossings = []
    for path in set(PACKAGE.rglob("*.py")) - {
        PACKAGE / name for name in ("__init__.py", "__main__.py", "iter/__init__.py")
    }:
        own = ".".join(path.parent.relative_to(ROOT).parts) + "."
        for name in imported_by(path):
            is_pipe = name.startswith(("torchdata.datapipes.iter", "torchdata.datapipes.map"))
            if name.startswith(BUILT_ON.get(path.parent.name, ())):
                continue
            if name.startswith("torchdata.dataloader2") or (is_pipe and (path.parent == PACKAGE or own not in name)):
                crossings.append((path.name, name))
    assert crossings == []


@pytest.mark.parametrize("family", ["tar"])
def test_all_that_a_family_exports_can_be_unpickled(family):
    module = getattr(datapipes.iter, family)
    # Those that pickle under the public module's name must be found there.
    published = {name for name in module.__all__ if getattr(module, name).__module__ == datapipes.iter.__name__}
    assert published
    assert published <= set(vars(datapipes.iter))
