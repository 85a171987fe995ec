import hashlib
from functools import partial

from support.cases.cache import path_in
from support.contract import Case
from torchdata.datapipes.iter import IterableWrapper

FILES = {"a": b"first", "b": b"second"}


def folder(request):
    path = request.getfixturevalue("tmp_path")
    for name, content in FILES.items():
        (path / name).write_bytes(content)
    return path


def saved_by(form):
    def build(request):
        pairs = IterableWrapper(list(FILES.items()))
        return getattr(pairs, form)("wb", partial(path_in, request.getfixturevalue("tmp_path")))

    return build


def checked(request):
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in FILES.items()}
    return IterableWrapper(list(FILES.items())).check_hash(digests)


CASES = [
    Case("iter.Saver", saved_by("save_to_disk"), length=2),
    Case("iter.HashChecker", checked, length=2),
]
