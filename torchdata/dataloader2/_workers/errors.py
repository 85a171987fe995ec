"""Carries an exception from one process to another."""

import pickle
import traceback
from typing import Any, NamedTuple

from torchdata.dataloader2._run.messages import reword
from torchdata.dataloader2.graph.serialization import dumps


class RemoteError(NamedTuple):
    """An exception in parts, each pickled by itself: any of them may fail to pickle or to load."""

    text: str
    whole: bytes | None
    cls: bytes | None
    args: list[tuple[bytes | None, str]]
    attributes: dict[str, bytes | None]

    @classmethod
    def of(cls, error: Exception, where: str) -> "RemoteError":
        if isinstance(error, Forwarded):
            return error.remote
        trace = "".join(traceback.format_exception(error))
        return cls(
            f"Caught {type(error).__name__} in {where}.\nOriginal {trace}",
            _dumped(error),
            _dumped(type(error)),
            [(_dumped(argument), _described(argument)) for argument in error.args],
            {name: _dumped(value) for name, value in vars(error).items()},
        )

    def rebuild(self) -> Exception:
        """An exception of the original type if that can be had, whose message holds the original traceback."""
        cls, error = _loaded(self.cls), _loaded(self.whole)
        if type(error) is not cls:
            try:
                # Its constructor may take anything, so it is not called.
                error = cls.__new__(cls)
                error.args = tuple(_loaded(dumped, description) for dumped, description in self.args)
                vars(error).update({name: _loaded(dumped) for name, dumped in self.attributes.items()})
                str(error)
            except Exception:
                error = None
        # Raised from an iterator, a StopIteration would pass for the end of the epoch.
        if not isinstance(error, Exception) or isinstance(error, StopIteration):
            return RuntimeError(self.text)
        reword(error, lambda _: self.text)
        return error


class Forwarded(Exception):
    """The dispatcher's error, on its way through a worker."""

    def __init__(self, remote: RemoteError) -> None:
        super().__init__(remote.text)
        self.remote = remote


def _dumped(value: Any) -> bytes | None:
    try:
        return dumps(value)
    except Exception:
        return None


def _loaded(dumped: bytes | None, default: Any = None) -> Any:
    try:
        return default if dumped is None else pickle.loads(dumped)
    except Exception:
        return default


def _described(value: Any) -> str:
    return value if isinstance(value, str) else object.__repr__(value)
