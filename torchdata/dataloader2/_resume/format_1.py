"""Compares a pipeline with the one in a state of format 1, which has a pickled graph and no outline."""

import io
import pathlib
import pickle
import sys
from typing import Any

from torch.utils.data import IterDataPipe

from torchdata.dataloader2._resume import outline
from torchdata.dataloader2._resume.values import checked_opcodes
from torchdata.datapipes._torch_traits import pipe_name
from torchdata.datapipes._traits import is_stock
from torchdata.datapipes.utils.topology import upstream_of

# The pipes of these modules only set their attributes when they are unpickled.
_PIPE_MODULES = ("torch.utils.data.datapipes.iter.", "torchdata.datapipes.")


def check_sizes(sizes: dict[int, tuple[str, int]], datapipe: Any) -> None:
    """`sizes` has the class and size of each source, by its place in the saved graph."""
    for place, (pipe, inputs) in enumerate(upstream_of(datapipe) if sizes else ()):
        name, size = sizes.get(place, ("", None))
        if name in (type(pipe).__name__, pipe_name(pipe)):
            outline.check_size(name, size, outline.size_of(pipe, is_listing=bool(inputs)))


def unrecorded_sources(saved: outline.Outline, datapipe: Any) -> list[str]:
    """The names of the sources of `datapipe` whose items the outline of a pickled graph does not show."""
    own = [pipe_name(pipe) for pipe, inputs in upstream_of(datapipe) if not inputs and not is_stock(pipe)]
    return list(dict.fromkeys(outline.unread_lists(saved) + own))


def outline_of(pickled: bytes) -> outline.Outline | None:
    """The outline of a pickled graph, without running its code or listing its files.

    None if a pipe that reads one of torch's or ours is itself neither, since only its code can tell what it does.
    """
    unpickler = _InertUnpickler(pickled)
    try:
        checked_opcodes(pickled)
        datapipe = unpickler.load()
        if not unpickler.pipes or len(upstream_of(datapipe)) != unpickler.pipes:
            return None
        return outline.Outliner(datapipe).outline(lists_files=False)
    except Exception:
        return None


class _Inert:
    """Stands for any function, class or object, and ignores whatever pickle does with one."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    __call__ = __setstate__ = __setitem__ = append = extend = add = __init__

    def __int__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return "inert"


class _InertUnpickler(pickle.Unpickler):
    """Makes built-in data, and stock pipes without calling their constructors. All else becomes `_Inert`."""

    def __init__(self, pickled: bytes) -> None:
        super().__init__(io.BytesIO(pickled))
        self.pipes = 0

    def find_class(self, module: str, name: str) -> Any:
        found = getattr(sys.modules.get(module), "__dict__", {}).get(name)
        if found is range:
            return range
        if found is pathlib.PosixPath:
            return lambda *parts: str(pathlib.PurePosixPath(*parts))
        members: dict[str, Any] = {}
        if isinstance(found, type) and IterDataPipe in found.__mro__ and found.__module__.startswith(_PIPE_MODULES):
            members["__new__"] = lambda *_: self._empty(found)
        # A new class each time, because a pickle can set the attributes of whatever it is given.
        return type("StandIn", (_Inert,), members)

    def _empty(self, cls: type) -> Any:
        self.pipes += 1
        return object.__new__(cls)
