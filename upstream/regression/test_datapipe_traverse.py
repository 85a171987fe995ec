# Owner(s): ["module: dataloader"]
"""Finding the graph of a DataPipe must not pickle the items in its buffers."""

import threading
import unittest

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

    def test_graph_is_the_same_during_an_epoch(self):
        pipe = pipeline()
        before = traverse_dps(pipe)
        items = iter(pipe)
        next(items)
        self.assertEqual(traverse_dps(pipe), before)


if __name__ == "__main__":
    unittest.main()
