"""Pickles items for a link. Small ones become bytes; large buffers go through shared memory, copied once."""

import copyreg
import pickle
from typing import Any

import numpy
import torch

from torchdata.dataloader2._workers import arena
from torchdata.dataloader2.graph.references import slot_descriptors
from torchdata.dataloader2.graph.serialization import dumps
from torchdata.datapipes.utils import StreamWrapper

# Below this, a copy through the socket is cheaper than a block of shared memory.
_LARGE_BYTES = 32 * 1024


class Packed:
    """A large item: its pickle, then the buffers left out of that. Each is a `Span`, or the bytes themselves."""

    __slots__ = ("parts", "size")

    def __init__(self, parts: list[Any], size: int) -> None:
        self.parts, self.size = parts, size

    def __reduce__(self) -> tuple[Any, ...]:
        return Packed, (self.parts, self.size)

    def __len__(self) -> int:
        return self.size


Entry = bytes | Packed


class _Sink(list[Any]):
    write = list.append


class _Reducers(dict[type, Any]):
    def __missing__(self, cls: type) -> Any:
        if not issubclass(cls, torch.Tensor):
            raise KeyError(cls)
        return _reduce_tensor


class Encoder:
    """Encodes each item when it is yielded, since the pipeline may change it afterwards."""

    def __init__(self, memory: arena.Writer) -> None:
        self._memory = memory
        self._chunks = _Sink()
        self._buffers: list[memoryview] = []
        self._pickler = self._new_pickler()

    def _new_pickler(self) -> pickle.Pickler:
        pickler = pickle.Pickler(self._chunks, 5, buffer_callback=self._keep_inline)
        pickler.dispatch_table = _Reducers({**copyreg.dispatch_table, **_REDUCERS})
        return pickler

    def _keep_inline(self, buffer: pickle.PickleBuffer) -> bool:
        raw = buffer.raw()
        if len(raw) >= _LARGE_BYTES:
            self._buffers.append(raw)
        return len(raw) < _LARGE_BYTES

    def encode(self, item: Any) -> Entry:
        chunks = self._chunks
        try:
            self._pickler.dump(item)
            self._pickler.clear_memo()
        except Exception:
            chunks.clear()
            self._buffers.clear()
            # The library that defines the item may have registered a way to pickle it since.
            self._pickler = self._new_pickler()
            chunks.append(_dumped_by_value(item))
        if len(chunks) == 1 and len(chunks[0]) < _LARGE_BYTES and not self._buffers:
            return chunks.pop()
        groups = [[memoryview(chunk).cast("B") for chunk in chunks], *([buffer] for buffer in self._buffers)]
        chunks.clear()
        self._buffers.clear()
        sizes = [sum(map(len, group)) for group in groups]
        parts = [
            (size >= _LARGE_BYTES and self._memory.write(group, size)) or bytearray().join(group)
            for group, size in zip(groups, sizes, strict=True)
        ]
        return Packed(parts, sum(sizes))

    def discard(self, entry: Entry) -> None:
        """Take back the memory of an entry that will not be sent."""
        if isinstance(entry, Packed):
            self._memory.free([part.offset for part in entry.parts if isinstance(part, arena.Span)])


def _dumped_by_value(item: Any) -> bytes:
    try:
        return dumps(item)
    except Exception as error:
        raise TypeError(
            f"Cannot pickle an item ({type(item).__name__}) to send it to another process: {error}. Read or decode it "
            f"in an earlier stage, so that it holds no open file, lock or generator."
        ) from error


def adopt(entries: list[Entry], memory: arena.Reader) -> None:
    """Lease the entries' blocks on arrival, so that dropping an entry frees them."""
    for entry in entries:
        if type(entry) is Packed:
            entry.parts = [memory.lease(part) if isinstance(part, arena.Span) else part for part in entry.parts]


def decode(entry: Entry) -> Any:
    if isinstance(entry, bytes):
        return pickle.loads(entry)
    parts, entry.parts = entry.parts, []
    return pickle.loads(parts[0], buffers=parts[1:])


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    """torch's own way goes through `torch.save`, copies twice, and sends all of a view's storage."""
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper or tensor.device.type != "cpu" or tensor.layout is not torch.strided or tensor.is_nested:
        return tensor.__reduce_ex__(5)
    is_plain = type(tensor) is torch.Tensor and not (vars(tensor) or tensor.requires_grad or tensor.is_quantized)
    if not (is_plain and tensor.numel()):
        return _compact(tensor).__reduce_ex__(5)
    tensor = tensor.resolve_conj().resolve_neg()
    order = None
    if not tensor.is_contiguous():
        # Keeps layouts such as channels-last.
        order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        tensor = tensor.permute(order).contiguous()
    raw = tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
    return _rebuild_tensor, (pickle.PickleBuffer(raw.data), tensor.dtype, tuple(tensor.shape), order)


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or if it is a view of a larger storage, a twin with a storage of its own."""
    if tensor.untyped_storage().nbytes() <= tensor.numel() * tensor.element_size() or slot_descriptors(tensor):
        return tensor
    data = torch.Tensor.as_subclass(tensor, torch.Tensor).detach().clone()
    twin = data.as_subclass(type(tensor)).requires_grad_(tensor.requires_grad)
    vars(twin).update(vars(tensor))
    return twin


def _rebuild_tensor(buffer: Any, dtype: torch.dtype, shape: tuple[int, ...], order: list[int] | None) -> torch.Tensor:
    tensor = torch.frombuffer(buffer, dtype=dtype).view(shape)
    if isinstance(buffer, bytearray):
        # An ordinary tensor: aligned, and free to be resized.
        tensor = tensor.clone()
    return tensor if order is None else tensor.permute(sorted(range(len(order)), key=order.__getitem__))


def _reduce_array(array: numpy.ndarray[Any, Any]) -> Any:
    """Arrays arrive writable, also those that Pillow makes."""
    return (array if array.flags.writeable else array.copy("K")).__reduce_ex__(5)


def _reduce_stream(stream: StreamWrapper) -> Any:
    """torch's own way leaves a wrapper on which only `read` and `close` work."""
    return StreamWrapper, (stream.file_obj, None, stream.name)


_REDUCERS: dict[type, Any] = {torch.Tensor: _reduce_tensor, numpy.ndarray: _reduce_array, StreamWrapper: _reduce_stream}
