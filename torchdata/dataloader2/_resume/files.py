"""Notes how many items each file gave, so that a replay can count through finished files without fetching them."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torchdata.dataloader2._resume import RESTART_HINT
from torchdata.dataloader2._run.counting import Counter
from torchdata.datapipes._io.redaction import shown

Opener = Callable[[Iterator[Any]], Iterator[Any]]
# From (path, stream) pairs to one iterator for each.
Splitter = Callable[[Iterator[Any]], Iterator[Iterator[Any]]]

_END = object()


def shorter_file(name: Any = None) -> ValueError:
    name = name[0] if isinstance(name, (tuple, list)) and name else name
    return ValueError(
        f"The data has become shorter: {'a file' if name is None else f'the file {shown(str(name))}'} now ends "
        f"early or cannot be read, and the saved position needs its samples. Restore it. {RESTART_HINT}"
    )


class FileCounter:
    """Runs `split(open_all(names))`. `saved` and `open_count` say what the files gave in the run that is resumed."""

    def __init__(self, open_all: Opener, split: Splitter, saved: Sequence[int], open_count: int) -> None:
        self._open_all, self._split = open_all, split
        self._saved, self._open_count = saved, open_count
        # For each name so far, over all passes. A file that was skipped has 0.
        self.counts: list[int] = []
        self.given: Callable[[], int] = int

    def items(self, names: Iterator[Any]) -> Iterator[Any]:
        """The files' items, with a `Placeholder` for each item of a file that was finished."""
        counts, saved = self.counts, self._saved
        while len(counts) < len(saved):
            if (name := next(names, _END)) is _END:
                return
            file, self.given = _Deferred(name, saved[len(counts)], self._read_one), (given := Counter())
            try:
                yield from given.counted(file.placeholders())
            finally:
                self._finish(file.count)
        yield from self._live(names)

    def _read_one(self, name: Any) -> Iterator[Any]:
        for items in self._split(self._open_all(iter([name]))):
            yield from items

    def _finish(self, count: int, name: Any = None) -> None:
        if len(self.counts) == len(self._saved) and count < self._open_count:
            raise shorter_file(name)
        self.counts.append(count)
        self.given = int

    def _live(self, names: Iterator[Any]) -> Iterator[Any]:
        # The names since the last that could be opened. Then, for each open file, those before it and its own.
        tried: list[Any] = []
        waiting: deque[list[Any]] = deque()

        def noted() -> Iterator[Any]:
            for name in names:
                tried.append(name[0] if isinstance(name, tuple) and name else name)
                yield name

        def opened(pair: Any) -> Any:
            waiting.append(tried.copy())
            tried.clear()
            return pair

        for items in self._split(map(opened, self._open_all(noted()))):
            *skipped, name = waiting.popleft()
            for each in skipped:
                self._finish(0, each)
            self.given = given = Counter()
            try:
                yield from given.counted(items)
            except GeneratorExit:
                # A later pass may follow, as in `header(n).cycle()`, and must not count as the rest of this file.
                self.counts.append(given())
                self.given = int
                raise
            self._finish(given(), name)
        for each in tried:
            self._finish(0, each)


class _Deferred:
    """A finished file, which is read again only if one of its items is needed."""

    def __init__(self, name: Any, count: int, read: Callable[[Any], Iterator[Any]]) -> None:
        self.count = count
        self._name, self._read = name, read
        # The items whose placeholders exist, by index: None until they have been read.
        self.wanted: dict[int, Any] = {}
        self._items: Iterator[Any] | None = None
        self._next = self._issued = 0

    def placeholders(self) -> Iterator["Placeholder"]:
        for index in range(self.count):
            self.wanted[index], self._issued = None, index + 1
            yield Placeholder(self, index)

    def take(self, index: int) -> Any:
        if index >= self._next:
            # Once all are in a buffer, read them in one go, so that few files are open at a time.
            is_last_read = self._issued == self.count
            self._read_to(max(self.wanted.copy()) if is_last_read else index)
            if is_last_read:
                self._items = None
        return self.wanted[index]

    def _read_to(self, last: int) -> None:
        items = self._items = self._items or self._read(self._name)
        for index in range(self._next, last + 1):
            if (item := next(items, _END)) is _END:
                raise shorter_file(self._name)
            if index in self.wanted:
                self.wanted[index] = item
        self._next = last + 1


class Placeholder:
    """Stands for an item while it passes stages that do not look at it."""

    __slots__ = ("file", "index")

    def __init__(self, file: _Deferred, index: int) -> None:
        self.file, self.index = file, index

    def __del__(self) -> None:
        self.file.wanted.pop(self.index, None)


def resolved(items: Iterable[Any]) -> Iterator[Any]:
    """`items`, with each placeholder's item in its place."""
    for item in items:
        yield item.file.take(item.index) if type(item) is Placeholder else item
