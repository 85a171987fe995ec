"""Loads a stream of pairs into a map-style pipe."""

import warnings
from collections.abc import Callable, Sized
from contextlib import suppress
from typing import Any

from torch.utils.data import IterDataPipe

from torchdata.datapipes._base import MapPipe
from torchdata.datapipes._io.redaction import shown_key
from torchdata.datapipes.utils.arguments import check_callable
from torchdata.datapipes.utils.lengths import refuse_if_exact_only

_REMEDY = "to_map_datapipe needs `(key, value)` pairs; give a `key_value_fn` that makes them."


class IterToMapConverter(MapPipe[Any]):
    """Look up the `(key, value)` pairs of an iterable pipe by key (`to_map_datapipe`).

    >>> IterableWrapper([("a", 1), ("b", 2)]).to_map_datapipe()["b"]
    2

    `key_value_fn` turns an item into a pair. The first lookup loads the whole source into memory. A repeated key is
    a ValueError, and a missing key is an IndexError.
    """

    _run_state = ("_map",)
    _map: dict[Any, Any] | None = None

    def __init__(self, datapipe: IterDataPipe, key_value_fn: Callable[[Any], Any] | None = None) -> None:
        if not isinstance(datapipe, IterDataPipe):
            raise TypeError(f"IterToMapConverter can only apply on IterDataPipe, but got {type(datapipe).__name__}.")
        check_callable("IterToMapConverter", "key_value_fn", key_value_fn, optional=True)
        self.datapipe = datapipe
        self.key_value_fn = key_value_fn

    def _pair(self, item: Any) -> Any:
        pair = item if self.key_value_fn is None else self.key_value_fn(item)
        if not isinstance(pair, Sized):
            raise TypeError(f"Cannot convert dictionary update element of type {type(pair).__name__}: {_REMEDY}")
        if len(pair) != 2:
            raise ValueError(f"A dictionary update sequence element has length {len(pair)}: {_REMEDY}")
        return pair

    def _read(self) -> dict[Any, Any]:
        values = {}
        for item in self.datapipe:
            key, value = self._pair(item)
            if key in values:
                raise ValueError(
                    f"Found duplicate key {shown_key(key)!r} in to_map_datapipe, which would lose a value. Make the "
                    "keys unique with `key_value_fn`, or keep the last of each with `SequenceWrapper(dict(pairs))`."
                )
            values[key] = value
        return values

    def _loaded(self) -> dict[Any, Any]:
        if self._map is None:
            try:
                self._map = self._read()
            except (LookupError, StopIteration) as error:
                # Callers would take these for a missing key or for the end of the data.
                raise RuntimeError(f"to_map_datapipe could not load its source: {error!r}") from error
        return self._map

    def __getitem__(self, index: Any) -> Any:
        try:
            return self._loaded()[index]
        except KeyError:
            key = shown_key(index)
            raise IndexError(f"Index {key!r} is invalid for IterToMapConverter: no item has that key.") from None

    def __len__(self) -> int:
        if self._map is None:
            with suppress(TypeError, NotImplementedError):
                return len(self.datapipe)
            refuse_if_exact_only("to_map_datapipe() has to load its source, which has no length, to find its own.")
            warnings.warn(
                "Data from prior DataPipe is being loaded to find the length of to_map_datapipe(). "
                "Put `set_length` before it to avoid that.",
                stacklevel=2,
            )
        return len(self._loaded())


# The decorator would register it on MapDataPipe.
IterDataPipe.register_datapipe_as_function("to_map_datapipe", IterToMapConverter)
