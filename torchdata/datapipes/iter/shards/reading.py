"""Reads the samples of a share in its order, and checks the shards against their counts."""

import tarfile
import warnings
from bisect import bisect_right
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from torchdata.datapipes._io.redaction import public_name
from torchdata.datapipes._io.sources import read_ahead_bytes
from torchdata.datapipes.iter.shards.fetching import Opener, Opening, OpenShard, Stretch
from torchdata.datapipes.iter.shards.indexing import index_command, wrong_count
from torchdata.datapipes.iter.shards.locations import allows_threads, is_local
from torchdata.datapipes.iter.shards.order import Share, Span
from torchdata.datapipes.iter.shards.table import _ShardTable
from torchdata.datapipes.iter.shards.tar_format import TarFormat
from torchdata.datapipes.iter.tar.shard import ReadHistory, shard_samples

# None stands for a sample that damage has taken.
Sample = dict[str, Any] | None

_LEAST_WINDOW_BYTES = 3 << 20


class _Part(NamedTuple):
    """What a lane needs of one shard."""

    location: str
    samples: int
    # The number in the share of the shard's sample 0, and which of the shard's samples are needed.
    base: int
    spans: list[Span]
    opening: Opening


def _by_shard(share: Share, spans: list[Span]) -> Iterator[tuple[int, int, list[Span]]]:
    """For each shard that `spans` touch: which it is, the number in the share of its sample 0, and its own spans."""
    shard, base, end = -1, 0, 0
    own: list[Span] = []
    for start, stop in spans:
        while start < stop:
            if not own or start >= end:
                if own:
                    yield shard, base, own
                place = share.line.place_of(share.start + start)
                shard, base, end, own = place.shard, place.start - share.start, place.stop - share.start, []
            own.append((start - base, min(stop, end) - base))
            start = min(stop, end)
    if own:
        yield shard, base, own


class Reader:
    """Reads for one pass."""

    def __init__(self, table: _ShardTable, opener: Opener, history: ReadHistory) -> None:
        self._table, self._opener, self._history = table, opener, history

    def samples(self, share: Share, start: int, stop: int, spare: float) -> Generator[Sample, None, None]:
        """The samples at these positions of `share`. Up to `spare` others may be fetched, to save requests."""
        ends, needs = [end for _, end in share.lanes], share.needs(start, stop)
        window = max(read_ahead_bytes() // len(needs), _LEAST_WINDOW_BYTES)
        waiting: dict[int, Sample] = {}
        with ExitStack() as stack:
            lanes = []
            for spans in needs:
                parts = self._parts(share, spans, window, spare / sum(map(len, needs)))
                if first := next(parts, None):
                    stack.callback(first.opening.close)
                    first.opening.start()
                lanes.append(stack.enter_context(closing(self._lane(first, parts))))
            for number in share.samples(start, stop):
                if number not in waiting:
                    for read, waiting[read] in lanes[bisect_right(ends, number)]:
                        if read == number:
                            break
                yield waiting.pop(number)

    def _parts(self, share: Share, spans: list[Span], window: int, spare_per_span: float) -> Iterator[_Part]:
        for shard, base, own in _by_shard(share, spans):
            location, count = self._table.location(shard), self._table.count(shard)
            open_shard = partial(self._opener.open, location, count, own, window, spare_per_span * len(own))
            in_background = not is_local(location) and allows_threads(location) and read_ahead_bytes() > 0
            yield _Part(location, count.samples, base, own, Opening(open_shard, in_background))

    def _lane(self, part: _Part | None, later: Iterator[_Part]) -> Generator[tuple[int, Sample], None, None]:
        """The needed samples of one lane, with their numbers in the share."""
        while part is not None:
            following = next(later, None)
            try:
                with closing(part.opening.result()) as shard:
                    if following is not None and shard.source is not None:
                        shard.source.on_announced = following.opening.start
                    yield from self._needed(part, shard)
            except BaseException:
                if following is not None:
                    following.opening.close()
                raise
            part = following

    def _needed(self, part: _Part, shard: OpenShard) -> Generator[tuple[int, Sample], None, None]:
        numbers = chain.from_iterable(range(*span) for span in part.spans)
        number: int | None = next(numbers)
        for stretch in shard.stretches:
            with closing(self._checked(part, shard, stretch)) as samples:
                for read, sample in enumerate(samples, stretch.first):
                    if read == number:
                        number = next(numbers, None)
                        if number is None:
                            # The lane may not be resumed for long, and its neighbours can use the buffers.
                            samples.close()
                            shard.close()
                        yield part.base + read, sample
            if number is not None and number < stretch.last:
                # Damage has ended the shard.
                yield from ((part.base + lost, None) for lost in chain([number], numbers))
                return

    def _checked(self, part: _Part, shard: OpenShard, stretch: Stretch) -> Generator[dict[str, Any], None, None]:
        """The samples of `stretch`, or with tolerance those before damage. Any other number is an error."""
        damage: list[bool] = []
        on_skip = (lambda: damage.append(True)) if self._opener.tolerant else None
        samples = shard_samples(
            part.location, shard.source, start=stretch.start, end=stretch.end, on_skip=on_skip, history=self._history
        )
        found = stretch.first
        try:
            with closing(samples):
                for found, sample in enumerate(islice(samples, stretch.last - stretch.first), stretch.first + 1):
                    # Before the last sample is given out, since nobody need ask for another.
                    if found == stretch.last and (shard.has_offsets or found == part.samples) and next(samples, None):
                        fault = "the shard does not fit its index" if shard.has_offsets else "the shard has more"
                        raise wrong_count(part.location, f"it is {part.samples}, but {fault}")
                    yield sample
        except tarfile.ReadError as error:
            if not shard.has_offsets:
                raise
            command = index_command([part.location], "--force")
            raise tarfile.ReadError(f"{error} If only its index is stale, run: {command}") from error
        if found == stretch.last or damage:
            return
        if not (
            self._opener.tolerant and not TarFormat().scan(part.location, self._opener.options, tolerant=True).is_sound
        ):
            fault = "the shard does not fit its index" if shard.has_offsets else f"the shard has {found}"
            raise wrong_count(part.location, f"it is {part.samples}, but {fault}")
        warnings.warn(
            f"The tar archive {public_name(part.location)} is cut short after {found} of its {part.samples} samples. "
            "The others are skipped.",
            stacklevel=1,
        )
