"""The format of `DataLoader2.state_dict`; see docs/resuming.md. Later releases must read what this writes."""

import pickle
import warnings
import zlib
from dataclasses import dataclass, field, replace
from typing import Any

from torchdata.dataloader2._resume.position import EpochSeeds, Origin, PastEpoch, Position
from torchdata.dataloader2._resume.replay import RESTART_HINT, Progress
from torchdata.dataloader2._resume.sizes import Sizes
from torchdata.dataloader2.random import SeedGenerator
from torchdata.dataloader2.reading_service.layout import Layout
from torchdata.datapipes._ranks import rank_and_world_size

SERIALIZED_DATAPIPE_KEY_NAME = "serialized_datapipe"
READING_SERVICE_STATE_KEY_NAME = "reading_service_state"
RANDOMNESS_STATE_KEY_NAME = "randomness_state"
FORMAT_VERSION = 1

# An epoch is running from its first item on.
NOT_STARTED, STARTED, RUNNING, FINISHED = "not started", "started", "running", "finished"


@dataclass
class Seeding:
    """The user's seed, and the generator from which the next epoch goes on."""

    seed: int | None = None
    # Whether `seed` has yet to take effect.
    is_pending: bool = True
    generator: SeedGenerator = field(default_factory=lambda: SeedGenerator(0))

    def next_epoch(self) -> EpochSeeds:
        if self.seed is None or self.is_pending:
            self.generator = SeedGenerator(self.seed)
            self.is_pending = self.seed is None
        return EpochSeeds(self.generator._state(), self.seed is not None)


@dataclass
class Checkpoint:
    datapipe: bytes
    service_state: bytes | None
    seeding: Seeding
    # Of the last epoch that has started.
    status: str = NOT_STARTED
    seeds: EpochSeeds = field(default_factory=lambda: EpochSeeds((0, 0, 0, 0), False))
    position: Position = field(default_factory=Position)
    next_origin: Origin = field(default_factory=Origin)
    sizes: Sizes = field(default_factory=dict)

    @property
    def is_under_way(self) -> bool:
        return self.status in (STARTED, RUNNING)

    def restarted(self) -> "Checkpoint":
        """At the start of the saved epoch."""
        status = NOT_STARTED if self.status == NOT_STARTED else STARTED
        return replace(self, status=status, position=Position(self.position.origin), sizes={})


def write(checkpoint: Checkpoint, datapipe_crc: int, layout: Layout) -> dict[str, Any]:
    rank, world_size = rank_and_world_size()
    seeding, seeds = checkpoint.seeding, checkpoint.seeds
    generators = seeding.generator, SeedGenerator._from_state(seeds.generator)
    common = {
        SERIALIZED_DATAPIPE_KEY_NAME: checkpoint.datapipe,
        READING_SERVICE_STATE_KEY_NAME: checkpoint.service_state,
        RANDOMNESS_STATE_KEY_NAME: (seeding.seed, seeding.is_pending, *(pickle.dumps(each, 4) for each in generators)),
        "epoch_status": (checkpoint.status, seeds.is_seeded, seeds.shared),
    }
    position = {
        "layout": tuple(layout),
        "checksums": (datapipe_crc, _checksum(common)),
        "position": _plain(checkpoint.position),
        "next_origin": _plain(checkpoint.next_origin),
        "sizes": checkpoint.sizes,
    }
    # torch.distributed.checkpoint keeps one copy of each key, so all that may differ by rank is under the rank's own.
    own = {"position": zlib.compress(pickle.dumps(position, 4), 1), **(common if world_size > 1 else {})}
    return {**common, "format_version": FORMAT_VERSION, "world_size": world_size, f"rank_{rank}": own}


def _checksum(entries: dict[str, Any]) -> int:
    seed, is_pending, *generators = entries[RANDOMNESS_STATE_KEY_NAME]
    return zlib.crc32(b"".join([repr((seed, is_pending, *entries["epoch_status"])).encode(), *generators]))


def _plain(value: Any) -> Any:
    """Named tuples as tuples, so that the format names no class."""
    if isinstance(value, tuple) and (hasattr(value, "_fields") or any(hasattr(part, "_fields") for part in value)):
        return tuple(map(_plain, value))
    return value


def _origin(history: Any, changes: Any) -> Origin:
    return Origin(tuple(PastEpoch(EpochSeeds(*seeds), *rest) for seeds, *rest in history), changes)


def load(state: Any, layout: Layout, restart_epoch: bool) -> Checkpoint:
    """What a loader of this layout is to do with `state`. Raises ValueError if it does not fit."""
    if not hasattr(state, "keys") or SERIALIZED_DATAPIPE_KEY_NAME not in state:
        raise ValueError(f"This is no state of a DataLoader2: it has no {SERIALIZED_DATAPIPE_KEY_NAME!r}.")
    version = state.get("format_version")
    if version is None and _is_from_upstream(state):
        raise ValueError(
            "This state was written by torchdata 0.9.0 or earlier. It names modules that no longer exist and holds no "
            "position, so it cannot be loaded. Build the loader anew, and give it the same seed."
        )
    if "format_version" not in state or RANDOMNESS_STATE_KEY_NAME not in state:
        return _load_part(state, restart_epoch)
    rank, world_size = rank_and_world_size()
    own = state.get(f"rank_{rank}") if state.get("world_size") == world_size else None
    entries = {**state, **own} if isinstance(own, dict) else dict(state)
    fault = _version_fault(version)
    try:
        checkpoint = _read_common(entries)
    except Exception as error:
        fault = fault or f"The state is damaged ({error!r}); load an earlier one"
        raise ValueError(f"{fault}. Not even `restart_epoch=True` can use it.") from error
    misfit = None
    if fault is None:
        try:
            misfit = _rank_misfit(state) or _read_position(entries, checkpoint, layout)
        except Exception as error:
            fault = f"The state is damaged ({error!r})"
    # Between epochs, and before the first item, there is no position to lose.
    problem = fault or (misfit if checkpoint.status == RUNNING else None)
    if problem and not restart_epoch:
        raise ValueError(f"{problem}. {RESTART_HINT}")
    if misfit:
        if checkpoint.position.origin or checkpoint.next_origin:
            warnings.warn(f"{misfit}, so pipes that change from epoch to epoch start as they were built.", stacklevel=3)
        checkpoint.position, checkpoint.next_origin = Position(), Origin()
    return checkpoint.restarted() if restart_epoch else checkpoint


def _load_part(state: Any, restart_epoch: bool) -> Checkpoint:
    """A state with keys left out, as torchdata 0.9.0 allowed. It starts a whole epoch."""
    problem = _version_fault(state.get("format_version", FORMAT_VERSION))
    if RUNNING in state.get("epoch_status", ()):
        problem = problem or "The state is damaged: it was saved in mid-epoch, and some of its keys are missing"
    if problem and not restart_epoch:
        raise ValueError(f"{problem}. {RESTART_HINT}")
    if RANDOMNESS_STATE_KEY_NAME not in state:
        return Checkpoint(state[SERIALIZED_DATAPIPE_KEY_NAME], state.get(READING_SERVICE_STATE_KEY_NAME), Seeding())
    if "epoch_status" not in state:
        warnings.warn("This state holds no position, so it starts a new epoch. Save all of its keys.", stacklevel=4)
    checkpoint = _read_common({"epoch_status": (NOT_STARTED, False, None), **state})
    return checkpoint.restarted() if restart_epoch else checkpoint


def _version_fault(version: Any) -> str | None:
    if version == FORMAT_VERSION:
        return None
    if isinstance(version, int) and version > FORMAT_VERSION:
        return f"The state's format version {version} is newer than this release's {FORMAT_VERSION}; upgrade to load it"
    return f"The state is damaged: its format version is {version!r}"


def _rank_misfit(state: Any) -> str | None:
    rank, world_size = rank_and_world_size()
    if state["world_size"] != world_size:
        return f"The state was saved by {state['world_size']} ranks, and this job has {world_size}"
    if world_size > 1 and f"rank_{rank}" not in state:
        return f"The state was saved by another rank, and has no position for rank {rank}"
    return None


def _is_from_upstream(state: Any) -> bool:
    pickles = [state[SERIALIZED_DATAPIPE_KEY_NAME], *(state.get(RANDOMNESS_STATE_KEY_NAME) or ())]
    modules = (
        b"torchdata.dataloader2.random._philox",
        b"torchdata.datapipes.iter.util",
        b"torchdata.datapipes.iter.load",
    )
    return any(module in part for part in pickles if isinstance(part, bytes) for module in modules)


def _read_common(entries: dict[str, Any]) -> Checkpoint:
    seed, is_pending, generator, first_generator = entries[RANDOMNESS_STATE_KEY_NAME]
    status, is_seeded, shared = entries["epoch_status"]
    return Checkpoint(
        entries[SERIALIZED_DATAPIPE_KEY_NAME],
        entries[READING_SERVICE_STATE_KEY_NAME],
        Seeding(seed, is_pending, pickle.loads(generator)),
        status,
        EpochSeeds(pickle.loads(first_generator)._state(), is_seeded, shared),
    )


def _read_position(entries: dict[str, Any], checkpoint: Checkpoint, layout: Layout) -> str | None:
    """Fill in the position. Returns how the saved layout differs from `layout`, if it does."""
    saved = pickle.loads(zlib.decompress(entries["position"]))
    if saved["checksums"] != (zlib.crc32(checkpoint.datapipe), _checksum(entries)):
        raise ValueError("the graph or the seeds are not those that the position was saved with")
    origin, items, main, progress = saved["position"]
    checkpoint.position = Position(
        _origin(*origin), items, Progress(*main), tuple(Progress(*each) for each in progress)
    )
    checkpoint.next_origin, checkpoint.sizes = _origin(*saved["next_origin"]), saved["sizes"]
    (workers, is_distributed), (saved_workers, was_distributed) = layout, saved["layout"]
    if saved_workers != workers:
        return f"The state was saved with {saved_workers} workers, and this loader has {workers}"
    if was_distributed != is_distributed:
        return f"The state was saved {'with' if was_distributed else 'without'} DistributedReadingService"
    return None
