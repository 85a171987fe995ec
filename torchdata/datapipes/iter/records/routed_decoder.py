"""`RoutedDecoder`, which decodes files one by one."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import IterDataPipe, functional_datapipe

from torchdata.datapipes._io.pairs import is_pair, type_names
from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes.iter.records.handlers import Handler, basichandlers, extension_extract_fn, imagehandler
from torchdata.datapipes.utils.arguments import check_callable
from torchdata.datapipes.utils.lengths import SameLength
from torchdata.datapipes.utils.streams import whole_content


def _add_place(error: Exception, place: str) -> None:
    """Edits the message, because a handler's error may be of any type, and its catchers need that type."""
    if isinstance(error, UnicodeDecodeError):
        error.reason += f" {place}"
    elif error.args and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]} {place}", *error.args[1:])
    else:
        error.args = (*error.args, place)


class _Decoder:
    """The `decoder` of a `RoutedDecoder`, with the attributes and methods of the one in torch."""

    def __init__(self, key_fn: Callable[[str], str]) -> None:
        check_callable("RoutedDecoder", "key_fn", key_fn)
        self.key_fn = key_fn
        self.handlers: list[Handler] = []

    def add_handler(self, *handler: Handler) -> None:
        for each in handler:
            check_callable("RoutedDecoder", "handler", each)
        self.handlers[:0] = handler

    def decode1(self, key: str, data: Any) -> Any:
        if hasattr(data, "read"):
            data = whole_content(data)
        elif data is None or (isinstance(data, (bytes, str)) and not data):
            return data
        return next((value for handler in self.handlers if (value := handler(key, data)) is not None), data)

    def value_of(self, path: str, data: Any) -> Any:
        # A sample's own fields, such as `__key__`, are text.
        is_field = isinstance(data, bytes) and str(path).startswith("_")
        return data.decode() if is_field else self.decode1(self.key_fn(path), data)

    def decode(self, data: Any) -> dict[str, Any]:
        """The values of one `(path, data)` tuple, or of a list of them, by path."""
        return {path: self.value_of(path, part) for path, part in ([data] if isinstance(data, tuple) else data or ())}

    __call__ = decode


# Before 2.16, torch gives this name to a deprecated pipe of its own, whose default handlers unpickle files of the data
# set and clip 16-bit images.
IterDataPipe.functions.pop("routed_decode", None)


@functional_datapipe("routed_decode")
class RoutedDecoder(SameLength[tuple[str, Any]]):
    """Yields `(path, value)` for each `(path, stream or bytes)`, decoded by the first handler that takes it.

    >>> files = IterableWrapper([("0.cls", b"7"), ("0.json", b'{"a": 1}'), ("0.bin", b"raw")])
    >>> list(RoutedDecoder(files))
    [('0.cls', 7), ('0.json', {'a': 1}), ('0.bin', b'raw')]

    A handler is called as `handler(key_fn(path), data)` and returns None to pass; data that none takes stays bytes.
    The default handlers are `basichandlers` and `imagehandler("torch")`.
    """

    input_name = "datapipe"

    def __init__(
        self,
        datapipe: Iterable[tuple[str, Any]],
        *handlers: Handler,
        key_fn: Callable[[str], str] = extension_extract_fn,
    ) -> None:
        self.datapipe = datapipe
        self.decoder = _Decoder(key_fn)
        self.add_handler(*handlers or (basichandlers, imagehandler("torch")))

    def add_handler(self, *handler: Handler) -> None:
        """Add handlers, which are tried before the present ones."""
        self.decoder.add_handler(*handler)

    def process_items(self, items: Iterable[Any]) -> Iterator[tuple[str, Any]]:
        for item in items:
            if not is_pair(item):
                raise TypeError(f"RoutedDecoder takes (path, stream or bytes) pairs, but got {type_names(item)}.")
            path, data = item
            try:
                value = self.decoder.value_of(path, data)
            except Exception as error:
                _add_place(error, f"(while decoding {shown(path)})")
                raise
            yield path, value


# Checkpoints of release 0.1.0 hold the class under this name.
_RoutedDecoder = RoutedDecoder
