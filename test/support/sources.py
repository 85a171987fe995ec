"""Sources that let a test see how they are read."""

import itertools

from torchdata.datapipes.iter import IterDataPipe


class Counting(IterDataPipe):
    """Yields `items`, by default all numbers, and counts them. It has no length. `error` is raised at its end."""

    def __init__(self, items=None, error=None):
        self.items = items
        self.error = error
        self.pulled = 0

    def __iter__(self):
        for item in itertools.count() if self.items is None else self.items:
            self.pulled += 1
            yield item
        if self.error is not None:
            raise self.error
