"""The stored format of a disk cache, which `docs/pipes/cache.md` describes. Later releases must read it.

An entry is named by a path, its key. It is the file at the key, or the files that `KEY.torchdata_list` names.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

from torchdata.datapipes._io.digests import Digests
from torchdata.datapipes._io.redaction import shown_key
from torchdata.datapipes._io.writing import Draft, is_draft, write_data
from torchdata.datapipes.iter.cache.locking import locked
from torchdata.datapipes.iter.cache.origins import record

_LIST = ".torchdata_list"
_LOCK = ".torchdata_lock"
_DRAFTS = ".torchdata_drafts"
# torchdata 0.9.0 keeps such a file beside an entry until it has finished writing it.
_PROMISE = re.compile(r"(?s)(.*)\.promise\.[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Entries:
    """Finds and fills the entries of a cache, for one pass."""

    def __init__(self, digests: Digests | None, extra_check_fn: Callable[[str], bool] | None) -> None:
        self._digests = digests
        self._extra_check_fn = extra_check_fn
        self._promises_by_folder: dict[str, dict[str, list[str]]] = {}

    def find(self, key: str) -> list[str] | None:
        """The files of an entry, or None unless all are there and pass the checks. Takes no lock."""
        try:
            files = _read_paths(key + _LIST)
        except FileNotFoundError:
            files = [key]
        if not files or not all(map(os.path.isfile, files)):
            return None
        # A digest shows that a file is whole, but not that a list is.
        vouched_for = self._digests is not None and files == [key]
        if not vouched_for and any(map(os.path.exists, self._promises(key))):
            return None
        if self._digests is not None:
            for path in files:
                with open(path, "rb") as file:
                    if self._digests.fault(path, file):
                        return None
        if self._extra_check_fn is not None and os.path.exists(key) and not self._extra_check_fn(key):
            return None
        return files

    @contextmanager
    def filling(self, key: str, timeout: float) -> Iterator["Filling"]:
        """The sole right to write an entry. What the block does not publish is removed."""
        os.makedirs(os.path.dirname(key) or ".", exist_ok=True)
        with locked(key + _LOCK, timeout) as exclusive:
            if exclusive:
                _remove_abandoned_drafts(key)
            filling = Filling(key, self._digests, self._promises(key))
            try:
                yield filling
            finally:
                filling.close()

    def _promises(self, key: str) -> list[str]:
        folder, name = os.path.split(key)
        # One listing for each folder, not for each entry.
        if folder not in self._promises_by_folder:
            found = self._promises_by_folder[folder] = {}
            with suppress(PermissionError), os.scandir(folder or ".") as listing:
                for entry in listing:
                    if match := _PROMISE.fullmatch(entry.name):
                        found.setdefault(match[1], []).append(entry.path)
        return self._promises_by_folder[folder].get(name, [])


class Filling:
    """The files of one entry, held back as drafts until all are written."""

    def __init__(self, key: str, digests: Digests | None, promises: list[str]) -> None:
        self._key = key
        self._digests = digests
        self._promises = promises
        self._drafts: dict[str, Draft] = {}
        self._journal: IO[bytes] | None = None

    def add(self, path: str, data: Any, mode: str, origin: bytes) -> None:
        if path in self._drafts:
            raise ValueError(
                f"end_caching writes {shown_key(path)} more than once, which would lose data. "
                "Give each file a path of its own with `filepath_fn`."
            )
        draft = self._write(path, data, mode)
        record(draft.path, origin)
        if self._digests is not None:
            with open(draft.path, "rb") as file:
                self._digests.check(path, file)

    def publish(self, *, complete: bool) -> list[str]:
        """Give the files their names and return them. Only a complete entry with a file in it is found later."""
        key = os.path.abspath(self._key)
        files = [self._key if os.path.abspath(path) == key else path for path in self._drafts]
        if complete and files and files != [self._key]:
            self._write(self._key + _LIST, map(_line, files), "wb")
        elif not complete and self._key in files:
            # Its mere presence would pass for the whole entry, so it is listed with a file that is not there.
            self._write(self._key + _LIST, map(_line, [*files, self._key + ".incomplete"]), "wb")
        # The file at the key goes last, after the list, because alone it passes for the whole entry.
        for path in sorted(self._drafts, key=lambda path: os.path.abspath(path) == key):
            self._drafts[path].publish()
        if complete and files:
            _remove([*self._promises, self._key + _LIST] if files == [self._key] else self._promises)
        return files

    def close(self) -> None:
        for draft in self._drafts.values():
            draft.discard()
        if self._journal is not None:
            self._journal.close()
            _remove([self._key + _DRAFTS])

    def _write(self, path: str, data: Any, mode: str) -> Draft:
        if self._journal is None:
            self._journal = open(self._key + _DRAFTS, "ab", buffering=0)  # noqa: SIM115
        draft = self._drafts[path] = Draft(path)
        self._journal.write(_line(draft.path))
        with open(draft.path, mode) as file:
            write_data(file, data, mode, path)
            file.flush()
            # Otherwise a power cut could keep the rename and lose the data.
            os.fsync(file.fileno())
        return draft


def _remove_abandoned_drafts(key: str) -> None:
    with suppress(FileNotFoundError):
        _remove([*filter(is_draft, _read_paths(key + _DRAFTS)), key + _DRAFTS])


def _remove(paths: Iterable[str]) -> None:
    for path in paths:
        with suppress(FileNotFoundError):
            os.unlink(path)


def _line(path: str) -> bytes:
    plain = not path.startswith('"') and "\n" not in path and "\r" not in path
    return os.fsencode(path if plain else json.dumps(path)) + b"\n"


def _read_paths(list_path: str) -> list[str]:
    with open(list_path, "rb") as file:
        lines = map(os.fsdecode, file.read().splitlines())
    try:
        return [json.loads(line) if line.startswith('"') else line for line in lines if line]
    except ValueError:
        return []
