"""The records of where a loader is. A state stores them as dicts, so a field that is added later needs a default."""

import functools
import types
import typing
from typing import Any, NamedTuple

from torchdata.dataloader2._resume.carry import Changes
from torchdata.dataloader2.random.seed_generator import SeedState
from torchdata.datapipes._generators import GlobalState
from torchdata.datapipes.iter.seeking.source import Cursor, Plan

# What was counted along the pipeline, by name; see `counters.py`.
Counts = dict[str, Any]
# For each reader of archives, by name: how many items each finished file gave.
FileCounts = dict[str, tuple[int, ...]]
# For each pipe that lists files: its name, the number of files, and a checksum of their names.
Listings = tuple[tuple[str, int, int], ...]
# The plan of each pipe that seeks, by name. The loader never looks inside one.
Plans = dict[str, Plan]
# For each pipe that has a say in the order: its kind, its name and its settings.
Outline = tuple[tuple[str, str, dict[str, Any]], ...]
# How far a rank has come, as the ranks tell each other at every step: the items that its graph has given. If its source
# seeks, there follow for each worker whether it has had its turn in the current round, and its cursor.
RankRecord = tuple[int, ...]

# An epoch is running from its first item on.
NOT_STARTED, STARTED, RUNNING, FINISHED = "not started", "started", "running", "finished"


class Layout(NamedTuple):
    """A loader's place in a job."""

    workers: int = 0
    is_distributed: bool = False
    # This rank's number among those that divide the data, and how many they are.
    rank: int = 0
    ranks: int = 1
    # Whether all of those yield the same number of items.
    is_in_step: bool = True
    # The same two numbers among all ranks of the job.
    job_rank: int = 0
    world_size: int = 1


class EpochSeeds(NamedTuple):
    """All that an epoch's seeding starts from."""

    generator: SeedState = (0, 0, 0, 0)
    # Whether the user has given a seed, and whether that was before an earlier epoch.
    is_seeded: bool = False
    goes_on: bool = False
    # The first rank's seed, once the ranks have exchanged it.
    shared: int | None = None
    # How a shuffle is seeded when it runs again in the epoch; see `random/later_passes.py`.
    later_passes: str = "shared"


class PastEpoch(NamedTuple):
    """An epoch that changed the graph for good: a reset function added a stage, or a memory cache filled."""

    seeds: EpochSeeds
    # How many memory caches were loaded after it, in each process. Empty if none filled in it.
    caches: tuple[int, ...]
    first_globals: GlobalState
    plans: tuple[Plans, ...] = ()


class Origin(NamedTuple):
    """How the graphs at the start of an epoch differ from the graph as it was built.

    Here and below, a tuple for each process has the main process first, then each worker, then the dispatcher.
    """

    history: tuple[PastEpoch, ...] = ()
    changes: tuple[Changes, ...] = ()
    # Those of the epoch before.
    plans: tuple[Plans, ...] = ()
    # Whether the user has accepted that changes which cannot be restored are lost.
    may_lose: bool = False

    def __bool__(self) -> bool:
        return bool(self.history) or any(self.changes)


class Mark(NamedTuple):
    """What a process needs to go on after so many items without having run its last stages on them."""

    items: int
    # The global random generators that had changed since the epoch's start. None if a thread may have run ahead.
    generators: GlobalState | None
    counts: Counts | None = None


class Memory(NamedTuple):
    """The variables of the user's pipes and functions, as they were when a source that seeks was at `cursor`."""

    cursor: Cursor
    # None if a thread may have run ahead.
    changes: Changes | None = None
    # Whether any has changed in this epoch, and the names of those that have and are no random generators.
    is_changed: bool = False
    variables: tuple[str, ...] = ()


class Progress(NamedTuple):
    """How far one process had come."""

    items: int = 0
    # For a replay: the last mark up to there, and a checksum of which items the filters had dropped.
    mark: Mark | None = None
    check: int | None = None
    # In the main process, where nothing seeds them: the first state of the global generators that matter.
    first_globals: GlobalState = {}  # noqa: RUF012
    files: FileCounts = {}  # noqa: RUF012
    # For a source that seeks.
    cursor: Cursor | None = None
    memory: Memory | None = None

    @property
    def counts(self) -> Counts:
        return (self.mark and self.mark.counts) or {}


class Position(NamedTuple):
    """Where one rank is."""

    origin: Origin = Origin()
    # The items that the loader has yielded, and those that its graph has given. Ranks may pass items to each other.
    items: int = 0
    taken: int = 0
    main: Progress = Progress()
    # Empty if the main process must read the workers' items again from the start.
    workers: tuple[Progress, ...] = ()
    plans: tuple[Plans, ...] = ()
    listings: tuple[Listings, ...] = ()
    # Each rank's record at this step. It is empty where it is not known.
    ranks: tuple[RankRecord, ...] = ()
    # If the position is a cursor for each worker of a source that seeks, the number of those over all ranks. Else 0.
    readers: int = 0
    # Whether the epoch has gone on under a new plan.
    was_replanned: bool = False


class Checkpoint(NamedTuple):
    """All that a state holds."""

    datapipe: bytes | None = None
    service_state: bytes | None = None
    # The user's seed, whether it has yet to take effect, and the generator that the next epoch goes on from.
    seed: int | None = None
    is_pending: bool = True
    generator: SeedState = (0, 0, 0, 0)
    layout: Layout = Layout()
    # Of the last epoch that has started.
    status: str = NOT_STARTED
    seeds: EpochSeeds = EpochSeeds()
    position: Position = Position()
    next_origin: Origin = Origin()
    outline: Outline | None = None
    # What the ranks had last told each other: their positions or, after an epoch, what they carry into the next.
    peers: tuple[bytes, ...] = ()
    # Whether the consumer takes nothing more of this epoch, which has yet to run out.
    is_left: bool = False

    @property
    def is_under_way(self) -> bool:
        return self.status in (STARTED, RUNNING)


class Start(NamedTuple):
    """How one process is to start an epoch."""

    seeds: EpochSeeds = EpochSeeds()
    progress: Progress = Progress()
    # What to restore first, in a process that has not run the earlier epochs.
    changes: Changes | None = None
    may_lose: bool = False
    # Which memory caches may stay loaded, as bits. None for all.
    caches_kept: int | None = None
    # For an earlier epoch that is run again: yield nothing, and end once this many memory caches are loaded.
    caches_wanted: int | None = None
    fast_forward: bool | None = None
    last_plans: Plans = {}  # noqa: RUF012
    # What this epoch was found to have when it first started.
    plans: Plans = {}  # noqa: RUF012
    listings: Listings | None = None


class StartReport(NamedTuple):
    """What a process says once its epoch has started."""

    # Whether a reset function returned another pipe.
    grew: bool
    # Whether its graph can carry anything into the next epoch.
    has_memory: bool
    calls_functions: bool
    reads_archives: bool
    # The memory caches that were loaded, as bits.
    caches: int
    plans: Plans
    listings: Listings
    # As in `Position`, and the cursor from which this process reads.
    readers: int
    cursor: Cursor | None
    # Why it had to replay in full, if it did.
    slow_because: str | None


class EndReport(NamedTuple):
    """What a process's graph carries into the next epoch."""

    changes: Changes
    # Memory caches, as bits: those that are loaded, those after a shuffle, and those after one that all workers use.
    caches: int = 0
    shuffled_caches: int = 0
    shared_caches: int = 0
    # The variables whose values depend on how far the process had read ahead.
    unsteady: tuple[str, ...] = ()


def to_plain(value: Any) -> Any:
    """Records as dicts without their defaults, so that the stored format names no class."""
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        defaults = value._field_defaults  # type: ignore[attr-defined]
        fields = zip(value._fields, value, strict=True)
        return {name: to_plain(each) for name, each in fields if name not in defaults or each != defaults[name]}
    return tuple(map(to_plain, value)) if type(value) is tuple and value and hasattr(value[0], "_fields") else value


_hints = functools.cache(typing.get_type_hints)


def from_plain(kind: Any, data: Any) -> Any:
    """The value of the type `kind` that `to_plain` has turned into `data`. Raises if `data` has another shape."""
    origin, parts = typing.get_origin(kind) or kind, typing.get_args(kind)
    if kind is Any:
        return data
    if origin in (types.UnionType, typing.Union):
        return None if data is None else from_plain(parts[0], data)
    if hasattr(kind, "_fields"):
        return kind(**{name: from_plain(_hints(kind)[name], each) for name, each in data.items()})
    if not isinstance(data, origin):
        raise TypeError(f"it has a {type(data).__name__} where a {origin.__name__} belongs")
    if origin is tuple:
        kinds = parts[:1] * len(data) if parts[-1] is ... else parts
        return tuple(from_plain(*pair) for pair in zip(kinds, data, strict=True))
    if origin is dict and parts[1] is not Any:
        return {from_plain(parts[0], key): from_plain(parts[1], each) for key, each in data.items()}
    return data
