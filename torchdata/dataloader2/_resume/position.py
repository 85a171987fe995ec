"""Where a loader is: enough to start an epoch again, and to find the same item in it."""

from typing import NamedTuple

from torchdata.dataloader2._resume.carry import Changes
from torchdata.dataloader2._resume.replay import Progress
from torchdata.dataloader2.random.global_state import GlobalState
from torchdata.dataloader2.random.seed_generator import SeedState


class EpochSeeds(NamedTuple):
    """All that an epoch's seeding starts from."""

    generator: SeedState
    # Whether the user has given a seed.
    is_seeded: bool
    # What the ranks agreed on, if they have yet.
    shared: int | None = None


class PastEpoch(NamedTuple):
    """An epoch that changed the graph for good: a reset function added a stage, or a memory cache filled."""

    seeds: EpochSeeds
    # How many memory caches were loaded after it, in each process. Empty if none filled in it.
    caches: tuple[int, ...]
    first_globals: GlobalState


class Origin(NamedTuple):
    """How the graphs at the start of an epoch differ from the graph as it was built."""

    history: tuple[PastEpoch, ...] = ()
    # For the main process, each worker, and the dispatcher.
    changes: tuple[Changes, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.history) or any(self.changes)


class Position(NamedTuple):
    origin: Origin = Origin()
    # The items that the loader has yielded.
    items: int = 0
    # What the main process must replay.
    main: Progress = Progress()
    # What each worker must replay. Empty if they start from the beginning.
    workers: tuple[Progress, ...] = ()
