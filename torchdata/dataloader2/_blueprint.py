"""A loader's graph as it was built, before any reading service has touched it."""

import functools
import pickle
import warnings
import zlib
from contextlib import suppress
from typing import Any

from torchdata.dataloader2._length import loader_length
from torchdata.dataloader2._resume import format_1, outline
from torchdata.dataloader2._resume.shortcuts import seeks
from torchdata.dataloader2._resume.state import RUNNING, Checkpoint
from torchdata.dataloader2.graph.serialization import Snapshot, unwrap
from torchdata.dataloader2.graph.utils import is_pipe


class Blueprint:
    """Answers the questions that need no running graph. Each answer is worked out at most once an epoch."""

    def __init__(self, datapipe: Any, is_saved: bool, pickled: bytes | None = None) -> None:
        self._snapshot = Snapshot(datapipe)
        self._pickled: bytes | str | None = None
        try:
            # Now, because closures may change as the graph runs.
            self._pickled = pickled or self._snapshot.portable() if is_saved else None
        except Exception as error:
            self._pickled = str(error)
        # A copy that is never run.
        self.graph = self._snapshot.copy()
        self._length: int | None = None

    def copy(self) -> Any:
        return self._snapshot.copy()

    def pickled(self) -> bytes | None:
        """The graph for a state, or None if states leave it out."""
        if isinstance(self._pickled, str):
            raise TypeError(
                f"A state holds the pickled graph, and a lambda or local function in it refers to something that "
                f"cannot be pickled: {self._pickled}. Make the loader with `save_graph=False`, or define that function "
                f"at the top of a module."
            )
        return self._pickled

    @functools.cached_property
    def crc(self) -> int:
        return zlib.crc32(self.pickled() or b"")

    @functools.cached_property
    def seeks(self) -> bool:
        return seeks(self.graph)

    @functools.cached_property
    def _outliner(self) -> outline.Outliner:
        return outline.Outliner(self.graph)

    def outline(self) -> outline.Outline:
        return self._outliner.outline()

    def length(self, service: Any) -> int:
        if not is_pipe(self.graph):
            raise TypeError("The length of this DataLoader2 is unknown: it has no DataPipe.")
        if self._length is None:
            self._length = loader_length(self.graph, service)
        return self._length

    def forget_length(self) -> None:
        """At a new epoch: the data may have changed."""
        self._length = None

    def for_checkpoint(self, checkpoint: Checkpoint) -> "Blueprint":
        """The graph that goes on from `checkpoint`: the saved one if this loader saves graphs, or else this one."""
        has_position = checkpoint.status == RUNNING and not (checkpoint.is_left and not checkpoint.position.items)
        if self._pickled is not None and checkpoint.datapipe is not None:
            saved = self._saved(checkpoint.datapipe)
            format_1.check_sizes(checkpoint.sizes, saved.graph)
            if has_position and checkpoint.outline:
                outline.check_data(checkpoint.outline, saved.outline())
            return saved
        if self.graph is None:
            raise ValueError(
                "This state is to be applied to the loader's own pipeline (`save_graph=False`), and the loader has "
                "none. Build the pipeline, make a DataLoader2 of it, and call `load_state_dict`."
            )
        if has_position and checkpoint.outline is not None:
            outline.check_order(checkpoint.outline, self.outline())
        elif has_position:
            self._check_format_1(checkpoint)
        return self

    def _check_format_1(self, checkpoint: Checkpoint) -> None:
        own = None
        with suppress(Exception):
            # Through a pickle too, so that both outlines leave out the same things.
            own = format_1.outline_of(self._snapshot.portable())
        if own is not None and (saved := format_1.outline_of(checkpoint.datapipe or b"")) is not None:
            outline.check_order(saved, own)
            if sources := format_1.unrecorded_sources(saved, self.graph):
                warnings.warn(
                    f"This state is of format 1, which does not record the items of {' or '.join(sources)}. If they "
                    "have changed since it was saved, the rest of this epoch misses or repeats some: pass "
                    "`restart_epoch=True`.",
                    stacklevel=4,
                )
        else:
            warnings.warn(
                "This state is of format 1, and what fixed its order cannot be told without running the code of its "
                "pipes. Until this epoch is over, keep the list of files, the sharding, the shuffles and the batch "
                "size as they were.",
                stacklevel=4,
            )
        format_1.check_sizes(checkpoint.sizes, self.graph)

    def _saved(self, pickled: bytes) -> "Blueprint":
        try:
            datapipe = unwrap(pickle.loads(pickled))
        except Exception as error:
            raise ValueError(
                f"The graph in this state cannot be unpickled: {error!r}. The functions and classes that it uses must "
                f"be importable under the names they had; to go on with the loader's own pipeline, make the loader "
                f"with `save_graph=False`. If they are, the state is damaged, beyond what `restart_epoch=True` can use."
            ) from error
        saved = Blueprint(datapipe, True, pickled)
        is_comparable = self.graph is not None and pickled != self._pickled
        if is_comparable and (difference := outline.first_difference(saved.graph, self.graph)):
            warnings.warn(
                f"The pipeline in the state replaces this loader's own, and differs from it: {difference}. To apply "
                f"the saved position to your own pipeline, make the loader with `save_graph=False`.",
                stacklevel=4,
            )
        return saved
