"""A loader's graph as it was built, before any reading service has touched it."""

import functools
import pickle
import zlib
from typing import Any

from torchdata.dataloader2._length import loader_length
from torchdata.dataloader2._resume.sizes import Sizes, check_sizes, source_sizes
from torchdata.dataloader2.graph.serialization import Snapshot, unwrap
from torchdata.dataloader2.graph.utils import is_pipe


class Blueprint:
    """Answers the questions that need no running graph. Each answer is worked out at most once an epoch."""

    def __init__(self, datapipe: Any, pickled: bytes | None = None) -> None:
        self._snapshot = Snapshot(datapipe)
        self._pickled: bytes | str
        try:
            # Now, because closures may change as the graph runs.
            self._pickled = pickled or self._snapshot.portable()
        except Exception as error:
            self._pickled = str(error)
        self._unused = self._snapshot.copy()
        self._length: int | None = None
        self._sizes: Sizes | None = None

    @classmethod
    def load(cls, pickled: bytes) -> "Blueprint":
        try:
            datapipe = unwrap(pickle.loads(pickled))
        except Exception as error:
            raise ValueError(
                f"The graph in this state cannot be unpickled: {error!r}. The functions and classes that it uses must "
                f"be importable under the names they had. If they are, the state is damaged, beyond what "
                f"`restart_epoch=True` can use."
            ) from error
        return cls(datapipe, pickled)

    def copy(self) -> Any:
        return self._snapshot.copy()

    def pickled(self) -> bytes:
        if isinstance(self._pickled, str):
            raise TypeError(
                f"A state holds the pickled graph, and a lambda or local function in it refers to something that "
                f"cannot be pickled: {self._pickled}. Define that function at the top of a module."
            )
        return self._pickled

    @functools.cached_property
    def crc(self) -> int:
        return zlib.crc32(self.pickled())

    def length(self, service: Any) -> int:
        if not is_pipe(self._unused):
            raise TypeError("The length of this DataLoader2 is unknown: it has no DataPipe.")
        if self._length is None:
            self._length = loader_length(self._unused, service)
        return self._length

    def sizes(self) -> Sizes:
        if self._sizes is None:
            self._sizes = source_sizes(self._unused) if is_pipe(self._unused) else {}
        return self._sizes

    def check_sizes(self, saved: Sizes) -> None:
        check_sizes(saved, self._unused)

    def forget_sizes(self) -> None:
        """At a new epoch: the data may have changed."""
        self._length = self._sizes = None
