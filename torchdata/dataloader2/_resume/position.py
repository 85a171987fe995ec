"""The records of where a loader is. Checkpoints store them as plain tuples, so fields are only ever appended."""

from typing import Any, NamedTuple

from torchdata.dataloader2._resume.carry import Changes
from torchdata.dataloader2.random.global_state import GlobalState
from torchdata.dataloader2.random.seed_generator import SeedState

# What was counted along the pipeline, by name; see `gauges.py`.
Readings = dict[str, Any]
# For each reader of shards, by name: how many items each finished shard gave.
Ledgers = dict[str, tuple[int, ...]]
# For each layout that an epoch has run under: the samples consumed from each share of a source that seeks.
Cuts = tuple[tuple[int, ...], ...]


class EpochSeeds(NamedTuple):
    """All that an epoch's seeding starts from."""

    generator: SeedState
    # Whether the user has given a seed.
    is_seeded: bool
    # What the ranks agreed on, if they have yet.
    shared: int | None = None
    # The first epoch's seed, and the number of epochs since. None until the first has started.
    run: tuple[int, int] | None = None


class PastEpoch(NamedTuple):
    """An epoch that changed the graph for good: a reset function added a stage, or a memory cache filled."""

    seeds: EpochSeeds
    # How many memory caches were loaded after it, in each process. Empty if none filled in it.
    caches: tuple[int, ...]
    first_globals: GlobalState
    # Whether its run began under format 1, whose later passes were seeded in another way.
    is_legacy: bool = True


class Origin(NamedTuple):
    """How the graphs at the start of an epoch differ from the graph as it was built."""

    history: tuple[PastEpoch, ...] = ()
    # For the main process, each worker, and the dispatcher.
    changes: tuple[Changes, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.history) or any(self.changes)


class Mark(NamedTuple):
    """What a process needs to go on after so many items without having decoded them."""

    items: int
    # The global random generators that had changed since the epoch's start. None if a thread may have run ahead.
    generators: GlobalState | None
    # None in format 1.
    readings: Readings | None = None


class Progress(NamedTuple):
    """How far one process had come."""

    items: int = 0
    # The last mark up to there.
    mark: Mark | None = None
    # In the main process, where nothing seeds them: the first state of the global generators that matter.
    first_globals: GlobalState = {}  # noqa: RUF012
    ledgers: Ledgers = {}  # noqa: RUF012

    @property
    def readings(self) -> Readings:
        return (self.mark and self.mark.readings) or {}


class Position(NamedTuple):
    """Where one rank is."""

    origin: Origin = Origin()
    # The items that the loader has yielded.
    items: int = 0
    main: Progress = Progress()
    # Empty if the main process must read the workers' items again from the start.
    workers: tuple[Progress, ...] = ()
    # Of a source that seeks: the layouts before this one.
    cuts: Cuts = ()
    # Of such a source, a number for each worker of each rank; empty if they are not known. The lowest bit says whether
    # the worker has had its turn in the rank's current round. The other bits count the samples consumed from its share.
    shares: tuple[int, ...] = ()
    # See `PastEpoch`.
    is_legacy: bool = False


class Order(NamedTuple):
    """How one process is to start an epoch."""

    run: tuple[int, int] | None = None
    # What to restore first, in a process that has not run the earlier epochs.
    changes: Changes | None = None
    # Which memory caches may stay loaded, as bits. None for all.
    caches_kept: int | None = None
    progress: Progress = Progress()
    cuts: Cuts = ()
    fast_forward: bool | None = None
    # For an earlier epoch that is run again: yield nothing, and end once this many memory caches are loaded.
    caches_wanted: int | None = None
    is_legacy: bool = False
    # Whether this is a later epoch of a seeded run.
    goes_on: bool = False


class Opening(NamedTuple):
    """What a process says once its epoch has started."""

    # Whether a reset function returned another pipe.
    grew: bool
    # Whether its graph can carry anything into the next epoch.
    has_memory: bool
    calls_functions: bool
    # The memory caches that were loaded, as bits.
    caches: int
    # The number of shares of its source, if that seeks and its position travels with the items. Otherwise 0.
    shares: int
    # Why it had to replay in full, if it did.
    slow_because: str | None
    # Whether it has resumed with other random numbers than the saved run would have drawn.
    draws_anew: bool
    reads_shards: bool


class Summary(NamedTuple):
    """What a process's graph carries into the next epoch."""

    changes: Changes
    # Memory caches, as bits: those that are loaded, those after a shuffle, and those after one that all shares share.
    caches: int = 0
    shuffled_caches: int = 0
    shared_caches: int = 0
    # The variables whose values depend on how far the process had read ahead.
    unsteady: tuple[str, ...] = ()


def plain(value: Any) -> Any:
    """Named tuples as tuples, so that the stored format names no class."""
    if isinstance(value, tuple) and (hasattr(value, "_fields") or (value and hasattr(value[0], "_fields"))):
        return tuple(map(plain, value))
    return value


def origin_from(stored: Any) -> Origin:
    history, changes = stored
    return Origin(tuple(PastEpoch(EpochSeeds(*seeds), *rest) for seeds, *rest in history), changes)


def position_from(stored: Any) -> Position:
    def progress(items: int, mark: Any, *rest: Any) -> Progress:
        return Progress(items, mark and Mark(*mark), *rest)

    origin, items, main, workers, *rest = stored
    return Position(origin_from(origin), items, progress(*main), tuple(progress(*each) for each in workers), *rest)
