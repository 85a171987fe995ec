"""Small programs written for torchdata 0.9.0. As a program, this runs them on whichever torchdata it finds."""

import contextlib
import functools
import hashlib
import io
import json
import math
import operator
import os
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy
import torch
import urllib3

from support.http_server import Resource, Server, serving
from torchdata.dataloader2 import DataLoader2, InProcessReadingService
from torchdata.datapipes import iter as pipes
from torchdata.datapipes.iter import IterableWrapper, IterDataPipe, SampleMultiplexer
from torchdata.datapipes.map import MapDataPipe, SequenceWrapper
from torchdata.datapipes.utils import StreamWrapper

PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def numbers(count=6):
    return IterableWrapper(range(count))


def given(*items):
    return IterableWrapper(items, deepcopy=False)


def text(content):
    return given(("a", io.StringIO(content)))


def each(pipe):
    """Unlike `list`, this does not ask for the length."""
    return [item for item in pipe]  # noqa: C416


def raised(function, *arguments):
    try:
        function(*arguments)
    except Exception as error:
        return type(error).__name__
    return None


async def same(value):
    return value


def fetch(name):
    return name, [b"data"]


def cached(pipe, stages=1):
    pipe = pipe.map(str).on_disk_cache("cache/{}".format).map(fetch)
    for _ in range(stages - 1):
        pipe = pipe.filter(bool)
    return pipe.end_caching(same_filepath_fn=True)


@program
def functional_names():
    added = {"batch_by_length", "in_windows", "map_or_skip", "pack_sequences", "save_to_shards"}
    return [sorted(set(base.functions) - added) for base in (IterDataPipe, MapDataPipe)]


@program
def exported_names():
    added = {"MapOrSkip", "ShardSaver", "basichandlers", "imagehandler", "LengthBatcher", "SequencePacker", "Windows"}
    added |= {"JsonlSamples", "Mix", "ParquetSamples", "SeekableSource", "TarSamples"}
    return sorted(set(pipes.__all__) - added)


@program
def saver_function_is_replaced():
    pipe = given(("a", "text")).save_to_disk(filepath_fn=os.path.abspath)
    before, pipe.fn = pipe.fn, "out/{}".format
    return before is os.path.abspath, list(pipe)


@program
def indices_are_replaced():
    pipe = SequenceWrapper("abc").to_iter_datapipe()
    before, pipe.indices = pipe.indices, [2, 0]
    return before, list(pipe), len(pipe)


@program
def indices_of_any_kind():
    return [list(SequenceWrapper("abc").to_iter_datapipe(indices)) for indices in ((1,), iter([2, 0]))]


@program
def memory_cache_is_inspected_and_cleared():
    seen = []
    pipe = numbers(3).map(seen.append).in_memory_cache(size=2)
    states = [pipe.size, pipe.cache, list(pipe), list(pipe.cache), list(pipe)]
    pipe.cache = None
    return states, list(pipe), seen


@program
def map_cache_is_inspected_and_cleared():
    pipe = SequenceWrapper(["ab"]).map(list).in_memory_cache()
    empty, first = dict(pipe.cache), pipe[0]
    full = dict(pipe.cache)
    pipe.cache.clear()
    return empty, full, pipe[0] is first


@program
def multiplexer_is_reseeded():
    pipe = SampleMultiplexer({numbers(): 1, numbers().map(str): 3})
    pipe.random.seed(1)
    return list(pipe), [weight for _, weight in pipe.pipes_and_weights]


@program
def options_are_read_back():
    lister, opener = numbers().list_files_by_fsspec(anon=True), numbers().open_files_by_fsspec(anon=True)
    saver = numbers().save_by_fsspec(kwargs_for_open={"block_size": 1}, anon=False)
    readers = [getattr(numbers(), f"read_from_{kind}")(verify=False) for kind in ("http", "gdrive", "remote")]
    return (
        [pipe.kwargs_for_connection for pipe in (lister, opener, saver)],
        [pipe.kwargs_for_open for pipe in (opener, saver)],
        [reader.query_params for reader in readers],
    )


@program
def digests_are_added_later():
    pipe = given(("a", b"abc")).check_hash({})
    pipe.hash_dict["a"] = hashlib.sha256(b"abc").hexdigest()
    return list(pipe)


@program
def lines_from_a_generator():
    def files(*lines):
        return given(("a", (line for line in lines)), ("b", StreamWrapper(line for line in lines)))

    return (
        list(files("x\n", "y").readlines(skip_lines=1)),
        list(files(b"x\r\n", b"y").readlines()),
        list(files("é\n".encode("cp1252"), b"y").readlines(decode=True, encoding="cp1252")),
        list(files("x,y", "1,2").parse_csv()),
        list(files(b"x,y", b"1,2").parse_csv_as_dict()),
        list(files().readlines()),
    )


@program
def no_encoding_for_text():
    return [list(getattr(text("x\n"), form)(encoding=None, errors=None)) for form in ("readlines", "parse_csv")]


@program
def csv_with_lists_in_a_field():
    return list(text("1,Toy Story,Adventure|Animation|Children|Comedy\n").parse_csv())


@program
def csv_with_longer_rows():
    # Without `restkey` or `fieldnames` it is an error, since a title above the header looks the same.
    longer = text("x,y\n1,2,3\n").parse_csv_as_dict(restkey=None)
    return list(longer), list(text("1,2\n").parse_csv_as_dict(fieldnames=["x"]))


@program
def index_is_added_in_place():
    row = {"x": "a"}
    (numbered,) = given(row).add_index()
    return numbered is row, row


@program
def header_with_a_spent_budget():
    return [each(numbers().header(limit)) for limit in (-1, -0.5, 0, 2.5, math.inf, numpy.int64(2), torch.tensor(2))]


@program
def flatten_on_other_iterables():
    return list(given("ab", range(2), numpy.arange(2), iter([(1, 2), 3])).flatten())


@program
def bounds_that_are_infinite_or_computed():
    return (
        list(numbers().zip_with_iter(numbers(), abs, buffer_size=math.inf)),
        list(numbers().max_token_bucketize(6, abs, buffer_size=math.inf)),
        list(numbers().map_batches(reversed, math.inf)),
        list(numbers().bucketbatch(2, batch_num=math.inf, sort_key=sorted)),
        list(numbers().threadpool_map(abs, max_workers=3 / 2)),
        list(numbers().async_map_batches(same, math.inf, max_concurrency=math.inf)),
        each(numbers(2).cycle(3 / 2)),
    )


@program
def short_rows_are_an_index_error():
    return raised(list, given((1,)).unzip(2, columns_to_skip=[0])[0])


@program
def memory_cell_remembers():
    pipe = numbers().memory_cell(3)
    last = [pipe.get_last()] + [pipe.get_last()[1] for _ in pipe]
    return last, [item for _, item in pipe.get_buffer()], len({key for key, _ in pipe.get_buffer()})


@program
def urls_as_they_come_from_a_table():
    with serving(Server()) as server, mock.patch.dict(os.environ, no_proxy="127.0.0.1"):
        url = server.add("/a", Resource(b"data"))
        urls = [None, math.nan, url, url.encode(), urllib3.util.parse_url(url)]
        pipe = given(*urls).read_from_http(skip_on_error=True, timeout=urllib3.Timeout(total=30))
        return [(type(name).__name__, stream.read()) for name, stream in pipe]


@program
def cache_without_a_timeout():
    return list(
        given("a").on_disk_cache("cache/{}".format).map(fetch).end_caching("wb", "cache/{}".format, timeout=None)
    )


@program
def cache_around_an_idle_sharding_filter():
    pipe = given("a", "b").on_disk_cache("cache/{}".format).sharding_filter().map(fetch)
    return list(pipe.end_caching(same_filepath_fn=True))


def seeds_of_two_branches(stage):
    """The first seeded epoch, for each depth of a second shuffled branch."""
    epochs = []
    for depth in range(9):
        other = numbers(12).shuffle()
        for _ in range(depth):
            other = other.map(operator.neg)
        with in_empty_folder():
            loader = DataLoader2(stage(numbers(12).shuffle()).zip(other), reading_service=InProcessReadingService())
            loader.seed(depth)
            epochs.append(each(loader))
            loader.shutdown()
    return epochs


STAGES = {
    "max_token_bucketize": lambda pipe: pipe.max_token_bucketize(12, abs, buffer_size=1),
    "async_map_batches": lambda pipe: pipe.async_map_batches(same, 2),
    "async_map_batches, unsized": lambda pipe: pipe.filter(bool).async_map_batches(same, 2),
    "async_map_batches, not flat": lambda pipe: pipe.async_map_batches(same, 2, flatten=False),
    "random_split": lambda pipe: numbers(12).random_split({"a": 1, "b": 1}, seed=0, target="a").zip(pipe),
    "round_robin_demux": lambda pipe: IterDataPipe.functions["zip"](*pipe.round_robin_demux(2)),
    "unzip": lambda pipe: pipe.enumerate().unzip(2, columns_to_skip=[0])[0],
    "bucketbatch": lambda pipe: pipe.bucketbatch(2, batch_num=2, bucket_num=2, sort_key=sorted),
    "to_map_datapipe": lambda pipe: pipe.enumerate().to_map_datapipe().in_memory_cache().to_iter_datapipe(),
    "prefetch": lambda pipe: pipe.prefetch(),
    "on_disk_cache": cached,
    "on_disk_cache, 3 stages": functools.partial(cached, stages=3),
    "on_disk_cache, 4 stages": functools.partial(cached, stages=4),
}
PROGRAMS |= {f"seeds after {name}": functools.partial(seeds_of_two_branches, stage) for name, stage in STAGES.items()}


@contextlib.contextmanager
def in_empty_folder():
    before = Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try:
            yield
        finally:
            os.chdir(before)


def outcome(name):
    """What a program returns, and how often it is warned."""
    with in_empty_folder(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", UserWarning)
        warnings.filterwarnings("ignore", "Some child DataPipes")
        return [repr(PROGRAMS[name]()), len(caught)]


if __name__ == "__main__":
    print(json.dumps({name: outcome(name) for name in PROGRAMS}))
