"""Fast path: runs the known stages at the end of a graph as plain generators.

torch's iterator hook costs a microsecond per stage and item, and guards against a second iterator, which a
loader's own graph never has. Items, order and errors are those of `iter(datapipe)`.
"""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import torch

from torchdata.dataloader2._run.messages import name_stage
from torchdata.dataloader2.graph.sharding import Dealt
from torchdata.datapipes import iter as pipes
from torchdata.datapipes._base import Stage
from torchdata.datapipes.iter.tar.fused import tar_samples
from torchdata.datapipes.utils import StreamWrapper

Items = Iterable[Any]


def linear_chain(datapipe: Any) -> tuple[Any, list[Any]]:
    """The last pipe that only torch can run, and the known stages after it, in order."""
    stages = []
    while (attribute := _input_attribute(datapipe)) is not None:
        stages.append(datapipe)
        datapipe = getattr(datapipe, attribute)
    return datapipe, stages[::-1]


def _input_attribute(pipe: Any) -> str | None:
    cls = type(pipe)
    if cls in _STEPS:
        return "source_datapipe" if cls is pipes.ShardingFilter else "datapipe"
    return pipe.input_name if getattr(cls, "__iter__", None) is Stage.__iter__ else None


def run_source(source: Any) -> Items:
    if type(source) is pipes.IterableWrapper:
        return _started(source, _own_iter, source)
    return _own_iter(source) if isinstance(source, Dealt) else source


def run_stage(stage: Any, items: Items) -> Generator[Any, None, None]:
    step = _STEPS.get(type(stage)) or type(stage).process_items
    return _started(stage, step, stage, items)


def run_stages(stages: list[Any], items: Items) -> Iterator[Any]:
    remaining = stages[::-1]
    while remaining:
        stage = remaining.pop()
        if type(stage) is pipes.TarArchiveLoader and remaining and type(remaining[-1]) is pipes.WebDataset:
            items = _started(stage, tar_samples, stage, remaining.pop(), items)
        else:
            items = run_stage(stage, items)
    return iter(items)


def wants_hook() -> bool:
    """Whether torch's profiler is on: it records the stages through the hook."""
    return bool(torch.autograd._profiler_enabled())


def _started(stage: Any, step: Callable[..., Items], *arguments: Any) -> Generator[Any, None, None]:
    stage.reset()
    try:
        yield from step(*arguments)
    except Exception as error:
        name_stage(error, stage)
        raise


def _own_iter(pipe: Any) -> Items:
    return type(pipe).__iter__.__wrapped__(pipe)


def _unhooked(stage: Any, items: Items, **overrides: Any) -> Items:
    """torch's own code for a stage that keeps no state, run on a copy that reads `items`."""
    copy = object.__new__(type(stage))
    vars(copy).update(vars(stage), datapipe=items, **overrides)
    return _own_iter(copy)


def _mapped(mapper: Any, items: Items) -> Items:
    if mapper.input_col is not None:
        yield from _unhooked(mapper, items)
        return
    # Not the built-in `map`, which would take a StopIteration from the function for the end of the epoch.
    fn = mapper.fn
    for data in items:
        yield fn(data)


def _filtered(stage: Any, items: Items) -> Items:
    if stage.input_col is not None:
        yield from _unhooked(stage, items)
        return
    # torch asks of each verdict whether it is a pandas column, and for that each worker would import pandas.
    fn = stage.filter_fn
    for data in items:
        verdict = fn(data)
        if verdict is True:
            yield data
        elif verdict is False:
            StreamWrapper.close_streams(data)
        else:
            yield from _unhooked(stage, [data], filter_fn=lambda _, verdict=verdict: verdict)


def _sharded(point: Any, items: Items) -> Items:
    return itertools.islice(items, point.instance_id, None, point.num_of_instances)


def _shuffled(shuffler: Any, items: Items) -> Items:
    if not shuffler._enabled:
        yield from items
        return
    items = iter(items)
    size = shuffler.buffer_size
    buffer = list(itertools.islice(items, size))
    # The draws of `randint(0, size - 1)`, without its three levels of calls.
    draw, bits = shuffler._rng.getrandbits, size.bit_length()
    for item in items if len(buffer) == size else ():
        while (index := draw(bits)) >= size:
            pass
        item, buffer[index] = buffer[index], item
        yield item
    while size := len(buffer):
        while (index := draw(size.bit_length())) >= size:
            pass
        yield buffer.pop(index)


def _shuffled_if_plain(shuffler: Any, items: Items) -> Items:
    if type(shuffler.buffer_size) is int:
        return _shuffled(shuffler, items)
    # torch accepts any number, such as 1e4 or inf.
    return _unhooked(shuffler, items)


_STEPS: dict[type, Callable[[Any, Items], Items]] = {
    pipes.Batcher: _unhooked,
    pipes.Collator: _mapped,
    pipes.FileOpener: _unhooked,
    pipes.Filter: _filtered,
    pipes.Mapper: _mapped,
    pipes.ShardingFilter: _sharded,
    pipes.Shuffler: _shuffled_if_plain,
    pipes.StreamReader: _unhooked,
    pipes.UnBatcher: _unhooked,
}
