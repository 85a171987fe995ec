"""Fits a saved checkpoint to the loader that is to go on from it, or says why it cannot."""

from typing import Any

from torchdata.dataloader2._blueprint import Blueprint
from torchdata.dataloader2._resume import RESTART_HINT, logger, outline
from torchdata.dataloader2._resume.carry import DECLARED, Changes, described, lost, matters
from torchdata.dataloader2._resume.peers import unpack
from torchdata.dataloader2._resume.records import (
    FINISHED,
    NOT_STARTED,
    RUNNING,
    STARTED,
    Checkpoint,
    Layout,
    Memory,
    Origin,
    Plans,
    Position,
    Progress,
    RankRecord,
)
from torchdata.dataloader2._resume.seeking import FROM_THE_START, cannot_seek, restorable
from torchdata.dataloader2._resume.state import position_as_data
from torchdata.datapipes.iter.seeking.source import Cursor, Plan


def cursors_in(record: RankRecord, workers: int) -> list[tuple[int, Cursor]]:
    """For each worker of a rank, whether it has had its turn, and its cursor."""
    width = (len(record) - 1) // max(workers, 1)
    return [(record[start], record[start + 1 : start + width]) for start in range(1, len(record), width)]


def described_source(graph: Blueprint, position: Position, layout: Layout) -> dict[str, Any]:
    """What the graph's source has to say of a position, if it seeks."""
    (name, source), width = graph.source, max(layout.workers, 1)
    plan = next((plans[name] for plans in position.plans if name in plans), None)
    if source is None or plan is None or not position.readers:
        return {}
    first = source.share[1] * layout.ranks * width
    cursors = {
        first + rank * width + worker: cursor
        for rank, record in enumerate(position.ranks)
        for worker, (_, cursor) in enumerate(cursors_in(record, layout.workers) if record else ())
    }
    return source.describe(plan, cursors)


def restarted(checkpoint: Checkpoint) -> Checkpoint:
    """At the start of the saved epoch."""
    return checkpoint._replace(
        status=NOT_STARTED if checkpoint.status == NOT_STARTED else STARTED,
        position=Position(checkpoint.position.origin._replace(may_lose=True)),
        outline=None,
        peers=() if checkpoint.status == FINISHED else checkpoint.peers,
        is_left=False,
    )


def _misfit(then: Layout, now: Layout) -> str | None:
    if then.is_distributed and now.is_distributed:
        if then.ranks != now.ranks:
            return f"The state was saved by {then.ranks} ranks, and this job has {now.ranks}"
    elif then.world_size != now.world_size:
        return f"The state was saved by {then.world_size} ranks, and this job has {now.world_size}"
    if then.workers != now.workers:
        hint = " (a graph with no sharding point gets one, unless `allow_unsharded=True`)" * (now.workers == 1)
        return f"The state was saved with {then.workers} workers, and this loader has {now.workers}{hint}"
    if then.is_distributed != now.is_distributed:
        return f"The state was saved {'with' if then.is_distributed else 'without'} DistributedReadingService"
    if not now.is_distributed and then.job_rank != now.job_rank:
        # Nothing says that the other rank's loader reads the same data from the same seed.
        return f"The state was saved by another rank, and has no position for rank {now.job_rank}"
    return None


class Fitting:
    """One load of a checkpoint. With `trusts_state`, the checkpoint has supplied the graph, and may run code."""

    def __init__(
        self,
        saved: Checkpoint,
        graph: Blueprint,
        layout: Layout,
        restart_epoch: bool,
        fast_forward: bool | None,
        trusts_state: bool,
    ) -> None:
        self._saved, self._graph, self._layout = saved, graph, layout
        self._restarts, self._fast_forward = restart_epoch, fast_forward
        self._misfit = _misfit(saved.layout, layout)
        self._is_own = not self._misfit and saved.layout.rank == layout.rank
        # What this rank had told the one that saved the state.
        self._told: Position | None = None
        if saved.peers and not self._misfit and not self._is_own:
            told = unpack(saved.peers[layout.rank])
            self._told = told if trusts_state else position_as_data(told, with_text=True)

    def checkpoint(self) -> Checkpoint:
        saved = self._saved._replace(layout=self._layout, peers=() if self._misfit else self._saved.peers)
        position, is_running = saved.position, saved.status == RUNNING
        if is_running and position.readers and (found := self._from_cursors()):
            return saved._replace(position=found, peers=saved.peers if found.plans is position.plans else ())
        if self._restarts:
            return restarted(saved._replace(position=Position(self._own_origin(position.origin))))
        if is_running and saved.is_left and self._misfit:
            last = position.origin._replace(plans=position.plans)
            return saved._replace(
                status=FINISHED, is_left=False, position=Position(), next_origin=self._own_origin(last)
            )
        if saved.status == FINISHED:
            return saved._replace(position=Position(), next_origin=self._own_origin(saved.next_origin))
        if is_running and position.items:
            return saved._replace(position=self._for_replay())
        return saved._replace(position=Position(self._own_origin(position.origin)))

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(f"{reason}. {RESTART_HINT}")

    def _own_origin(self, origin: Origin) -> Origin:
        """What earlier epochs have left in this rank's processes, from the saver's `origin`."""
        if self._told is not None:
            origin = self._told.origin._replace(plans=origin.plans)
        if self._fast_forward:
            origin = origin._replace(may_lose=True)
        for changes in () if self._restarts or origin.may_lose else origin.changes:
            for path in (path for path, value in changes.items() if value is None and matters(path, None)):
                raise lost(path, is_saved=False)
        if self._is_own or self._told is not None:
            return origin
        then, workers = self._saved.layout.workers, self._layout.workers
        main, *children = origin.changes or [Changes()]
        first = children[0] if children else {}
        # What is the same in all workers is taken to be the same in any. Without workers, only one rank shows it.
        fits = bool(then) == bool(workers) and (bool(self._misfit) or not origin.changes)
        kept = {
            path: value for path, value in first.items() if all(each.get(path) == value for each in children[:then])
        }
        fitted = (main, *[kept] * workers, *children[then:]) if fits else ()
        names = {
            described(path)
            for process, each in enumerate(origin.changes)
            for path, value in each.items()
            if matters(path, value) and not (fits and (path in kept or not 0 < process <= then))
        }
        names |= {"the stages that a reset function has added" for past in origin.history if not past.caches}
        if names and not (self._restarts or self._fast_forward):
            raise self._lost(sorted(names), "in earlier epochs")
        return Origin((), fitted, self._for_all(next(filter(None, origin.plans), {})))

    def _lost(self, names: Any, when: str) -> ValueError:
        reason = self._misfit or f"The state was saved by rank {self._saved.layout.rank}, or under other settings"
        return self._refusal(
            f"{reason}, so these cannot be restored, which had changed {when}: {', '.join(names)}. If no later item "
            f"depends on them, load with `fast_forward=True`"
        )

    def _for_all(self, plans: Plans) -> tuple[Plans, ...]:
        return (plans,) * (self._layout.workers + 2) if plans else ()

    def _own_record(self) -> RankRecord:
        ranks = self._saved.position.ranks
        if not (record := ranks[self._layout.rank] if self._layout.rank < len(ranks) else ()):
            raise self._refusal(
                f"The state was saved by rank {self._saved.layout.rank}, and has no position for rank "
                f"{self._layout.rank}, which was not at the same step. Save each rank's state, and merge the dicts"
            )
        return record

    def _for_replay(self) -> Position:
        saved, position = self._saved, self._saved.position
        if self._misfit:
            raise self._refusal(self._misfit)
        if saved.outline is not None:
            own = self._graph.outline()
            has_lists = any(
                a[2] and not b[2] and b[0] == outline.LIST for a, b in zip(saved.outline, own, strict=False)
            )
            outline.check_order(saved.outline, self._graph.outline(True) if has_lists else own, self._is_own)
        if self._is_own:
            return position._replace(origin=self._own_origin(position.origin))
        told, taken = self._told, self._own_record()[0]
        if told is None or not told.items:
            logger.warning(
                "Resuming replays the skipped items in full, because the state holds only rank %d's position. Save "
                "each rank's state and merge the dicts, or use a source that seeks.",
                saved.layout.rank,
            )
            told = Position(main=Progress(first_globals=position.main.first_globals), listings=position.listings)
        origin = self._own_origin(position.origin)
        return position._replace(
            origin=origin, taken=taken, main=told.main, workers=told.workers, listings=told.listings
        )

    def _from_cursors(self) -> Position | None:
        """The position of a source that seeks. None to restart its epoch."""
        position, then, now = self._saved.position, self._saved.layout, self._layout
        (name, source), readers = self._graph.source, now.ranks * max(now.workers, 1)
        plan = next((plans[name] for plans in position.plans if name in plans), None)
        cursors = [cursor for record in position.ranks if record for _, cursor in cursors_in(record, then.workers)]
        # Otherwise it is divided by other means than the loader's, or some rank's position is not known.
        is_whole = len(cursors) == position.readers and (now.is_distributed or now.job_rank == then.job_rank)
        if source is None or plan is None or not is_whole or source.share[0] > 1:
            if self._restarts:
                return None
            if source is not None and plan is None:
                raise cannot_seek()
            if self._misfit:
                raise cannot_seek() if source is None else self._refusal(self._misfit)
            return self._under_same_plan()
        try:
            new = (source.restart if self._restarts else source.seek)(plan, cursors, readers)
        except ValueError as error:
            raise ValueError(f"{error} {RESTART_HINT}") from error
        if new is None:
            return None
        if new == plan and not self._restarts and len(cursors) == readers:
            return self._regrouped(cursors) if self._misfit else self._under_same_plan()
        return self._regrouped([source.first_cursor] * readers, {name: new})

    def _regrouped(self, cursors: list[Cursor], plans: dict[str, Plan] | None = None) -> Position:
        """The position in which this job's workers have these cursors, and no process has anything else of its own."""
        position, now = self._saved.position, self._layout
        memories = [each.memory for each in (position.main, *position.workers) if each.memory]
        if (names := sorted({name for each in memories for name in each.variables})) and not (
            self._restarts or self._fast_forward
        ):
            raise self._lost(names, "in this epoch")
        if self._fast_forward is False:
            raise self._cannot_replay()
        width = max(now.workers, 1)
        # On several ranks, the graph's items are counted apart from the loader's.
        taken = 0 if now.ranks > 1 else position.items
        ranks = tuple(
            (taken, *(number for cursor in cursors[rank * width :][:width] for number in (0, *cursor)))
            for rank in range(now.ranks)
        )
        own = [Progress(cursor=cursor) for cursor in cursors[now.rank * width :][:width]]
        main, workers = (Progress(), tuple(own)) if now.workers else (own[0], ())
        own_plans = self._for_all(plans or next(filter(None, position.plans)))
        origin = self._own_origin(position.origin)._replace(may_lose=self._restarts)
        main = main._replace(items=taken)
        return Position(origin, position.items, taken, main, workers, own_plans, (), ranks, len(cursors), True)

    def _cannot_replay(self) -> ValueError:
        return self._refusal(
            "`fast_forward=False` asks to run all functions on the items before the position, which cannot be done "
            "once the epoch has gone on with other ranks, workers or settings"
        )

    def _under_same_plan(self) -> Position:
        position, record, workers = self._saved.position, self._own_record(), self._layout.workers
        if self._fast_forward is False and position.was_replanned:
            raise self._cannot_replay()
        known = position if self._is_own else self._told or Position()
        savers, owners = ([each.main, *each.workers, *[Progress()] * workers] for each in (position, known))
        progress = [
            restorable(Progress(turn, cursor=cursor, memory=self._memory(owners[process], savers[process])))
            for process, (turn, cursor) in enumerate(cursors_in(record, workers), 1 if workers else 0)
        ]
        main = Progress(memory=self._main_memory()) if workers else progress.pop()
        main = main._replace(items=record[0], mark=position.main.mark if self._is_own else None)
        return position._replace(
            origin=self._own_origin(position.origin), taken=record[0], main=main, workers=tuple(progress)
        )

    def _memory(self, own: Progress, savers: Progress) -> Memory | None:
        """How a process that reads the source gets its variables back. `savers` is its like on the rank that saved."""
        if self._fast_forward is False:
            return FROM_THE_START
        memory = own.memory or savers.memory
        if memory is None or (self._fast_forward and not any(name.endswith(DECLARED) for name in memory.variables)):
            return None
        return own.memory or (FROM_THE_START if memory.is_changed else None)

    def _main_memory(self) -> Memory | None:
        """The variables of the stages that follow the workers. No replay can find those."""
        main = self._saved.position.main
        if self._is_own and restorable(main) is main:
            return main.memory
        if main.memory is not None and main.memory.variables and not self._fast_forward:
            raise self._lost(main.memory.variables, "in this epoch after the workers")
        return None
