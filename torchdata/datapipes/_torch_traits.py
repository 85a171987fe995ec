"""The traits of torch's pipes, which cannot declare their own, with their bodies as plain generators.

torch's iterator hook costs a microsecond per stage and item, and guards against a second iterator, which a loader's
own graph never has. A body gives the items, order and errors of `iter(pipe)` without it.
"""

import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy
from torch.utils.data import DataChunk
from torch.utils.data.datapipes import iter as pipes
from torch.utils.data.datapipes.utils.common import StreamWrapper

from torchdata.datapipes._torch import ChildDataPipe, ForkContainer

Items = Iterable[Any]
# Keyword arguments of `Traits`.
Fields = dict[str, Any]


def same_count(count: int) -> int:
    """The `count` of a pipe that yields one item for each that it reads.

    >>> same_count(3)
    3
    """
    return count


def unhooked_iter(pipe: Any) -> Items:
    return type(pipe).__iter__.__wrapped__(pipe)


def pipe_name(pipe: Any) -> str:
    """The pipe's class as users know it: "Mapper", or "Forker[0]" for a branch."""
    if not reads_by_iterating(pipe):
        return f"{pipe_name(pipe.main_datapipe).lstrip('_')}[{pipe.instance_id}]"
    return type(pipe).__name__.replace("IterDataPipe", "")


def reads_by_iterating(pipe: Any) -> bool:
    """False for a branch of a fork, which calls into the container that the branches share."""
    return ChildDataPipe not in type(pipe).__mro__


def drop_buffer(pipe: Any) -> None:
    """Empty a shuffle's buffer after a pass. Its own `reset` may come only once other buffers have filled."""
    if pipes.Shuffler in type(pipe).__mro__:
        pipe._buffer = []


def _unhooked(stage: Any, items: Items, **overrides: Any) -> Items:
    """torch's own code for a stage that keeps no state, run on a copy that reads `items`."""
    copy = object.__new__(type(stage))
    vars(copy).update(vars(stage), datapipe=items, **overrides)
    return unhooked_iter(copy)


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


def _batched(batcher: Any, items: Items) -> Items:
    items, size = iter(items), batcher.batch_size
    while len(batch := list(itertools.islice(items, size))) == size:
        yield batcher.wrapper_class(batch)
    if batch and not batcher.drop_last:
        yield batcher.wrapper_class(batch)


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


def _stage(pipe: Any, body: Callable[[Any, Items], Items] = _unhooked, **fields: Any) -> Fields:
    return {"input": "datapipe", "body": partial(body, pipe), "drops": False, "holds": False, "settings": {}, **fields}


def _batcher(pipe: Any) -> Fields:
    size, drop_last = pipe.batch_size, pipe.drop_last
    return _stage(
        pipe,
        _batched if type(size) is int else _unhooked,
        count=lambda count: count // size if drop_last else -(-count // size),
        looks=pipe.wrapper_class not in (DataChunk, list, tuple),
        settings={"batch_size": size, "drop_last": drop_last},
    )


def _sharding_filter(pipe: Any) -> Fields:
    group = pipe.sharding_group_filter
    return _stage(
        pipe,
        _sharded,
        input="source_datapipe",
        count=lambda count: len(range(pipe.instance_id, count, pipe.num_of_instances)),
        looks=False,
        changes=False,
        numbers=True,
        settings={"group": group and int(group), "shares": pipe.num_of_instances},
    )


def _shuffler(pipe: Any) -> Fields:
    return _stage(
        pipe,
        # torch accepts any number, such as 1e4 or inf.
        _shuffled if type(pipe.buffer_size) is int else _unhooked,
        count=same_count,
        looks=False,
        changes=False,
        holds=bool(pipe._enabled),
        settings={"buffer_size": pipe.buffer_size, "shuffle": bool(pipe._enabled)},
    )


def _wrapper(pipe: Any) -> Fields:
    is_plain = type(pipe.iterable) in (list, tuple, range, str, dict, numpy.ndarray)
    return {"body": lambda _: unhooked_iter(pipe), "lists": is_plain, "settings": {}}


def _joiner(pipe: Any) -> Fields:
    return {"looks": False, "changes": False, "settings": {}}


TORCH_TRAITS: dict[type, Callable[[Any], Fields]] = {
    ForkContainer: lambda pipe: {"repeats": True, "settings": {}},
    pipes.Batcher: _batcher,
    pipes.Collator: lambda pipe: _stage(pipe, _mapped, count=same_count, functions=(pipe.fn,)),
    pipes.Concater: _joiner,
    pipes.FileLister: lambda pipe: {"lists": True, "total": None if pipe.length == -1 else pipe.length, "settings": {}},
    pipes.FileOpener: lambda pipe: _stage(
        pipe, count=same_count, opens=True, total=None if pipe.length == -1 else pipe.length
    ),
    pipes.Filter: lambda pipe: _stage(pipe, _filtered, drops=True, changes=False, functions=(pipe.filter_fn,)),
    pipes.IterableWrapper: _wrapper,
    pipes.Mapper: lambda pipe: _stage(pipe, _mapped, count=same_count, functions=(pipe.fn,)),
    pipes.Multiplexer: _joiner,
    pipes.ShardingFilter: _sharding_filter,
    pipes.Shuffler: _shuffler,
    pipes.StreamReader: lambda pipe: _stage(pipe, holds=True, settings={"chunk": pipe.chunk}),
    pipes.UnBatcher: lambda pipe: _stage(pipe, holds=True, settings={"unbatch_level": pipe.unbatch_level}),
    pipes.Zipper: lambda pipe: {"settings": {}},
}
