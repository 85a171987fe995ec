"""What the ranks tell each other as an epoch starts, and so that the state of any one of them resumes all."""

import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from operator import and_
from typing import Any

from torchdata.dataloader2._resume.carry import may_carry
from torchdata.dataloader2._resume.records import (
    NOT_STARTED,
    Checkpoint,
    EpochSeeds,
    Origin,
    Position,
    from_plain,
    to_plain,
)
from torchdata.dataloader2._resume.values import load_data
from torchdata.dataloader2.graph.utils import pipes_of
from torchdata.dataloader2.random import SeedGenerator
from torchdata.dataloader2.reading_service.layout import hooks_of, ranked_member
from torchdata.datapipes._hashing import digest
from torchdata.datapipes._ranks import rank_and_world_size
from torchdata.datapipes._traits import traits_of

# Every rank's state holds all ranks' positions, unless they take more than this together.
_MOST_BYTES = 2**20
# In a search for the lowest number, this is no answer.
_NOTHING = 2**62


def pack(position: Position) -> bytes:
    # All ranks have the same plans and records.
    return zlib.compress(pickle.dumps(to_plain(position._replace(plans=(), ranks=())), 4), 1)


def unpack(told: bytes) -> Position:
    return from_plain(Position, load_data(zlib.decompress(told)))


class Peers:
    """All ranks make each call. Without `DistributedReadingService`, or on one rank, the calls do nothing.

    `datapipe` is the graph as it was built. `stored` gives a position in the form that a state may hold.
    """

    def __init__(self, datapipe: Any, service: Any, stored: Callable[[Position], Position]) -> None:
        self._service, self._stored = ranked_member(service), stored
        self.size, self.lockstep = 1, None
        if self._service is not None:
            assert self._service.group is not None
            self._group = self._service.group
            self.size, self.lockstep = self._group.size, self._service.lockstep
        self.has_memory = self._is_too_large = False
        if self.size > 1:
            hooks, has_cache = hooks_of(service), any(traits_of(pipe).cache for pipe in pipes_of(datapipe))
            self.has_memory = bool(self._group.lowest([-(bool(hooks) or has_cache or may_carry(datapipe))])[0])

    def compare_states(self, loaded: Checkpoint | None) -> None:
        """Before the first epoch: raise unless all ranks have loaded the same state, or none."""
        if self.size == 1:
            return
        own, goes_on = 0, loaded is not None and loaded.is_under_way
        if loaded is not None and loaded.status != NOT_STARTED:
            step = [goes_on, goes_on and loaded.position.items] if loaded.layout.is_in_step else None
            own = digest([loaded.seeds.generator if loaded.seeds.shared is None else loaded.seeds.shared, step])
        least, most, any_goes_on = self._group.lowest([own, -own, -goes_on])
        if least != -most:
            fault = "different states" if least else "a state on some ranks, and none on others"
            raise ValueError(
                f"The ranks have loaded {fault}, so they would lose and repeat samples. Call `load_state_dict` on "
                f"every rank, with a state from the same step."
            )
        if any_goes_on and not goes_on:
            # With `uneven="keep"`, this rank had finished the epoch that the others are about to resume.
            self.confirm_start(None)

    def with_shared_seed(self, seeds: EpochSeeds) -> EpochSeeds:
        if self._service is None or seeds.shared is not None:
            return seeds
        own = SeedGenerator._from_state(seeds.generator).generate_shared_seed()
        return seeds._replace(shared=self._group.first_seed(own))

    def use_seed(self, seeds: EpochSeeds) -> None:
        if self._service is not None:
            self._service.next_seed = seeds.shared

    def confirm_start(self, plans: Any) -> None:
        """Raise unless the epoch has started on all ranks, with the same `plans`. None agrees with any."""
        if self.size == 1:
            return
        own = [_NOTHING, _NOTHING] if plans is None else [digest(plans), -digest(plans)]
        failed, least, most = self._group.lowest([_NOTHING, *own])
        if failed != _NOTHING:
            raise RuntimeError(f"The epoch could not start: the pipeline failed on rank {failed}. See its error.")
        if least != -most:
            raise ValueError(
                "The ranks divide one source among them, but plan this epoch differently, so they would lose and "
                "repeat samples. Give each the same shards in the same order, the same settings and the same number "
                "of workers."
            )

    def report_failure(self) -> None:
        """In place of `confirm_start`."""
        # The error at hand says more than a dead rank would.
        with suppress(RuntimeError):
            if self.size > 1:
                self._group.lowest([rank_and_world_size()[0], _NOTHING, _NOTHING])

    def common_bits(self, numbers: list[int]) -> list[int]:
        if not self.has_memory:
            return numbers
        columns = zip(*map(load_data, self._group.gather(pickle.dumps(numbers))), strict=True)
        return [reduce(and_, column) for column in columns]

    def share_origin(self, origin: Origin) -> tuple[bytes, ...]:
        self._is_too_large = False
        return self.share(Position(origin)) if self.has_memory else ()

    def share(self, position: Position) -> tuple[bytes, ...]:
        """Each rank's position, for `unpack`. Empty if they are too large."""
        if self._is_too_large:
            return ()
        position = position._replace(origin=position.origin._replace(plans=()))
        told = self._group.gather(pack(self._stored(position)), _MOST_BYTES)
        self._is_too_large = not told
        return tuple(told)
