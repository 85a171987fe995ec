"""One shard, read as the sharded sources read it: by its count and the numbers of its samples."""

from contextlib import closing

from support.shards import checked_key
from torchdata.datapipes.iter.shards.counting import find_counts
from torchdata.datapipes.iter.shards.store import Store
from torchdata.datapipes.iter.shards.tar_format import TarFormat


class Opened:
    def __init__(self, location, counts=None, tolerant=False, cache=None, format=None):
        format, options = format or TarFormat(), {"storage_options": {}, "tolerant": tolerant}
        (self.count,), summary = find_counts(format, [location], [location], counts, **options)
        self.location, self.store = location, Store(format, cache=cache, summary=summary, **options)

    def samples(self, *calls):
        """The samples that one reader gives for each of these lists of numbers, or else all samples."""
        with closing(self.store.reader(self.location, self.count)) as reader:
            results = [reader.read(numbers) for numbers in calls or [range(self.count.samples)]]
        return [sample for result in results for sample in result]

    def read(self, *calls):
        """The keys of those samples, for a tar from `support.shards`."""
        return [sample and checked_key(sample) for sample in self.samples(*calls)]
