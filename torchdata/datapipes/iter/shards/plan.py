"""Divides a source's line among the workers. It is arithmetic on positions, and knows nothing of their samples.

The *line* is the source's samples, pass after pass. A plan says what is left of it:

- `left` lists spans of positions, as start, stop, start, stop and so on. Laid end to end, they are cut into one equal
  share for each of the `workers`.
- In an endless plan, all passes from `next_pass` on follow. Each is cut into equal shares too. A worker takes the next
  share in each pass, so that all workers read equally many samples even from a source that has fewer than workers.
- `stretches` has the settings that fix the order of those positions; see `order.py`.

A worker's cursor is the number of positions that it has consumed. Checkpoints store plans, so this is a stored format.
"""

import itertools
from bisect import bisect_right
from collections.abc import Iterator, Sequence

from torchdata.datapipes.iter.seeking.source import Plan, share_of

# A half-open range of positions.
Span = tuple[int, int]

# The workers of an endless plan may be several passes apart in a tiny source. The passes that the slowest still owes
# are remembered up to about this many spans. Older ones are let go: by then each sample has come many times.
_MOST_OWED = 1 << 16


class _Left:
    def __init__(self, plan: Plan) -> None:
        self._spans = list(zip(plan["left"][::2], plan["left"][1::2], strict=True))
        self._before = [0, *itertools.accumulate(stop - start for start, stop in self._spans)]
        self._workers = plan["workers"]

    def share(self, worker: int) -> range:
        return share_of(self._before[-1], self._workers, worker)

    def spans(self, worker: int, consumed: int = 0) -> list[Span]:
        """What the worker has yet to read of its share."""
        rest, found = self.share(worker)[consumed:], []
        while rest:
            number = bisect_right(self._before, rest.start) - 1
            start = self._spans[number][0] + rest.start - self._before[number]
            found.append((start, min(self._spans[number][1], start + len(rest))))
            rest = rest[found[-1][1] - start :]
        return found


def _place(plan: Plan, worker: int, consumed: int) -> tuple[int, int]:
    """The pass in which a worker is after so many positions of whole passes, and its offset in its share of that."""
    total, workers = plan["total"], plan["workers"]
    # A worker's shares in successive passes have the lengths of successive shares of one endless line.
    position = (worker + plan["next_pass"]) * total // workers + consumed
    share = ((position + 1) * workers - 1) // total
    return share - worker, position - share * total // workers


def _span_in_pass(plan: Plan, worker: int, number: int, offset: int = 0) -> Span:
    share = share_of(plan["total"], plan["workers"], (worker + number) % plan["workers"])
    return number * plan["total"] + share.start + offset, number * plan["total"] + share.stop


def spans_of(plan: Plan, worker: int, consumed: int) -> Iterator[Span]:
    """The positions that a worker reads after its first `consumed`."""
    left = _Left(plan)
    yield from left.spans(worker, consumed)
    consumed = max(consumed - len(left.share(worker)), 0)
    while plan["next_pass"] is not None:
        start, stop = _span_in_pass(plan, worker, *_place(plan, worker, consumed))
        consumed += stop - start
        yield start, stop


def divided_anew(plan: Plan, consumed: Sequence[int], workers: int) -> Plan:
    """A plan for `workers` with all that the workers of `plan` have not consumed."""
    left, next_pass = _Left(plan), plan["next_pass"]
    spans = [span for worker, count in enumerate(consumed) for span in left.spans(worker, count)]
    if next_pass is not None and plan["total"]:
        beyond = [max(count - len(left.share(worker)), 0) for worker, count in enumerate(consumed)]
        places = [
            _place(plan, worker, count - 1) if count else (next_pass - 1, 0) for worker, count in enumerate(beyond)
        ]
        next_pass = max(number for number, _ in places) + 1
        oldest = max(next_pass - max(_MOST_OWED // len(consumed), 2), plan["next_pass"])
        for worker, (current, offset) in enumerate(places):
            for number in range(max(current, oldest), next_pass):
                spans.append(_span_in_pass(plan, worker, number, offset + 1 if number == current else 0))
    return {**plan, "workers": workers, "left": _dealt(_merged(spans), workers), "next_pass": next_pass}


def _merged(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, stop in sorted(spans):
        if start < stop:
            merged.append((merged.pop()[0] if merged and merged[-1][1] == start else start, stop))
    return merged


def _dealt(spans: list[Span], workers: int) -> list[int]:
    """The `left` of a plan that has these spans.

    Where it can, a worker begins at the start of a span, and so widens a gap that is there rather than making another.
    That keeps the number of spans near the number of workers, however often the layout changes.
    """
    left = _Left({"left": list(itertools.chain(*spans)), "workers": workers})
    starts, dealt = {start for start, _ in spans}, list[int]()
    for worker in range(workers):
        own = left.spans(worker)
        for start, stop in own if own and own[0][0] in starts else own[1:] + own[:1]:
            if dealt and dealt[-1] == start:
                dealt[-1] = stop
            else:
                dealt += start, stop
    return dealt
