"""What the ranks tell each other, so that the state of any one of them resumes all."""

import pickle
import zlib
from collections.abc import Callable
from functools import reduce
from operator import and_
from typing import Any

from torchdata.dataloader2._resume.carry import may_carry
from torchdata.dataloader2._resume.position import Origin, Position, plain, position_from
from torchdata.dataloader2._resume.shortcuts import seeks
from torchdata.dataloader2._resume.values import load_data
from torchdata.dataloader2.graph.utils import pipes_of
from torchdata.dataloader2.reading_service.layout import hooks_of, layout_of, ranked_members
from torchdata.datapipes._traits import traits_of

# Every rank's state holds all ranks' positions, unless they take more than this together.
_MOST_BYTES = 2**20


def unpack(told: bytes) -> Position:
    return position_from(load_data(zlib.decompress(told)))


class Peers:
    """All ranks make each call. Without `DistributedReadingService`, or on one rank, the calls do nothing.

    `datapipe` is the graph as it was built. `stored` gives a position in the form that a state may hold.
    """

    def __init__(self, datapipe: Any, service: Any, stored: Callable[[Position], Position]) -> None:
        self._services, self._stored = ranked_members(service), stored
        self._service = self._services[0] if self._services else None
        self.size = 1 if self._service is None else self._service._place()[1]
        # The pipe that takes the vote on each item.
        self.sync: Any = None if self._service is None else self._service._datapipe
        self.has_memory = self._has_seeking_source = self._is_too_large = False
        if self.size > 1:
            self._agree(datapipe, service)

    def _agree(self, datapipe: Any, service: Any) -> None:
        traits, hooks = list(map(traits_of, pipes_of(datapipe))), hooks_of(service).values()
        width = max(layout_of(service).workers, 1) if seeks(datapipe) else 0
        has_memory = bool(hooks) or may_carry(datapipe, ()) or any(each.cache for each in traits)
        has_seeking_source = any(each.seeks for each in traits)
        least, most, memory, seeking = self._group.lowest([width, -width, -has_memory, -has_seeking_source])
        if least != -most:
            raise ValueError(
                f"The ranks divide one source among their workers, so each needs the same pipeline and the same "
                f"number of workers, but they have from {least} to {-most}."
            )
        self.sync._width, self.has_memory, self._has_seeking_source = width, bool(memory), bool(seeking)

    @property
    def _group(self) -> Any:
        assert self._service is not None
        return self._service._group

    @property
    def votes_on_all(self) -> bool:
        """Whether all ranks yield the same number of items, in step."""
        return self.size > 1 and self.sync._uneven != "keep"

    @property
    def shared_seed(self) -> int | None:
        return None if self._service is None else self._service._shared_seed

    def use_seed(self, seed: int | None) -> None:
        """Have the ranks start the next epoch from this seed, without asking each other. None to ask."""
        for service in self._services:
            service._known_seed = seed

    def report_failure(self) -> None:
        for service in self._services:
            service._report_failure()

    def first_run(self, run: tuple[int, int]) -> tuple[int, int]:
        """The first rank's seed and epoch number, which differ if only some ranks have called `seed`."""
        return load_data(self._group.broadcast(pickle.dumps(run), 0)) if self._has_seeking_source else run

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
        packed = zlib.compress(pickle.dumps(plain(self._stored(position)), 4), 1)
        told = self._group.gather(packed, _MOST_BYTES)
        self._is_too_large = not told
        return tuple(told)
