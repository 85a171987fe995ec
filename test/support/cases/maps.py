from support.contract import Case
from torchdata.datapipes.iter import IterableWrapper
from torchdata.datapipes.map import SequenceWrapper

CASES = [
    Case("map.InMemoryCacheHolder", lambda _: SequenceWrapper("abc").in_memory_cache(), 3),
    Case("map.IterToMapConverter", lambda _: IterableWrapper("abc").enumerate().to_map_datapipe(), 3),
    Case("map.UnZipper", lambda _: SequenceWrapper([(1, "a"), (2, "b")]).unzip(2)[1], 2),
]
