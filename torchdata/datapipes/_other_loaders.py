"""Warns where another library's loader is about to lose or repeat a graph's samples. See docs/frameworks.md."""

import warnings
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch.utils.data import IterDataPipe, get_worker_info

from torchdata.datapipes._callers import callers, is_named
from torchdata.datapipes._ranks import rank_and_world_size
from torchdata.datapipes._traits import traits_of

_REMEDY = "Use DataLoader2 in its place, as docs/frameworks.md shows for Accelerate and for transformers' Trainer."
# A graph has many stages, and each asks at every pass.
_checked: "weakref.WeakSet[Any]" = weakref.WeakSet()


def check_other_loaders() -> None:
    """Call this as a pass starts. A forked worker still has the callers of the process that started it."""
    for caller in callers("accelerate.data_loader", "torchdata.stateful_dataloader"):
        # These are other libraries' attributes, and a check must not stop training if a release renames one.
        with suppress(AttributeError, TypeError):
            if caller not in _checked and (faults := _faults(caller)) is not None:
                _checked.add(caller)
                for fault in faults:
                    warnings.warn(fault, stacklevel=1)


def _faults(caller: Any) -> Iterator[str] | None:
    if is_named(caller, "IterableDatasetShard"):
        return _of_slicing(caller)
    if is_named(caller, "DataLoaderDispatcher", "DataLoaderShard", "SkipDataLoader"):
        return _of_prepared_loader(caller)
    if is_named(caller, "StatefulDataLoader") and caller.next_iter_state is not None:
        return _of_replay(caller)
    return None


def _of_slicing(shard: Any) -> Iterator[str]:
    """With `dispatch_batches=False`, Accelerate hides the pipe from torch, which then neither shards nor seeds it."""
    pipes, worker = _pipes(shard.dataset), get_worker_info()
    if worker is not None and worker.num_workers > 1 and _shards(pipes):
        yield f"Accelerate's loader does not shard a pipe between workers, so each repeats the others' data. {_REMEDY}"
    if shard.num_processes > 1 and _reshuffles(pipes):
        yield (
            f"Accelerate's loader takes a slice of the pipe on each rank, and does not give the ranks one shuffle "
            f"seed. Unless torch's generator is in the same state on all, samples are lost and repeated. {_REMEDY}"
        )


def _of_prepared_loader(loader: Any) -> Iterator[str]:
    pipes, world_size = _pipes(loader.dataset), rank_and_world_size()[1]
    if is_named(loader, "DataLoaderDispatcher") and world_size > 1 and _shards(pipes):
        yield (
            f"This pipe is sharded twice, so all but 1/{world_size} of its samples are lost: torch's DataLoader gives "
            f"rank 0 its share, and Accelerate divides that share among all ranks. {_REMEDY}"
        )
    if loader.skip_batches and _reshuffles(pipes):
        yield (
            f"Accelerate resumes by skipping {loader.skip_batches} batches, and this pipe draws a new shuffle seed. "
            f"Unless torch's generator is as it was when the epoch began, samples are lost and repeated. {_REMEDY}"
        )


def _of_replay(loader: Any) -> Iterator[str]:
    """StatefulDataLoader replays the epoch, and not under the seed that it had.

    Without workers, it restores the seed after it has seeded the pipe. With workers, it has saved another seed.
    """
    state = loader.next_iter_state
    if state.get("_iterator_finished") or not _reshuffles(_pipes(loader.dataset)):
        return
    if loader.num_workers:
        is_seeded = loader.worker_init_fn is not None
    else:
        # An epoch's seed is the generator's first draw, if the generator is seeded before each epoch.
        reseeded = torch.Generator().manual_seed((loader.generator or torch.default_generator).initial_seed())
        is_seeded = int(torch.empty((), dtype=torch.int64).random_(generator=reseeded)) == state.get("_shared_seed")
    if not is_seeded:
        yield (
            "StatefulDataLoader resumes a shuffled pipe under a new seed, so samples are lost and repeated. Seed each "
            "epoch as docs/frameworks.md shows, or use DataLoader2."
        )


def _pipes(dataset: Any) -> list[Any]:
    # Not at the top: importing `utils` imports pipes, which import this module.
    from torchdata.datapipes.utils.topology import upstream_of

    return [pipe for pipe, _ in upstream_of(dataset)] if isinstance(dataset, IterDataPipe) else []


def _shards(pipes: list[Any]) -> bool:
    return any(hasattr(type(pipe), "apply_sharding") for pipe in pipes)


def _reshuffles(pipes: list[Any]) -> bool:
    """Whether the order depends on the seed that torch's DataLoader draws."""
    return any(
        getattr(pipe, "_shuffle", False) and not getattr(pipe, "_has_fixed_seed", False)
        if traits_of(pipe).seeks
        else hasattr(type(pipe), "set_seed") and vars(pipe).get("_enabled", True)
        for pipe in pipes
    )
