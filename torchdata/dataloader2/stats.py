"""What `DataLoader2.stats` returns."""

from collections.abc import Iterator
from time import perf_counter
from typing import Any

from torchdata.dataloader2._run.profile import Row

__all__ = ["Stats"]


class Stats(dict[str, Any]):
    """A plain dict that prints as a table.

    `left_over` counts this rank's items that were too few for another step of all ranks. With a `Mix`, `sources` has
    the `samples` and `passes` of each source. The other keys need `profile=True`. `stages` lists a dict for each stage,
    from the source on: `name`, `items`, `seconds` (its own time, summed over workers), `share` (of all stages' time)
    and `skipped`. `skipped` is their sum, and `wait_seconds` is how long the training loop has waited for the loader.
    """

    def __missing__(self, key: str) -> Any:
        is_measured = key in ("stages", "skipped", "wait_seconds")
        raise KeyError(f"{key} needs a loader that was made with `profile=True`." if is_measured else key)

    def __str__(self) -> str:
        lines = []
        if "stages" in self:
            width = max(len(name) for name in ["stage", *(stage["name"] for stage in self["stages"])])
            lines = [f"{'stage':<{width}}  {'items':>11}  {'own time':>10}  {'share':>6}  {'skipped':>7}"]
            lines += [
                f"{stage['name']:<{width}}  {stage['items']:>11,}  {stage['seconds']:>8.3f} s  {stage['share']:>6.1%}  "
                f"{stage['skipped'] or '':>7}".rstrip()
                for stage in self["stages"]
            ]
            lines.append(f"The training loop waited {self['wait_seconds']:.3f} s. Skipped: {self['skipped']:,}.")
        for name, source in self.get("sources", {}).items():
            lines.append(
                f"The source {name!r} has given {source['samples']:,} samples, in {source['passes']:.2f} passes."
            )
        if self["left_over"] or not lines:
            lines.append(f"Left over at the ends of epochs: {self['left_over']:,}.")
        return "\n".join(lines)

    __repr__ = __str__

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


class Recorder:
    """Sums the measurements of all processes and epochs."""

    def __init__(self) -> None:
        self._totals: dict[tuple[int, int, str], tuple[int, float, int]] = {}
        self.wait_seconds = 0.0

    def add(self, rows: list[Row]) -> None:
        for key, items, seconds, skipped in rows:
            old_items, old_seconds, old_skipped = self._totals.get(key, (0, 0.0, 0))
            self._totals[key] = old_items + items, old_seconds + seconds, old_skipped + skipped

    def next_of(self, items: Iterator[Any]) -> Any:
        start = perf_counter()
        try:
            return next(items)
        finally:
            self.wait_seconds += perf_counter() - start

    def stats(self) -> dict[str, Any]:
        rows = sorted(self._totals.copy().items())
        total = sum(seconds for _, (_, seconds, _) in rows) or 1.0
        stages = [
            {"name": name, "items": items, "seconds": seconds, "share": seconds / total, "skipped": skipped}
            for (_, _, name), (items, seconds, skipped) in rows
        ]
        return {"stages": stages, "skipped": sum(row[2] for _, row in rows), "wait_seconds": self.wait_seconds}
