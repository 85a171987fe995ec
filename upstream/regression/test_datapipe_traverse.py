# Owner(s): ["module: dataloader"]
"""Finding the graph of a DataPipe must not pickle the items in its buffers."""

import itertools
import threading
import unittest

import torch
from torch.utils.data import DataLoader, IterDataPipe
from torch.utils.data.datapipes.iter import IterableWrapper
from torch.utils.data.graph import _list_connected_datapipes, traverse_dps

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


class Holds(IterDataPipe):
    def __init__(self, first, second):
        self.first, self.second = first, second


class DropsItsConnection(Holds):
    def __getstate__(self):
        return {**super().__getstate__(), "connection": None}


class CopiesItsDict(Holds):
    def __getstate__(self):
        return dict(vars(self))


class Module:
    def __init__(self, pipe):
        self.pipe = pipe

    def transform(self, item):
        return item


class HidesItsPipe(Module):
    def __getstate__(self):
        return {}


class TestWalk(unittest.TestCase):
    def test_equals_the_pickling_walk(self):
        a, b = IterableWrapper(range(4)).shuffle().fork(2)
        for stage in Holds, DropsItsConnection, CopiesItsDict:
            for holder in b, {b: 0.5}, Module(b), Module(b).transform, [Module(b)], [HidesItsPipe(b)]:
                with self.subTest(stage=stage.__name__, holder=holder):
                    pipe = stage(holder, a)
                    ((_, inputs),) = traverse_dps(pipe).values()
                    expected = _list_connected_datapipes(pipe, True, {id(pipe)})
                    self.assertEqual(list(inputs), list(map(id, expected)))


if __name__ == "__main__":
    unittest.main()
