"""Prints the first seeded epoch of many set-ups. Runs on torchdata 0.9.0 too, so it imports nothing of ours."""

import inspect
import json
import multiprocessing
import os
import random
import sys
import warnings

import numpy
import torch
import torch.distributed as dist
from torch.utils.data.datapipes.iter.sharding import SHARDING_PRIORITIES

from torchdata import dataloader2
from torchdata.dataloader2.random import SeedGenerator
from torchdata.datapipes.iter import IterableWrapper, SampleMultiplexer


def draws(item):
    return item, random.random(), numpy.random.rand(), torch.rand(1).item()


def draws_in_reset(pipe, info, seed_generator):
    random.seed(seed_generator.generate_seed() + seed_generator.generate_shared_seed())
    return pipe


def source():
    return IterableWrapper(range(24))


def dealt(pipe):
    return pipe.sharding_round_robin_dispatch(SHARDING_PRIORITIES.MULTIPROCESSING)


# With equal shards only: 0.9.0 crashes on others.
PIPES = {
    "around sharding": lambda: source().shuffle().sharding_filter().shuffle(buffer_size=5).map(draws),
    "branches": lambda: (
        source()
        .shuffle()
        .shuffle(buffer_size=3)
        .sharding_filter()
        .zip(source().shuffle().sharding_filter().shuffle(), source().map(abs).shuffle())
    ),
    "batches": lambda: source().sharding_filter().batch(4).in_batch_shuffle().shuffled_flatmap(buffer_size=2),
    "mixed": lambda: SampleMultiplexer({source().shuffle(): 1, source(): 2}, seed=4).sharding_filter().shuffle(),
    "dispatched": lambda: dealt(source().shuffle().map(draws)).shuffle().map(draws),
}


def services():
    def workers(count, **options):
        # Without read-ahead, which in 0.9.0 races with the end of an epoch.
        return dataloader2.MultiProcessingReadingService(count, "fork", 0, 0, **options)

    if dist.is_initialized():
        yield "ranks", dataloader2.DistributedReadingService()
        yield (
            "ranks and workers",
            dataloader2.SequentialReadingService(dataloader2.DistributedReadingService(), workers(2)),
        )
    else:
        yield "in process", dataloader2.InProcessReadingService()
        yield "1 worker", workers(1)
        yield "3 workers", workers(3)
        yield "reset function", workers(2, worker_reset_fn=draws_in_reset)


# Never shut down, since that sometimes hangs in 0.9.0.
LOADERS = []
# Some pipelines have a source that nothing divides, which 0.9.0 runs without being asked to.
OPTIONS = {name: True for name in inspect.signature(dataloader2.DataLoader2).parameters if name == "allow_unsharded"}


def epochs():
    found = {}
    for service_name, service in services():
        for pipe_name, build in PIPES.items():
            # 0.9.0's dispatcher cannot start with a reset function.
            if pipe_name == "dispatched" and service_name == "reset function":
                continue
            for seed_globals in random.seed, numpy.random.seed, torch.manual_seed:
                seed_globals(1)
            LOADERS.append(loader := dataloader2.DataLoader2(build(), reading_service=service, **OPTIONS))
            loader.seed(2**64 - 1 if pipe_name == "branches" else 7)
            found[f"{pipe_name}, {service_name}"] = list(loader)
            for child in multiprocessing.active_children():
                child.kill()
    return found


def generators():
    found = {}
    for seed in 0, 123, 2**63, -5:
        generator = SeedGenerator(seed)
        children = [generator.spawn(index) for index in (0, 1, 6, 2**40 + 1)]
        everyone = [generator, *children, children[2].spawn(3, inplace=True)]
        found[f"generator {seed}"] = [[each.generate_seed(), each.generate_shared_seed()] for each in everyone * 3]
    return found


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if len(sys.argv) > 1:
        dist.init_process_group("gloo", sys.argv[1], rank=int(sys.argv[2]), world_size=2)
    print(json.dumps({**epochs(), **generators()}), flush=True)
    if dist.is_initialized():
        dist.barrier()
    os._exit(0)
