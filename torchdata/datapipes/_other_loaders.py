"""Refuses to run where another library's loader would lose or repeat a graph's samples. See docs/frameworks.md."""

import weakref
from typing import Any

from torch.utils.data import IterDataPipe, MapDataPipe

from torchdata.datapipes._callers import callers, is_named
from torchdata.datapipes._ranks import rank_and_world_size

_REMEDY = "Give the framework a DataLoader2 in place of the bare pipe, as docs/frameworks.md shows."
# The loaders that have passed the check. Each stage asks at each pass, and the check's own walk of the graph asks too.
_passed: "weakref.WeakSet[Any]" = weakref.WeakSet()


def check_other_loaders() -> None:
    """Call this as a pass starts, or as a loader walks the graph. A forked worker still has its parent's callers."""
    running = list(callers("accelerate.data_loader", "torchdata.stateful_dataloader"))
    if not running or running[0] in _passed:
        return
    _passed.add(running[0])
    for caller in running:
        fault = None
        if is_named(caller, "DataLoaderAdapter"):
            fault = _fault_of_accelerate(caller)
        elif is_named(caller, "StatefulDataLoader"):
            fault = _fault_of_stateful_loader(
                caller, running[0], is_prepared=is_named(running[-1], "DataLoaderAdapter")
            )
        if fault is not None:
            _passed.discard(running[0])
            raise RuntimeError(f"{fault} {_REMEDY}")


def _fault_of_accelerate(loader: Any) -> str | None:
    # With `dispatch_batches=False`, this wrapper hides the pipe from torch, which then neither shards nor seeds it.
    is_hidden = is_named(loader.dataset, "IterableDatasetShard")
    pipes = _pipes(loader.dataset.dataset if is_hidden else loader.dataset)
    world_size = rank_and_world_size()[1]
    if pipes and is_hidden and loader.num_workers > 1:
        return "With `dispatch_batches=False`, each of Accelerate's workers would yield all of this pipe's samples."
    if is_hidden and loader.dataset.num_processes > 1 and _has_open_order(pipes):
        return (
            "With `dispatch_batches=False`, Accelerate slices this pipe on each rank without giving the ranks one "
            "shuffle seed, so samples would be lost and repeated."
        )
    if is_named(loader, "DataLoaderDispatcher") and world_size > 1 and _has_sharding_point(pipes):
        return (
            f"This pipe would be sharded twice, and all but 1/{world_size} of its samples lost: torch's DataLoader "
            f"gives rank 0 its share, and Accelerate divides that share among all ranks."
        )
    # The attribute is missing while the loader is being built, which is when a stateful one starts its first epoch.
    if (skipped := getattr(loader, "skip_batches", 0)) and _has_open_order(pipes):
        return (
            f"Accelerate resumes by skipping {skipped} batches, but does not restore this pipe's shuffle seed, so "
            f"samples would be lost and repeated."
        )
    return _fault_of_copies(loader, pipes, loader.num_workers)


def _fault_of_stateful_loader(loader: Any, iterator: Any, is_prepared: bool) -> str | None:
    pipes, state = _pipes(loader.dataset), loader.next_iter_state
    if state is not None and _has_open_order(pipes) and not _replays_same_order(state, iterator):
        return "StatefulDataLoader would resume this shuffled pipe under a new seed, and lose and repeat samples."
    # Accelerate divides the batches of a loader that it has prepared.
    ranks = 1 if is_prepared else rank_and_world_size()[1]
    return _fault_of_copies(loader, pipes, ranks * max(loader.num_workers, 1))


def _replays_same_order(state: dict[str, Any], iterator: Any) -> bool:
    """Whether the batches that StatefulDataLoader drops as it resumes are those that the saved run has seen."""
    steps = state.get("_num_yielded", state.get("_steps_since_snapshot", 1))
    if state.get("_iterator_finished") or steps + state.get("_snapshot", {}).get("_snapshot_step", 0) == 0:
        return True
    # A state from workers holds another seed than the one they used. Without workers, the iterator seeds the pipe with
    # a new draw, and only later sets `_num_yielded` and overwrites that draw with the saved seed.
    is_seeding = "_shared_seed" in state and not hasattr(iterator, "_num_yielded")
    return is_seeding and state["_shared_seed"] == getattr(iterator, "_shared_seed", None)


def _fault_of_copies(loader: Any, pipes: list[Any], copies: int) -> str | None:
    if not pipes or copies <= 1 or _has_sharding_point(pipes) or loader.worker_init_fn is not None:
        return None
    return (
        f"This pipe has no sharding point, so {copies} workers or ranks would each yield all of its samples. Add "
        f"`sharding_filter()`, or pass a `worker_init_fn` if the pipe divides the data itself."
    )


def _pipes(dataset: Any) -> list[Any]:
    # Not at the top: importing `utils` imports pipes, which import this module.
    from torchdata.datapipes.utils.topology import upstream_of

    if not isinstance(dataset, IterDataPipe):
        return []
    # This may run inside torch's walk, whose hooks would record the pipes that our walk meets as its own.
    names = "getstate_hook", "reduce_ex_hook"
    hooks = [(cls, name, vars(cls)[name]) for cls in (IterDataPipe, MapDataPipe) for name in names]
    try:
        for cls, name, _ in hooks:
            setattr(cls, name, None)
        return [pipe for pipe, _ in upstream_of(dataset)]
    finally:
        for cls, name, hook in hooks:
            setattr(cls, name, hook)


def _has_sharding_point(pipes: list[Any]) -> bool:
    return any(hasattr(type(pipe), "apply_sharding") for pipe in pipes)


def _has_open_order(pipes: list[Any]) -> bool:
    """Whether the order depends on the seed that torch's DataLoader draws, or on an epoch that nobody has set."""
    return any(
        not pipe._has_fixed_seed and (getattr(pipe, "_shuffle", True) or getattr(pipe, "epoch_size", None))
        if hasattr(pipe, "_has_fixed_seed")
        else hasattr(type(pipe), "set_seed") and vars(pipe).get("_enabled", True)
        for pipe in pipes
    )
