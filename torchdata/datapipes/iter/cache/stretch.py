"""Finds and checks the stages between the two ends of a disk cache."""

from typing import Any

from torch.utils.data import IterDataPipe

from torchdata.datapipes.iter.cache.holder import OnDiskCacheHolder
from torchdata.datapipes.utils.topology import upstream_of


def ended_twice() -> RuntimeError:
    return RuntimeError("`end_caching` can only be invoked once per `OnDiskCacheHolder`. Call `on_disk_cache` again.")


def cached_stretch(last: IterDataPipe, end_type: type) -> tuple[OnDiskCacheHolder, list[Any]]:
    """The nearest holder above `last` that nothing has ended on the way, and the stages from there to `last`."""
    pipes = upstream_of(last)
    unended: dict[int, list[OnDiskCacheHolder]] = {}
    for pipe, inputs in pipes:
        holders = list({id(holder): holder for source in inputs for holder in unended.get(id(source), [])}.values())
        if isinstance(pipe, OnDiskCacheHolder):
            holders.insert(0, pipe)
        unended[id(pipe)] = holders[1:] if isinstance(pipe, end_type) else holders
    if not unended[id(last)]:
        if any(isinstance(pipe, OnDiskCacheHolder) for pipe, _ in pipes):
            raise ended_twice()
        raise RuntimeError("Expected `OnDiskCacheHolder` existing in the pipeline: call `on_disk_cache` first.")

    holder = unended[id(last)][0]
    stages: dict[int, Any] = {id(holder): holder}
    for pipe, inputs in pipes:
        fed = [id(source) in stages for source in inputs]
        if any(fed):
            _check_stage(pipe, has_other_input=not all(fed))
            stages[id(pipe)] = pipe
    return holder, list(stages.values())


def _check_stage(pipe: Any, *, has_other_input: bool) -> None:
    shards = hasattr(pipe, "apply_sharding") or hasattr(pipe, "sharding_group_filter")
    # torch's filter tells whether it has been given a share. Each pass checks again.
    if shards and getattr(pipe, "num_of_instances", None) != 1:
        problem = "one worker's share would be cached as the whole"
    elif has_other_input and hasattr(pipe, "datapipes"):
        problem = "its other input would start over for each cached input"
    else:
        return
    raise ValueError(
        f"{type(pipe).__name__} cannot come between `on_disk_cache` and `end_caching`: {problem}. "
        "Move it before the first or after the second."
    )
