"""A loader's graph as it was built, before any reading service has touched it."""

import functools
import pickle
import sys
import zlib
from typing import Any

from torchdata.dataloader2._length import loader_length
from torchdata.dataloader2._resume.outline import Outliner
from torchdata.dataloader2._resume.records import Outline
from torchdata.dataloader2._resume.seeking import named_seekables, seeking_source
from torchdata.dataloader2.graph.serialization import Snapshot, unwrap
from torchdata.dataloader2.graph.utils import is_pipe
from torchdata.datapipes.iter.seeking.source import Seekable
from torchdata.datapipes.utils.topology import upstream_of


def check_depth(datapipe: Any) -> None:
    """Raise for a pipeline that Python could not copy or run. Each stage takes up to three of its frames."""
    depths: dict[int, int] = {}
    for pipe, inputs in upstream_of(datapipe) if is_pipe(datapipe) else ():
        depths[id(pipe)] = 1 + max((depths.get(id(each), 0) for each in inputs), default=0)
    if (depth := depths.get(id(datapipe), 0)) > (limit := (sys.getrecursionlimit() - 100) // 3):
        raise ValueError(
            f"This pipeline is {depth} stages deep, and Python's recursion limit allows {limit}. Merge neighbouring "
            f"maps into one function, or call `sys.setrecursionlimit({3 * depth + 100})` first."
        )


class Blueprint:
    """Answers the questions that need no running graph. Each answer is worked out at most once an epoch."""

    def __init__(self, datapipe: Any, is_saved: bool, pickled: bytes | None = None) -> None:
        self._snapshot = Snapshot(datapipe)
        self._pickled: bytes | str | None = None
        try:
            # Now, because closures may change as the graph runs.
            self._pickled = pickled or self.portable() if is_saved else None
        except Exception as error:
            self._pickled = str(error)
        self.is_left_out = not is_saved
        # A copy that is never run.
        self.graph = self._snapshot.copy()
        self._length: int | None = None

    @classmethod
    def from_state(cls, pickled: bytes | None) -> "Blueprint":
        """The graph that a state holds. Unpickling it runs code."""
        if pickled is None:
            raise ValueError(
                "This state holds no pipeline, and this loader has none. Build the pipeline, make a DataLoader2 of it, "
                "and call `load_state_dict`; or pass `save_graph=True` to the loader that saves the state."
            )
        try:
            datapipe = unwrap(pickle.loads(pickled))
        except Exception as error:
            raise ValueError(
                f"The graph in this state cannot be unpickled: {error!r}. The functions and classes that it uses must "
                f"be importable under the names they had; or build the pipeline, and load the state into a loader of "
                f"it. If they are, the state is damaged, beyond what `restart_epoch=True` can use."
            ) from error
        return cls(datapipe, True, pickled)

    def copy(self) -> Any:
        return self._snapshot.copy()

    def portable(self) -> bytes:
        return self._snapshot.portable()

    def pickled(self) -> bytes | None:
        """The graph for a state, or None if states leave it out."""
        if isinstance(self._pickled, str):
            raise TypeError(
                f"With `save_graph=True` a state holds the pickled graph, and a lambda or local function in it refers "
                f"to something that cannot be pickled: {self._pickled}. Leave `save_graph=False`, or define that "
                f"function at the top of a module."
            )
        return self._pickled

    @functools.cached_property
    def crc(self) -> int:
        return zlib.crc32(self.pickled() or b"")

    @functools.cached_property
    def source(self) -> tuple[str, Seekable[Any] | None]:
        """The name of the source's plan, and the source, if the whole graph seeks."""
        source = seeking_source(self.graph) if is_pipe(self.graph) else None
        pipes = [] if source is None else [pipe for pipe, _ in upstream_of(source)]
        return next(reversed(named_seekables(pipes)), ""), source

    @functools.cached_property
    def _outliner(self) -> Outliner:
        return Outliner(self.graph)

    def outline(self, lists_files: bool = False) -> Outline:
        return self._outliner.outline(lists_files)

    def length(self, service: Any) -> int:
        if not is_pipe(self.graph):
            raise TypeError("The length of this DataLoader2 is unknown: it has no DataPipe.")
        if self._length is None:
            self._length = loader_length(self.graph, service)
        return self._length

    def forget_length(self) -> None:
        """The data or the service may have changed."""
        self._length = None
