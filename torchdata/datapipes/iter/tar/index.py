"""Fast path: remembers where the members of local shards are, so that later passes read no headers."""

import sys
import time
from array import array
from collections.abc import Iterator
from typing import Any

from torchdata.datapipes.iter.tar.runs import Run, read_run
from torchdata.datapipes.iter.tar.shard import _TarShard

MAX_BYTES = 64 << 20
# A pass that stops early has read at most this many headers in vain.
RUN_MEMBERS = 64
# File times are coarse: a shard written this recently could be written again and keep its time.
SETTLE_SECONDS = 2
# The tuples and dictionary entries around a run, or around a shard's runs.
_OVERHEAD_BYTES = 512

# A run with its names joined and its numbers in arrays.
_Packed = tuple[Any, ...]


def _pack(run: Run) -> tuple[_Packed, int]:
    """The run in a compact form, and the bytes that this takes."""
    columns = "\0".join(run.stems), "\0".join(run.extensions), array("q", run.offsets), array("q", run.sizes)
    size = _OVERHEAD_BYTES + sum(map(sys.getsizeof, (*columns, run.warning, *run.defaults.values())))
    return (run.end, run.defaults, *columns, run.sparse, run.warning), size + (
        128 * len(run.sparse[1]) if run.sparse else 0
    )


def _unpack(packed: _Packed) -> Run:
    end, defaults, stems, extensions, offsets, *rest = packed
    if not offsets:
        return Run(end, defaults, (), (), offsets, *rest)
    return Run(end, defaults, stems.split("\0"), extensions.split("\0"), offsets, *rest)


class _Known:
    """The runs of one version of one shard, by the offset of their first header."""

    def __init__(self, version: object) -> None:
        self.version = version
        self.runs: dict[int, _Packed] = {}
        self.size = 0


class Index:
    """What one pipe has seen. Once full it keeps what it has: epochs go in circles, so eviction would lose it all."""

    def __init__(self) -> None:
        self._shards: dict[str, _Known] = {}
        self.size = 0

    def _known(self, shard: _TarShard, changed_ns: int) -> _Known | None:
        version = (shard.stamp, changed_ns)
        known = self._shards.get(shard.location)
        if known is not None:
            if known.version == version:
                return known
            self.size -= known.size
            self._shards.pop(shard.location, None)
        if abs(time.time() - shard.modified_ns / 1e9) < SETTLE_SECONDS:
            return None
        known = _Known(version)
        if not self._admit(known, _OVERHEAD_BYTES + sys.getsizeof(shard.location)):
            return None
        self._shards[shard.location] = known
        return known

    def _admit(self, known: _Known, size: int) -> bool:
        if self.size + size > MAX_BYTES:
            return False
        self.size += size
        known.size += size
        return True

    def runs(self, shard: _TarShard) -> Iterator[Run]:
        """The runs of `shard`, each from memory if it is there, and otherwise read when it is asked for."""
        known = self._known(shard, shard.status().st_ctime_ns)
        run = Run(0, {})
        while (offset := run.end) is not None:
            if known is not None and offset in known.runs:
                run = _unpack(known.runs[offset])
            else:
                with shard.unchecked() as pread:
                    run = read_run(shard, pread, offset, run.defaults, RUN_MEMBERS)
                if known is not None:
                    packed, size = _pack(run)
                    if self._admit(known, size):
                        known.runs[offset] = packed
            yield run
