# Owner(s): ["module: dataloader"]
"""Finding the graph of a DataPipe must not pickle the items in its buffers."""

import itertools
import threading
import unittest

import torch
from torch.utils.data import DataLoader
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.graph import traverse_dps

ITEMS = 40


def attach_unpicklables(number):
    # dill can pickle a lock, but not a generator.
    return number, threading.Lock(), (n for n in range(number))


def first(item):
    return item[0]


def pipeline():
    numbers = IterableWrapper(range(ITEMS)).sharding_filter()
    return numbers.map(attach_unpicklables).shuffle(buffer_size=10).map(first)


class TestUnpicklableItemsInABuffer(unittest.TestCase):
    def check_epoch_after_an_abandoned_one(self, **options):
        loader = DataLoader(pipeline(), batch_size=None, **options)
        next(iter(loader))
        self.assertEqual(sorted(loader), list(range(ITEMS)))

    def test_in_process(self):
        self.check_epoch_after_an_abandoned_one()

    def test_persistent_workers(self):
        self.check_epoch_after_an_abandoned_one(num_workers=2, persistent_workers=True, timeout=60)

    def test_graph_during_an_epoch(self):
        pipe = pipeline()
        items = iter(pipe)
        next(items)
        graph, names = traverse_dps(pipe), []
        while graph:
            ((stage, graph),) = graph.values()
            names.append(type(stage).__name__.replace("IterDataPipe", ""))
        self.assertEqual(names, ["Mapper", "Shuffler", "Mapper", "ShardingFilter", "IterableWrapper"])

    def test_same_seed_gives_the_same_order(self):
        loader = DataLoader(pipeline(), batch_size=None, generator=torch.Generator())

        def start_of_epoch(seed):
            loader.generator.manual_seed(seed)
            return list(itertools.islice(loader, 10))

        self.assertEqual(start_of_epoch(1), start_of_epoch(1))
        self.assertNotEqual(start_of_epoch(1), start_of_epoch(2))

    def test_pipes_beside_and_behind_what_cannot_be_pickled(self):
        a, b, c = (IterableWrapper([n]) for n in range(3))
        pipe = IterableWrapper([(n for n in "ab"), a, {"web": b}.values(), lambda: c])
        ((_, inputs),) = traverse_dps(pipe).values()
        self.assertEqual(list(inputs), [id(a), id(b), id(c)])


if __name__ == "__main__":
    unittest.main()
