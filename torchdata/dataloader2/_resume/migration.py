"""Turns states of formats 1 and 2 into today's records. Nothing else in the loader knows of those formats."""

import io
import pathlib
import pickle
import re
import sys
import warnings
import zlib
from contextlib import suppress
from typing import Any

from torch.utils.data import IterDataPipe

from torchdata.dataloader2._blueprint import Blueprint
from torchdata.dataloader2._resume import RESTART_HINT, counters, outline, peers
from torchdata.dataloader2._resume.carry import described, matters
from torchdata.dataloader2._resume.records import (
    RUNNING,
    Checkpoint,
    EpochSeeds,
    Layout,
    Mark,
    Memory,
    Origin,
    Outline,
    PastEpoch,
    Plans,
    Position,
    Progress,
    from_plain,
    to_plain,
)
from torchdata.dataloader2._resume.seeking import named_seekables
from torchdata.dataloader2._resume.state import RANDOMNESS_STATE_KEY_NAME, State, entries_of, read_seeds, unpacked
from torchdata.dataloader2._resume.values import checked_opcodes, load_data
from torchdata.dataloader2.graph.partition import dispatched_branch
from torchdata.dataloader2.graph.utils import pipes_of
from torchdata.datapipes._torch_traits import pipe_name
from torchdata.datapipes._traits import is_stock
from torchdata.datapipes.iter import TarSamples
from torchdata.datapipes.iter.shards.first_order import first_plan
from torchdata.datapipes.utils.topology import upstream_of

VERSIONS = (1, 2)

_RENAMED_COUNTS = {"shards of ": counters.FILES, "open shard of ": counters.OPEN_FILE}
# The pipes of these modules only set their attributes when they are unpickled.
_PIPE_MODULES = ("torch.utils.data.datapipes.iter.", "torchdata.datapipes.")


class OldState:
    """`read` raises for damage. `check` raises for a pipeline that does not fit, where format 1 can tell."""

    def __init__(self, state: State, layout: Layout) -> None:
        entry = [*entries_of(state, layout), {**state, "rank": 0}][0]
        if "any_rank" in state and (state["world_size"] != layout.world_size or "position" not in entry):
            entry = {**entry, **load_data(state["any_rank"])}
        self.seeds = read_seeds(entry, layout)
        self._fields, self._peers = unpacked(entry["position"])
        seed, is_pending, *generators = entry[RANDOMNESS_STATE_KEY_NAME]
        checksum = zlib.crc32(b"".join([repr((seed, is_pending, *entry["epoch_status"])).encode(), *generators]))
        if self._fields["checksums"] != (zlib.crc32(self.seeds.datapipe or b""), checksum):
            raise ValueError("the graph or the seeds are not those that the position was saved with")
        self._is_first_format = "outline" not in self._fields
        job, place = (entry["rank"], entry["world_size"]), self._fields["layout"]
        if self._is_first_format:
            place = (*place, *(job if place[1] else (0, 1)), True)
        self._layout = Layout._make([*place, *job])

    def read(self, graph: Blueprint) -> Checkpoint:
        self._graph, fields = graph.graph, self._fields
        _, run, is_legacy = fields.get("runs", (None, None, True))
        seeds = self._seeds((*self.seeds.seeds[:2], self.seeds.seeds.shared, run), is_legacy)
        own_outline = fields.get("outline")
        position = self._position(fields["position"], run, own_outline or ())
        if run is not None and run[1]:
            position = position._replace(origin=position.origin._replace(plans=self._plans((run[0], run[1] - 1))))
        told = (self._position(load_data(zlib.decompress(each)), run, ()) for each in self._peers)
        checkpoint = self.seeds._replace(
            layout=self._layout,
            seeds=seeds,
            position=position,
            next_origin=self._origin(fields["next_origin"])._replace(plans=self._plans(run)),
            outline=None if position.readers else own_outline,
            peers=tuple(map(peers.pack, told)),
            is_left=fields.get("is_left", False),
        )
        return from_plain(Checkpoint, to_plain(checkpoint))

    def _seeds(self, stored: Any, is_legacy: bool) -> EpochSeeds:
        generator, is_seeded, shared, run = _padded(stored, 4, None)
        return EpochSeeds(
            generator, is_seeded, bool(is_seeded and run and run[1]), shared, "global" if is_legacy else "copy"
        )

    def _origin(self, stored: Any) -> Origin:
        history, changes = stored
        past = (
            PastEpoch(self._seeds(seeds, (*rest, True)[0]), caches, first, self._plans((*seeds, None)[3]))
            for seeds, caches, first, *rest in history
        )
        return Origin(tuple(past), changes)

    def _plans(self, run: Any, saved: Outline = (), cuts: Any = ()) -> tuple[Plans, ...]:
        """The plans that the graph's `TarSamples` had in the epoch with this first seed and number."""
        layout, pipes = self._layout, [pipe for pipe, _ in upstream_of(self._graph)]
        dispatched = pipes_of(dispatched_branch(self._graph)) if layout.workers else []
        fingerprints = (settings for _, _, settings in saved if "shards" in settings)
        in_workers, in_dispatcher = Plans(), Plans()
        for plans, is_dispatched in (in_workers, False), (in_dispatcher, True):
            own = [pipe for pipe in pipes if any(pipe is each for each in dispatched) == is_dispatched]
            sources = [item for item in named_seekables(own).items() if isinstance(item[1], TarSamples)]
            for number, (name, source) in enumerate(sources if run else ()):
                workers = source.share[0] * layout.ranks * (1 if is_dispatched else max(layout.workers, 1))
                settings = _settings(source, next(fingerprints, None))
                plans[name] = first_plan(settings, (run[0] + number) % 2**64, run[1], workers, cuts)
        return (*[in_workers] * (layout.workers + 1), in_dispatcher) if in_workers or in_dispatcher else ()

    def _position(self, stored: Any, run: Any, own_outline: Outline) -> Position:
        origin, items, main, workers, cuts, shares = _padded(stored, 6, ())
        layout, origin, main = self._layout, self._origin(origin), _progress(*main)
        if self._is_first_format:
            # Where the workers did the replay, the main process's count was left at 0.
            main = main._replace(items=items)
        workers = tuple(_progress(*each) for each in workers)
        # The ranks were taken to have come equally far.
        ranks = ((items,),) * layout.ranks
        position = Position(origin, items, main.items, main, workers, self._plans(run, own_outline, cuts), ranks=ranks)
        readers = list(workers) if layout.workers else [main]
        if not (items and own_outline and own_outline[0][0] == "seeks" and readers):
            return position
        # A share's number was twice its count of samples, plus 1 if its worker had had its turn.
        most = max(each.items for each in readers)
        own = [2 * each.counts.get(counters.TAKEN, 0) + (each.items == most) for each in readers]
        rows = [shares[rank * len(own) :][: len(own)] or own * (rank == layout.rank) for rank in range(layout.ranks)]
        ranks = tuple((items, *(n for share in row for n in (share % 2, share // 2))) if row else () for row in rows)
        main, *rest = (_with_memory(each, origin, n, n or not workers) for n, each in enumerate((main, *workers)))
        count = next((plan["workers"] for plans in position.plans for plan in plans.values()), len(own) * layout.ranks)
        return position._replace(main=main, workers=tuple(rest), ranks=ranks, readers=count, was_replanned=bool(cuts))

    def check(self, graph: Blueprint, is_own_graph: bool) -> None:
        if not self._is_first_format or self.seeds.status != RUNNING:
            return
        for place, (pipe, inputs) in enumerate(upstream_of(graph.graph)):
            name, then = self._fields["sizes"].get(place, ("", None))
            now = outline.size_of(pipe, bool(inputs)) if name in (type(pipe).__name__, pipe_name(pipe)) else None
            if now not in (None, then):
                raise ValueError(f"{name} had {then} items when the state was saved, and now has {now}. {RESTART_HINT}")
        if not is_own_graph:
            return
        own, saved = None, outline_of(self.seeds.datapipe or b"")
        with suppress(Exception):
            # Through a pickle too, so that both outlines leave out the same things.
            own = outline_of(graph.portable())
        unchecked = "the stages and their settings"
        if own is not None and saved is not None:
            outline.check_order(saved, own)
            lists = [name for kind, name, settings in saved if kind == outline.LIST and "names" not in settings]
            sources = [
                pipe_name(pipe) for pipe, inputs in upstream_of(graph.graph) if not inputs and not is_stock(pipe)
            ]
            unchecked = " or ".join(dict.fromkeys(lists + sources))
            unchecked = unchecked and f"the items of {unchecked}"
        if unchecked:
            warnings.warn(
                f"This state is of format 1, which does not record {unchecked}. If they have changed since it was "
                f"saved, the rest of this epoch misses or repeats samples: pass `restart_epoch=True`.",
                stacklevel=4,
            )


def _padded(stored: Any, length: int, default: Any) -> Any:
    """Format 2 added fields to the ends of the tuples of format 1."""
    return (*stored, *[default] * length)[:length]


def _settings(source: Any, fingerprint: dict[str, Any] | None) -> dict[str, Any]:
    """What fixed a source's order. A state from between two epochs does not say, so the source is asked."""
    if fingerprint is None:
        own = {"shuffle": source.is_random, "buffer_size": source.buffer_size or 1000, "epoch_size": source.epoch_size}
        return {**own, "total": source.total, "data": source.fingerprint()}
    total, names = re.findall(r"with (\d+) samples, names and counts (\w+)", fingerprint["shards"])[0]
    return {**fingerprint, "total": int(total), "data": {"names or counts": names, "subsets": 0}}


def _progress(items: int, mark: Any, first_globals: Any = None, files: Any = None) -> Progress:
    mark = mark and Mark(*mark)
    for old, new in _RENAMED_COUNTS.items() if mark and mark.counts else ():
        mark = mark._replace(counts={re.sub(f"^{old}", new, name): value for name, value in mark.counts.items()})
    return Progress(items, mark, first_globals=first_globals or {}, files=files or {})


def _with_memory(progress: Progress, origin: Origin, process: int, has_cursor: int) -> Progress:
    """The variables of the stages after a source that seeks were among the counts."""
    first = origin.changes[process] if process < len(origin.changes) else {}
    states = (value for name, value in progress.counts.items() if name.startswith("state of "))
    changes = {**first, **{path: value for state in states for path, value in state.items()}}
    names = tuple(
        described(path) for path, value in changes.items() if value != first.get(path) and matters(path, value)
    )
    cursor = (progress.counts.get(counters.TAKEN, 0),) if has_cursor else ()
    memory = Memory(cursor, changes, True, names) if changes != first else None
    return Progress(progress.items, progress.mark and progress.mark._replace(counts={}), memory=memory)


def outline_of(pickled: bytes) -> Outline | None:
    """The outline of a pickled graph, without running its code or listing its files.

    None if a pipe that reads one of torch's or ours is itself neither, since only its code can tell what it does.
    """
    unpickler = _InertUnpickler(pickled)
    try:
        checked_opcodes(pickled)
        datapipe = unpickler.load()
        if not unpickler.pipes or len(upstream_of(datapipe)) != unpickler.pipes:
            return None
        return outline.Outliner(datapipe).outline()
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
