"""Writes and reads `DataLoader2.state_dict`; see docs/resuming.md. Later releases must read what this writes.

The entry `position` of any one rank holds the whole checkpoint, so that it does not matter from which ranks
`torch.distributed.checkpoint` takes the other keys. That library loads only the keys that a new loader's state has, so
the set of keys stays the same from format to format.
"""

import functools
import pickle
import warnings
import zlib
from collections.abc import Mapping
from typing import Any

from torchdata.dataloader2._resume import RESTART_HINT
from torchdata.dataloader2._resume.carry import DECLARED, Changes, masked
from torchdata.dataloader2._resume.records import (
    NOT_STARTED,
    RUNNING,
    Checkpoint,
    EpochSeeds,
    Layout,
    Origin,
    Position,
    Progress,
    from_plain,
    to_plain,
)
from torchdata.dataloader2._resume.values import is_data, load_data
from torchdata.dataloader2.random import SeedGenerator

SERIALIZED_DATAPIPE_KEY_NAME = "serialized_datapipe"
READING_SERVICE_STATE_KEY_NAME = "reading_service_state"
RANDOMNESS_STATE_KEY_NAME = "randomness_state"
FORMAT_VERSION = 3

# No position comes near this size.
_MOST_UNPACKED_BYTES = 2**30

State = Mapping[str, Any]


def write(checkpoint: Checkpoint, datapipe_crc: int, seeks: bool) -> dict[str, Any]:
    seeds, layout = checkpoint.seeds, checkpoint.layout
    generators = (pickle.dumps(SeedGenerator._from_state(each), 4) for each in (checkpoint.generator, seeds.generator))
    common = {
        SERIALIZED_DATAPIPE_KEY_NAME: checkpoint.datapipe,
        READING_SERVICE_STATE_KEY_NAME: checkpoint.service_state,
        RANDOMNESS_STATE_KEY_NAME: (checkpoint.seed, checkpoint.is_pending, *generators),
        "epoch_status": (checkpoint.status, seeds.is_seeded, seeds.shared),
    }
    if checkpoint.datapipe is None:
        checkpoint = only_data(checkpoint)
    fields = to_plain(checkpoint._replace(datapipe=None, peers=()))
    record = {"checkpoint": fields, "graph": datapipe_crc, "peers": list(map(len, checkpoint.peers))}
    # The peers' positions are compressed already, and follow the compressed stream.
    packed = b"".join([zlib.compress(pickle.dumps(record, 4), 1), *checkpoint.peers])
    own = {"position": packed, **(common if layout.world_size > 1 else {})}
    state = {
        **common,
        "format_version": FORMAT_VERSION,
        "world_size": layout.world_size,
        f"rank_{layout.job_rank}": own,
    }
    # This is for a rank that is new to the job, and so has no key of its own.
    return {**state, "any_rank": packed} if seeks else state


def only_data(checkpoint: Checkpoint, with_text: bool = False) -> Checkpoint:
    next_origin = position_as_data(Position(checkpoint.next_origin), with_text).origin
    return checkpoint._replace(position=position_as_data(checkpoint.position, with_text), next_origin=next_origin)


def position_as_data(position: Position, with_text: bool = False) -> Position:
    """`position` without the values whose loading would run code, nor text that may be a credential."""
    origin = position.origin._replace(changes=tuple(_safe(each, with_text) for each in position.origin.changes))
    main, *workers = (_with_safe_memory(each, with_text) for each in (position.main, *position.workers))
    return position._replace(origin=origin, main=main, workers=tuple(workers))


def _with_safe_memory(progress: Progress, with_text: bool) -> Progress:
    if (memory := progress.memory) is None or not memory.changes:
        return progress
    return progress._replace(memory=memory._replace(changes=_safe(memory.changes, with_text)))


def _safe(changes: Changes, with_text: bool) -> Changes:
    kept: Changes = {}
    for path, value in changes.items():
        shown = path if with_text else masked(path)
        is_safe = value is not None and shown == path and _is_data(value, with_text or path[-1] == DECLARED)
        kept[shown] = value if is_safe else None
    return kept


# A state may be taken at every step, and most values stay the same for a whole epoch.
_is_data = functools.lru_cache(maxsize=64)(is_data)


def version_of(state: Any) -> Any:
    """The state's format version. Raises for what is no state of ours."""
    if not hasattr(state, "keys") or SERIALIZED_DATAPIPE_KEY_NAME not in state:
        raise ValueError(f"This is no state of a DataLoader2: it has no {SERIALIZED_DATAPIPE_KEY_NAME!r}.")
    randomness = state.get(RANDOMNESS_STATE_KEY_NAME)
    pickles = [state[SERIALIZED_DATAPIPE_KEY_NAME], *(randomness if isinstance(randomness, (list, tuple)) else ())]
    modules = b"dataloader2.random._philox", b"torchdata.datapipes.iter.util", b"torchdata.datapipes.iter.load"
    if "format_version" not in state and any(m in part for part in pickles if type(part) is bytes for m in modules):
        raise ValueError(
            "This state was written by torchdata 0.9.0 or earlier. It names modules that no longer exist and holds no "
            "position, so it cannot be loaded. Build the loader anew, and give it the same seed."
        )
    return state.get("format_version", FORMAT_VERSION)


def entries_of(state: State, layout: Layout) -> list[dict[str, Any]]:
    """The state as each rank saved it, this rank's first. Each has the saver's number under "rank"."""
    size, found = state.get("world_size"), []
    # After a partial load through torch.distributed.checkpoint, the keys that were not saved hold the new loader's.
    for rank in range(size) if type(size) is int and size <= 2**20 else ():
        if isinstance(own := state.get(f"rank_{rank}"), dict):
            found.append({**state, **(own if size > 1 else {"position": own.get("position")}), "rank": rank})  # type: ignore[operator]
    return sorted(found, key=lambda entry: entry["rank"] != layout.job_rank)


def unpacked(packed: bytes) -> tuple[Any, tuple[bytes, ...]]:
    """The data in a `position` entry, and the other ranks' positions that follow it."""
    unpacker = zlib.decompressobj()
    record = load_data(unpacker.decompress(packed, _MOST_UNPACKED_BYTES))
    rest, peers, start = unpacker.unused_data, [], 0
    for size in record.get("peers", ()):
        peers.append(rest[start : (start := start + size)])
    if not unpacker.eof or start != len(rest):
        raise ValueError("it is cut short")
    return record, tuple(peers)


def read(state: State, layout: Layout) -> Checkpoint:
    """The checkpoint that this rank has saved, or else any other. It runs no code."""
    if "format_version" not in state:
        if RUNNING in state.get("epoch_status", ()):
            raise ValueError("it was saved in mid-epoch, and some of its keys are missing")
        if RANDOMNESS_STATE_KEY_NAME in state and "epoch_status" not in state:
            warnings.warn("This state holds no position, so it starts a new epoch. Save all of its keys.", stacklevel=4)
        return read_seeds(state, layout)
    if not entries_of(state, layout) and "any_rank" not in state:
        raise ValueError(f"it has no key 'rank_{layout.job_rank}', nor another rank's. Load the whole of a saved state")
    first, *others = entries_of(state, layout) or [{**state, "position": state["any_rank"]}]
    checkpoint = _read_entry(first)
    if checkpoint.layout.is_in_step or not checkpoint.position.ranks:
        return checkpoint
    # Ranks that are not in step know only for themselves where they were when they saved.
    ranks = list(checkpoint.position.ranks)
    for other in map(_read_entry, others):
        if other.seeds.shared == checkpoint.seeds.shared and len(other.position.ranks) == len(ranks):
            ranks[other.layout.rank] = other.position.ranks[other.layout.rank]
    return checkpoint._replace(position=checkpoint.position._replace(ranks=tuple(ranks)))


def _read_entry(entry: State) -> Checkpoint:
    (record, peers), graph = unpacked(entry["position"]), entry[SERIALIZED_DATAPIPE_KEY_NAME]
    if record["graph"] != zlib.crc32(graph or b""):
        raise ValueError("the graph is not the one that the position was saved with")
    return from_plain(Checkpoint, record["checkpoint"])._replace(datapipe=graph, peers=peers)


def read_seeds(state: State, layout: Layout) -> Checkpoint:
    """What the keys that torchdata 0.9.0 had can tell: the graph and the seeds, as far as they are there."""
    checkpoint = Checkpoint(
        state[SERIALIZED_DATAPIPE_KEY_NAME], state.get(READING_SERVICE_STATE_KEY_NAME), layout=layout
    )
    if RANDOMNESS_STATE_KEY_NAME not in state:
        return checkpoint
    seed, is_pending, generator, first_generator = state[RANDOMNESS_STATE_KEY_NAME]
    status, is_seeded, shared = state.get("epoch_status", (NOT_STARTED, False, None))
    seeds = EpochSeeds(load_data(first_generator)._state(), is_seeded, shared=shared)
    return checkpoint._replace(
        seed=seed, is_pending=is_pending, generator=load_data(generator)._state(), status=status, seeds=seeds
    )


def salvaged(state: State, layout: Layout, error: Exception | None, restart_epoch: bool) -> Checkpoint:
    """For a state whose position cannot be read: its seeds, if the user has asked to restart the epoch."""
    version = state.get("format_version", FORMAT_VERSION)
    fault = f"The state is damaged ({error!r})" if error else f"The state is damaged: its format version is {version!r}"
    if type(version) is int and version > FORMAT_VERSION:
        fault = (
            f"The state's format version {version} is newer than this release's {FORMAT_VERSION}; upgrade to load it"
        )
    try:
        checkpoint = read_seeds([*entries_of(state, layout), state][0], layout)
    except Exception as second:
        raise ValueError(f"{fault}. Not even `restart_epoch=True` can use it; load an earlier one.") from second
    if not restart_epoch:
        raise ValueError(f"{fault}. {RESTART_HINT}") from error
    return checkpoint._replace(position=Position(Origin(may_lose=True)))
