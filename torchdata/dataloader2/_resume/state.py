"""The format of `DataLoader2.state_dict`; see docs/resuming.md. Later releases must read what this writes."""

import functools
import pickle
import warnings
import zlib
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from torchdata.dataloader2._resume import RESTART_HINT, gauges, logger
from torchdata.dataloader2._resume.carry import DECLARED, Changes, masked
from torchdata.dataloader2._resume.outline import SEEKS, Outline
from torchdata.dataloader2._resume.peers import unpack
from torchdata.dataloader2._resume.position import (
    EpochSeeds,
    Mark,
    Origin,
    Position,
    Progress,
    origin_from,
    plain,
    position_from,
)
from torchdata.dataloader2._resume.values import is_data, load_data
from torchdata.dataloader2.random import SeedGenerator
from torchdata.datapipes._ranks import rank_and_world_size

SERIALIZED_DATAPIPE_KEY_NAME = "serialized_datapipe"
READING_SERVICE_STATE_KEY_NAME = "reading_service_state"
RANDOMNESS_STATE_KEY_NAME = "randomness_state"
FORMAT_VERSION = 2

# An epoch is running from its first item on.
NOT_STARTED, STARTED, RUNNING, FINISHED = "not started", "started", "running", "finished"


class Place(NamedTuple):
    """A loader's place in a job."""

    workers: int
    is_distributed: bool
    # This rank's number among those that divide the data, and how many they are.
    rank: int
    ranks: int
    # Whether all ranks yield the same number of items.
    is_in_step: bool


@dataclass
class Seeding:
    """The user's seed, and what the next epoch goes on from."""

    seed: int | None = None
    # Whether `seed` has yet to take effect.
    is_pending: bool = True
    generator: SeedGenerator = field(default_factory=lambda: SeedGenerator(0))
    # The last epoch's `EpochSeeds.run`.
    run: tuple[int, int] | None = None
    # Whether the run began under format 1, whose way of seeding later passes it keeps.
    is_legacy: bool = False

    def next_epoch(self) -> EpochSeeds:
        if self.seed is None or self.is_pending:
            self.generator = SeedGenerator(self.seed)
            self.is_pending, self.run = self.seed is None, self.run if self.seed is None else None
        return EpochSeeds(
            self.generator._state(), self.seed is not None, None, self.run and (self.run[0], self.run[1] + 1)
        )


@dataclass
class Checkpoint:
    datapipe: bytes | None
    service_state: bytes | None
    seeding: Seeding
    # Of the last epoch that has started.
    status: str = NOT_STARTED
    seeds: EpochSeeds = field(default_factory=lambda: EpochSeeds((0, 0, 0, 0), False))
    position: Position = field(default_factory=Position)
    next_origin: Origin = field(default_factory=Origin)
    outline: Outline | None = None
    # What the ranks had last told each other: their positions or, after an epoch, what they carry into the next.
    peers: tuple[bytes, ...] = ()
    # Whether the consumer takes nothing more of this epoch, which has yet to run out.
    is_left: bool = False
    # Format 1 has these in place of an outline.
    sizes: dict[int, tuple[str, int]] = field(default_factory=dict)
    # Whether it was saved by this rank, under this layout.
    is_own: bool = True

    @property
    def is_under_way(self) -> bool:
        return self.status in (STARTED, RUNNING)

    def restarted(self) -> "Checkpoint":
        """At the start of the saved epoch."""
        status = NOT_STARTED if self.status == NOT_STARTED else STARTED
        position = Position(self.position.origin, is_legacy=self.position.is_legacy)
        peers = () if self.status == FINISHED else self.peers
        return replace(self, status=status, position=position, outline=None, sizes={}, peers=peers, is_left=False)


def write(checkpoint: Checkpoint, datapipe_crc: int, place: Place, seeks: bool) -> dict[str, Any]:
    rank, world_size = rank_and_world_size()
    seeding, seeds = checkpoint.seeding, checkpoint.seeds
    generators = seeding.generator, SeedGenerator._from_state(seeds.generator)
    common = {
        SERIALIZED_DATAPIPE_KEY_NAME: checkpoint.datapipe,
        READING_SERVICE_STATE_KEY_NAME: checkpoint.service_state,
        RANDOMNESS_STATE_KEY_NAME: (seeding.seed, seeding.is_pending, *(pickle.dumps(each, 4) for each in generators)),
        "epoch_status": (checkpoint.status, seeds.is_seeded, seeds.shared),
    }
    position, next_origin = checkpoint.position, checkpoint.next_origin
    if checkpoint.datapipe is None:
        position, next_origin = as_data(position), as_data(Position(next_origin)).origin
    fields = {
        "layout": tuple(place),
        "checksums": (datapipe_crc, _checksum(common)),
        "position": plain(position),
        "next_origin": plain(next_origin),
        "outline": checkpoint.outline,
        "sizes": checkpoint.sizes,
        "runs": (seeding.run, seeds.run, seeding.is_legacy),
        "is_left": checkpoint.is_left,
        "peers": list(map(len, checkpoint.peers)),
    }
    # The peers' positions are compressed already, and follow the compressed stream.
    packed = b"".join([zlib.compress(pickle.dumps(fields, 4), 1), *checkpoint.peers])
    # torch.distributed.checkpoint keeps one copy of each key, so all that may differ by rank is under the rank's own.
    own = {"position": packed, **(common if world_size > 1 else {})}
    state = {**common, "format_version": FORMAT_VERSION, "world_size": world_size, f"rank_{rank}": own}
    if seeks:
        # It also loads only the keys that a rank asks for, and a rank that is new to the job has none of its own.
        without_graph = {key: value for key, value in common.items() if key != SERIALIZED_DATAPIPE_KEY_NAME}
        state["any_rank"] = pickle.dumps({**without_graph, "position": packed}, 4)
    return state


def _checksum(entries: dict[str, Any]) -> int:
    seed, is_pending, *generators = entries[RANDOMNESS_STATE_KEY_NAME]
    return zlib.crc32(b"".join([repr((seed, is_pending, *entries["epoch_status"])).encode(), *generators]))


def as_data(position: Position, with_text: bool = False) -> Position:
    """`position` without the values whose loading would run code, nor the text that a search has found."""

    def changes(found: Changes) -> Changes:
        kept: Changes = {}
        for path, value in found.items():
            shown = path if with_text else masked(path)
            is_safe = value is not None and shown == path and _is_data(value, with_text or path[-1] == DECLARED)
            kept[shown] = value if is_safe else None
        return kept

    def progress(each: Progress) -> Progress:
        if each.mark is None or each.mark.readings is None:
            return each
        readings = {name: changes(v) if name.startswith(gauges.STATE) else v for name, v in each.readings.items()}
        return each._replace(mark=each.mark._replace(readings=readings))

    origin = position.origin._replace(changes=tuple(map(changes, position.origin.changes)))
    return position._replace(
        origin=origin, main=progress(position.main), workers=tuple(map(progress, position.workers))
    )


# A state may be taken at every step, and most values stay the same for a whole epoch.
_is_data = functools.lru_cache(maxsize=64)(is_data)


def load(state: Any, place: Place, restart_epoch: bool) -> Checkpoint:
    """What a loader in this place is to do with `state`. Runs no code, and raises ValueError if it does not fit."""
    if not hasattr(state, "keys") or SERIALIZED_DATAPIPE_KEY_NAME not in state:
        raise ValueError(f"This is no state of a DataLoader2: it has no {SERIALIZED_DATAPIPE_KEY_NAME!r}.")
    version = state.get("format_version")
    if version is None and _is_from_upstream(state):
        raise ValueError(
            "This state was written by torchdata 0.9.0 or earlier. It names modules that no longer exist and holds no "
            "position, so it cannot be loaded. Build the loader anew, and give it the same seed."
        )
    fault = _version_fault(state.get("format_version", FORMAT_VERSION))
    try:
        if "format_version" not in state or RANDOMNESS_STATE_KEY_NAME not in state:
            entries, checkpoint = None, _read_part(state)
            if RUNNING in state.get("epoch_status", ()):
                fault = fault or "The state is damaged: it was saved in mid-epoch, and some of its keys are missing"
        else:
            checkpoint = _read_common(entries := _entries(state))
    except Exception as error:
        fault = fault or f"The state is damaged ({error!r}); load an earlier one"
        raise ValueError(f"{fault}. Not even `restart_epoch=True` can use it.") from error
    misfit = None
    if fault is None and entries is not None:
        try:
            misfit = _read_position(entries, checkpoint, place, restart_epoch)
        except Exception as error:
            fault = f"The state is damaged ({error!r})"
            checkpoint.position, checkpoint.next_origin, checkpoint.peers = Position(), Origin(), ()
    # Between epochs, and before the first item, there is no position to lose.
    problem = fault or (misfit if checkpoint.status == RUNNING and not checkpoint.is_left else None)
    if problem and not restart_epoch:
        raise ValueError(f"{problem}. {RESTART_HINT}")
    if misfit:
        _warn_of_lost_variables(checkpoint, misfit)
        checkpoint.position, checkpoint.next_origin, checkpoint.peers = Position(), Origin(), ()
        checkpoint.status, checkpoint.is_left = FINISHED if checkpoint.is_left else checkpoint.status, False
    return checkpoint.restarted() if restart_epoch else checkpoint


def _entries(state: Any) -> dict[str, Any]:
    """The state as this rank saved it, or else as any rank did."""
    rank, world_size = rank_and_world_size()
    saved = state.get("world_size")
    keys = [key for key in state if isinstance(key, str) and key[:5] == "rank_" and key[5:].isdecimal()]
    # After a partial load through torch.distributed.checkpoint, a new rank's key holds what its own loader put there.
    keys = [key for key in keys if isinstance(saved, int) and int(key[5:]) < saved and isinstance(state[key], dict)]
    if saved == world_size and f"rank_{rank}" in keys:
        return {**state, **state[f"rank_{rank}"], "rank": rank}
    if keys:
        return {**state, **state[keys[0]], "rank": int(keys[0][5:])}
    return {**state, **(load_data(state["any_rank"]) if "any_rank" in state else {}), "rank": None}


def _read_part(state: Any) -> Checkpoint:
    """A state with keys left out, as torchdata 0.9.0 allowed. It starts a whole epoch."""
    if RANDOMNESS_STATE_KEY_NAME not in state:
        return Checkpoint(state[SERIALIZED_DATAPIPE_KEY_NAME], state.get(READING_SERVICE_STATE_KEY_NAME), Seeding())
    if "epoch_status" not in state:
        warnings.warn("This state holds no position, so it starts a new epoch. Save all of its keys.", stacklevel=4)
    return _read_common({"epoch_status": (NOT_STARTED, False, None), **state})


def _version_fault(version: Any) -> str | None:
    if type(version) is int and version > FORMAT_VERSION:
        return f"The state's format version {version} is newer than this release's {FORMAT_VERSION}; upgrade to load it"
    return None if type(version) is int and version > 0 else f"The state is damaged: its format version is {version!r}"


def _is_from_upstream(state: Any) -> bool:
    randomness = state.get(RANDOMNESS_STATE_KEY_NAME)
    pickles = [state[SERIALIZED_DATAPIPE_KEY_NAME], *(randomness if isinstance(randomness, (list, tuple)) else ())]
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
        Seeding(seed, is_pending, SeedGenerator._from_state(load_data(generator)._state())),
        status,
        EpochSeeds(load_data(first_generator)._state(), is_seeded, shared),
    )


# No position comes near this size.
_MOST_UNPACKED_BYTES = 2**30


def _read_position(entries: dict[str, Any], checkpoint: Checkpoint, place: Place, restart_epoch: bool) -> str | None:
    """Fill in the position for `place`. Returns why the saved one does not fit it, if it does not."""
    rank, world_size = rank_and_world_size()
    saved_world = entries["world_size"]
    other_world = f"The state was saved by {saved_world} ranks, and this job has {world_size}"
    if "position" not in entries and saved_world != world_size:
        return other_world
    unpacker = zlib.decompressobj()
    saved = load_data(unpacker.decompress(entries["position"], _MOST_UNPACKED_BYTES))
    graph = checkpoint.datapipe
    if not unpacker.eof or saved["checksums"] != (0 if graph is None else zlib.crc32(graph), _checksum(entries)):
        raise ValueError("the graph or the seeds are not those that the position was saved with")
    checkpoint.position, checkpoint.next_origin = position_from(saved["position"]), origin_from(saved["next_origin"])
    checkpoint.sizes = saved["sizes"]
    if "outline" in saved:
        then = Place(*saved["layout"])
        checkpoint.outline, checkpoint.is_left = saved["outline"], saved["is_left"]
        checkpoint.seeding.run, run, checkpoint.seeding.is_legacy = saved["runs"]
        checkpoint.seeds = checkpoint.seeds._replace(run=run)
        checkpoint.peers = _split(unpacker.unused_data, saved["peers"])
    else:
        workers, is_distributed = saved["layout"]
        saver, ranks = (entries["rank"], saved_world) if is_distributed else (0, 1)
        then = Place(workers, is_distributed, saver, ranks, True)
        checkpoint.position, checkpoint.seeding.is_legacy = _from_format_1(checkpoint.position), True
    _check_shape(checkpoint)
    misfit = None
    if then.ranks != place.ranks and then.is_distributed and place.is_distributed:
        misfit = f"The state was saved by {then.ranks} ranks, and this job has {place.ranks}"
    elif saved_world != world_size and not (then.is_distributed and place.is_distributed):
        misfit = other_world
    elif then.workers != place.workers:
        misfit = f"The state was saved with {then.workers} workers, and this loader has {place.workers}"
    elif then.is_distributed != place.is_distributed:
        misfit = f"The state was saved {'with' if then.is_distributed else 'without'} DistributedReadingService"
    elif not place.is_distributed and entries["rank"] != rank:
        # Nothing says that the other rank's loader reads the same data from the same seed.
        misfit = f"The state was saved by another rank, and has no position for rank {rank}"
    checkpoint.is_own = not misfit and then.rank == place.rank and entries["rank"] == rank
    if misfit and checkpoint.position.shares and not restart_epoch and (place.is_distributed or world_size == 1):
        _warn_of_lost_variables(checkpoint, misfit)
        checkpoint.position, checkpoint.peers = _cut_again(checkpoint.position, place), ()
        return None
    return misfit or (None if then.rank == place.rank else _for_this_rank(checkpoint, then, place, restart_epoch))


def _check_shape(checkpoint: Checkpoint) -> None:
    """Raise now, while it counts as damage, what reading these records would raise later."""
    as_data(checkpoint.position)
    as_data(Position(checkpoint.next_origin))
    for kind, name, settings in checkpoint.outline or ():
        if not (type(kind) is type(name) is str and type(settings) is dict and type(settings.get("size", 0)) is int):
            raise TypeError("the outline of the pipeline is malformed")
    if not all(type(name) is str and type(size) is int for name, size in checkpoint.sizes.values()):
        raise TypeError("the sizes of the sources are malformed")


def _split(data: bytes, sizes: list[int]) -> tuple[bytes, ...]:
    parts, start = [], 0
    for size in sizes:
        parts.append(data[start : (start := start + size)])
    if start != len(data):
        raise ValueError("the other ranks' positions are cut short")
    return tuple(parts)


def _from_format_1(position: Position) -> Position:
    # Where the workers did the replay, the main process's count was left at 0.
    main = position.main._replace(items=position.items)
    return position._replace(main=main, is_legacy=True)


def _from_shares(position: Position, place: Place) -> Position:
    """This rank's position, given only how far each share of the source has come."""
    width, items = max(place.workers, 1), position.items
    own = [divmod(number, 2) for number in position.shares[place.rank * width :][:width]]
    if not place.workers:
        return position._replace(main=Progress(items, Mark(items, {}, {gauges.TAKEN: own[0][0]})), workers=())
    # The workers' own counts only tell whose turn is next.
    workers = tuple(Progress(turn, Mark(turn, {}, {gauges.TAKEN: samples})) for samples, turn in own)
    return position._replace(main=Progress(items), workers=workers)


def _cut_again(position: Position, place: Place) -> Position:
    """The rest of the epoch, divided among the shares of another layout."""
    cuts = (*position.cuts, tuple(number // 2 for number in position.shares))
    shares = (0,) * (place.ranks * max(place.workers, 1))
    return _from_shares(Position(items=position.items, cuts=cuts, shares=shares), place)


def _for_this_rank(checkpoint: Checkpoint, then: Place, place: Place, restart_epoch: bool) -> str | None:
    """Make another rank's position into this one's. Returns why that cannot be done, if it cannot."""
    saved, other = checkpoint.position, f"The state was saved by rank {then.rank}"
    told = unpack(checkpoint.peers[place.rank]) if checkpoint.peers else None
    if checkpoint.status == FINISHED:
        checkpoint.next_origin, told = told.origin if told else checkpoint.next_origin, None
        is_guessed = bool(checkpoint.next_origin) and not checkpoint.peers
    else:
        is_guessed = bool(saved.origin) and told is None
    if is_guessed:
        warnings.warn(
            f"{other}, so this rank's pipes and functions take over what earlier epochs had changed in that rank's. "
            f"If that differs by rank, save each rank's state, and merge the dicts.",
            stacklevel=1,
        )
    if not place.workers and not restart_epoch and saved.main.mark and saved.main.mark.generators != {}:
        logger.warning(
            "%s, whose pipeline shared the global generators with its training loop. This rank gets the right samples "
            "unless a random stage picks them, but may get other random numbers. Use workers to avoid that.",
            other,
        )
    if saved.shares and not restart_epoch:
        _warn_of_lost_variables(replace(checkpoint, position=saved._replace(origin=Origin())), other)
        checkpoint.position = _from_shares(saved._replace(origin=told.origin if told else saved.origin), place)
        return None
    if checkpoint.outline and checkpoint.outline[0][0] == SEEKS and saved.items:
        return f"{other} after another rank had left the job, and has no position for rank {place.rank}"
    if saved.items and not restart_epoch:
        if not then.is_in_step:
            warnings.warn(
                f"{other}, under `uneven='keep'`, so this rank goes on after as many items as that rank had taken. "
                f"If the ranks were not in step, save each rank's state, and merge the dicts.",
                stacklevel=1,
            )
        if told is None or not told.items:
            logger.warning(
                "Resuming replays the skipped items in full, because the state holds only rank %d's position. Save "
                "each rank's state and merge the dicts, or use TarSamples.",
                then.rank,
            )
    # The ranks yield their items in step, so this one had come as far as the other.
    start = told or Position(saved.origin, main=Progress(first_globals=saved.main.first_globals))
    checkpoint.position = start._replace(items=saved.items, is_legacy=saved.is_legacy)
    return None


def _warn_of_lost_variables(checkpoint: Checkpoint, reason: str) -> None:
    position = checkpoint.position
    readings = (item for each in (position.main, *position.workers) for item in each.readings.items())
    if position.origin or checkpoint.next_origin or any(v for name, v in readings if name.startswith(gauges.STATE)):
        warnings.warn(
            f"{reason}, so pipes and functions that change as they run start as they were built.", stacklevel=1
        )
