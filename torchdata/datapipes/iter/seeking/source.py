"""The protocol of a pipe that seeks. The pipe does the arithmetic, and the loader only carries its records."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any, ClassVar, TypeVar

import torch
from torch.utils.data import get_worker_info
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from torchdata.datapipes._base import Pipe, T_co
from torchdata.datapipes._chain import run_stage
from torchdata.datapipes._hashing import derived_seed, digest
from torchdata.datapipes._other_loaders import check_other_loaders
from torchdata.datapipes._torch import ShardingPoint
from torchdata.datapipes._traits import Traits
from torchdata.datapipes.utils.arguments import as_integer, at_least

Plan = dict[str, Any]
Cursor = tuple[int, ...]
Pairs = Generator[tuple[Cursor, Any], None, None]
Self = TypeVar("Self", bound="Seekable[Any]")

# `read` yields this in place of an item to move the cursor past a sample that it leaves out.
SKIPPED: Any = object()


def share_of(total: int, workers: int, worker: int) -> range:
    """One worker's part of `range(total)`. The parts follow each other, and differ in length by at most one."""
    return range(worker * total // workers, (worker + 1) * total // workers)


class Seekable(Pipe[T_co]):
    """A pipe that seeks: a `SeekableSource`, or a pipe such as `Mix` that is built on those.

    Here `workers` counts the workers of all ranks, and a rank without workers counts as one.
    """

    # The cursor of a worker that has read nothing. All cursors have this length.
    first_cursor: ClassVar[Cursor] = (0,)
    # Whether a cursor is the number of pairs that `read` has yielded, as `in_windows` needs it.
    cursor_is_count: ClassVar[bool] = False
    # If it is set, each epoch has this many samples, and goes on where the last one ended.
    epoch_size: int | None = None
    # How it runs the stages that it contains. A loader that times the stages replaces it.
    run_stage: Callable[..., Iterator[Any]] = staticmethod(run_stage)

    _run_state: ClassVar[tuple[str, ...]] = ("run_stage", "_begun", "_plan", "_cursor", "_is_seeded", "_is_led")
    # The plan that a loader has chosen for the next pass, and the plan and cursor of the latest pass.
    _begun: Plan | None = None
    _plan: Plan | None = None
    _cursor: Cursor = ()
    _is_seeded = False
    # Whether a `DataLoader2` tells it of each epoch.
    _is_led = False

    def plan(self, seed: int, workers: int, last: Plan | None) -> Plan:
        """The plan of a new epoch, as data that JSON could hold. `last` is the plan of the epoch before it.

        It is the same in all workers and ranks, and goes into checkpoints, so it must hold no path or credential.
        """
        raise NotImplementedError

    def seek(self, plan: Plan, cursors: Sequence[Cursor], workers: int) -> Plan:
        """The plan that goes on from a saved one, given the cursor of each of its workers.

        If the number of workers and the settings are the same, return `plan`: each worker then goes on from its
        cursor. Otherwise return a plan that divides what is left. Raise a ValueError if the data differs.
        """
        raise NotImplementedError

    def read(self, plan: Plan, worker: int, cursor: Cursor) -> Pairs:
        """A generator of one worker's items after `cursor`, each as a pair: the cursor after it, and the item."""
        raise NotImplementedError

    def divide_rest(self, plan: Plan, cursors: Sequence[Cursor], workers: int) -> Plan:
        """As `seek`, but always a new plan. Only `in_windows` asks for it."""
        raise ValueError(f"{type(self).__name__} cannot start its windows anew. Keep their size as it was.")

    def restart(self, plan: Plan, cursors: Sequence[Cursor], workers: int) -> Plan | None:
        """For `restart_epoch=True`: a plan that repeats less than the whole epoch, if the pipe has one."""
        return None

    def _fitting(self, plan: Plan) -> Plan:
        """The plan without those of its parts whose data has changed, which then start again."""
        return plan

    def describe(self, plan: Plan, cursors: dict[int, Cursor]) -> dict[str, Any]:
        """Entries for `stats()`, given the cursors of some or all workers."""
        return {}

    def sources(self) -> list["SeekableSource[Any]"]:
        """The sources that it reads, which a loader seeds and shards."""
        raise NotImplementedError

    @property
    def share(self) -> tuple[int, int]:
        """The number of workers that divide the data, and which of them this is."""
        return self.sources()[0].share

    @property
    def is_random(self) -> bool:
        """Whether the order depends on the seed."""
        return True

    def declare_traits(self) -> Traits:
        return Traits(seeks=True, body=self._items, looks=False, holds=False)

    def set_epoch(self: Self, epoch: int, seed: int = 0) -> Self:
        """Make the next pass this epoch of the run with this seed, and return the pipe. Not for `DataLoader2`.

        Call it on every rank before each epoch, as for a `DistributedSampler`. From then on `set_seed` does nothing.
        """
        name = type(self).__name__
        for source in self.sources():
            source._epoch = at_least(0, name, "epoch", epoch), as_integer(name, "seed", seed)
        return self

    def stats(self) -> dict[str, Any]:
        """What the latest pass over this very object has read. Under a loader, ask the loader."""
        return {} if self._plan is None else self.describe(self._plan, {self.share[1]: self._cursor})

    def begin_epoch(self, last: Plan | None, saved: Plan | None) -> Plan:
        """Fix the plan of the next pass, and return it: `saved`, or else a new one that follows `last`."""
        workers, seed = self.share[0], self._take_seed()
        if saved is not None and self.seek(saved, [self.first_cursor] * workers, workers) != saved:
            raise ValueError(f"{type(self).__name__} has other settings or workers than when the state was saved.")
        self._begun = saved or self.plan(self._draw_seed() if seed is None else seed, workers, last)
        self._is_seeded = self._is_led = True
        return self._begun

    def _take_seed(self) -> int | None:
        seeds = [vars(source).pop("_seed", None) for source in self.sources()]
        return seeds[0]

    def _draw_seed(self) -> int:
        # Workers that each drew a seed would overlap.
        is_free = self.is_random and self.share[0] == 1
        self._is_seeded = not is_free
        return int(torch.empty((), dtype=torch.int64, device="cpu").random_()) if is_free else 0

    def _later_pass(self, last: Plan) -> Plan:
        """The plan of another pass under the same seed, as `cycle` makes."""
        return self.plan(digest(last), self.share[0], last)

    def _next_plan(self) -> Plan:
        if self._begun is not None:
            plan, self._begun = self._begun, None
            return plan
        if (fixed := self.sources()[0]._epoch) is not None:
            return self._plan_of_epoch(*fixed)
        if self.epoch_size and not self._is_led and get_worker_info() is not None:
            raise RuntimeError(
                f"{type(self).__name__} cannot tell which epoch this is, so `epoch_size` would repeat samples. With "
                "torch's DataLoader, call `set_epoch(epoch)` on it before each epoch, or use DataLoader2."
            )
        if (seed := self._take_seed()) is not None:
            self._is_seeded = True
        elif self._is_seeded and self._plan is not None:
            return self._later_pass(self._plan)
        return self.plan(self._draw_seed() if seed is None else seed, self.share[0], self._plan)

    def _plan_of_epoch(self, epoch: int, seed: int) -> Plan:
        # Persistent workers see only the first `set_epoch`, and count on from there.
        self.set_epoch(epoch + 1, seed)
        plan = None
        for number in range(0 if self.epoch_size else epoch, epoch + 1):
            plan = self.plan(derived_seed(seed, number), self.share[0], plan)
        assert plan is not None
        return plan

    def __iter__(self) -> Iterator[T_co]:
        check_other_loaders()
        yield from self._items()

    def _items(self, no_input: Iterable[Any] = ()) -> Iterator[T_co]:
        self._plan, self._cursor = self._next_plan(), self.first_cursor
        with closing(self.read(self._plan, self.share[1], self._cursor)) as pairs:
            for self._cursor, item in pairs:
                if item is not SKIPPED:
                    yield item


# torch 2.0's DataLoader shards only the subclasses of `ShardingPoint`.
class SeekableSource(Seekable[T_co], ShardingPoint):
    """The base of a source that resumes at once, on any number of ranks and workers.

    Write `plan`, `seek` and `read`; docs/writing-pipes.md has an example. The source divides its own data, so it
    needs no `sharding_filter`.

    >>> issubclass(TarSamples, SeekableSource)
    True
    """

    # The number of shares and this process's share, for each of torch's sharding groups.
    _groups: dict[int, tuple[int, int]] = {}  # noqa: RUF012
    _seed: int | None = None
    # The epoch and the seed that `set_epoch` has fixed.
    _epoch: tuple[int, int] | None = None

    def sources(self) -> list["SeekableSource[Any]"]:
        return [self]

    @property
    def share(self) -> tuple[int, int]:
        workers, worker = 1, 0
        for _, (count, number) in sorted(self._groups.items()):
            workers, worker = workers * count, worker * count + number
        return workers, worker

    @property
    def _has_fixed_seed(self) -> bool:
        return self._epoch is not None

    def set_seed(self: Self, seed: int) -> Self:
        """Seed the next pass and those after it, and return the pipe."""
        vars(self)["_seed"] = as_integer(type(self).__name__, "seed", seed)
        return self

    def apply_sharding(  # type: ignore[override]
        self, num_of_instances: int, instance_id: int, sharding_group: Any = SHARDING_PRIORITIES.DEFAULT
    ) -> None:
        """Read only one of `num_of_instances` equal shares. Loaders call this for ranks and for workers."""
        name = type(self).__name__
        if not 0 <= instance_id < num_of_instances:
            raise ValueError(f"{name} has no share {instance_id} of {num_of_instances}.")
        groups = {**self._groups, int(sharding_group): (num_of_instances, instance_id)}
        if len(groups) > 1 and SHARDING_PRIORITIES.DEFAULT in groups:
            raise RuntimeError(
                f"{name} cannot mix DEFAULT and non DEFAULT groups. Leave `apply_sharding` to the loader."
            )
        self._groups = groups
