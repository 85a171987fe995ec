"""A resumed epoch fetches only the shards that it needs, and no shard shifts its position."""

import http.server
import itertools
import threading
from functools import partial
from pathlib import Path

import pytest

from support.loaders import augment, take, workers
from support.shards import checked_key, write_shards
from torchdata.dataloader2 import DataLoader2
from torchdata.datapipes.iter import IterableWrapper, SampleMultiplexer

pytestmark = pytest.mark.filterwarnings("ignore:.*(skipping|is skipped)")


@pytest.fixture
def served(tmp_path):
    """The URLs of 20 shards of 10 samples, their paths, and the set of those that have been asked for."""
    paths, asked = list(map(Path, write_shards(tmp_path, 20, 10))), set()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.add(self.path)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield [f"http://127.0.0.1:{server.server_port}/{path.name}" for path in paths], paths, asked
        server.shutdown()


def names(urls):
    return IterableWrapper(urls).sharding_filter()


def samples(pipe, **options):
    return pipe.read_from_http(skip_on_error=True).load_from_tar(**options).webdataset()


def path_of(pair):
    return pair[0]


PIPELINES = {
    "plain": (lambda urls: samples(names(urls)).map(checked_key), 185),
    "members": (lambda urls: names(urls).read_from_http().load_from_tar().map(path_of), 370),
    "buffer": (lambda urls: samples(names(urls).shuffle()).shuffle(buffer_size=3).map(checked_key).map(augment), 185),
    "batches": (lambda urls: samples(names(urls)).shuffle(buffer_size=3).map_or_skip(checked_key).batch(5), 37),
    "endless names": (lambda urls: samples(names(urls).shuffle().cycle()).map(checked_key), 585),
    "endless samples": (
        lambda urls: samples(names(urls).shuffle()).cycle().shuffle(buffer_size=3).map(checked_key),
        585,
    ),
    "mixed": (
        lambda urls: SampleMultiplexer({samples(names(urls[:10])): 1, samples(names(urls[10:])): 1}).map(checked_key),
        185,
    ),
}


def stopped(pipe, count, service, **options):
    with DataLoader2(pipe, reading_service=service, save_graph=True, **options) as loader:
        items = iter(loader)
        take(items, count)
        return loader.state_dict(), list(itertools.islice(items, 10))


def resumed(state, service, count=10):
    with DataLoader2.from_state(state, service, fast_forward=True) as loader:
        return list(itertools.islice(loader, count))


@pytest.mark.parametrize("service", [None, workers(worker_prefetch_cnt=0, main_prefetch_cnt=0)])
@pytest.mark.parametrize("name", PIPELINES)
def test_finished_shards_are_not_fetched_again(served, name, service):
    (urls, _, asked), (make, count) = served, PIPELINES[name]
    state, rest = stopped(make(urls), count, service)
    asked.clear()
    assert resumed(state, service, len(rest)) == rest
    assert len(asked) <= (10 if service else 7)


@pytest.mark.parametrize("service", [None, workers()])
def test_the_counts_survive_a_second_stop_and_profiling(served, service):
    state, _ = stopped(PIPELINES["buffer"][0](served[0]), 60, service, profile=True)
    with DataLoader2.from_state(state, service) as loader:
        take(items := iter(loader), 125)
        state, rest = loader.state_dict(), list(items)
    served[2].clear()
    assert resumed(state, service, 15) == rest
    assert len(served[2]) <= 10


@pytest.mark.parametrize("stop", [37, 81, 125])
def test_two_endless_sources_keep_their_orders(served, stop):
    mixed = [samples(names(urls).shuffle().cycle()) for urls in (served[0][:2], served[0][2:5])]
    state, rest = stopped(mixed[0].mux(mixed[1]).map(checked_key), stop, None)
    assert resumed(state, None) == rest


def test_passes_that_are_cut_short_behind_a_thread(served):
    pipe = samples(names(served[0][:6]).shuffle()).prefetch(10).header(13).cycle().map(checked_key)
    for stop in 20, 45:
        state, rest = stopped(pipe, stop, workers(1))
        assert resumed(state, workers(1)) == rest


def cut(path):
    path.write_bytes(path.read_bytes()[:9000])


@pytest.mark.parametrize("service", [None, workers()])
@pytest.mark.parametrize("harm", [Path.unlink, cut])
@pytest.mark.parametrize("ending", [lambda pipe: pipe, lambda pipe: pipe.shuffle(buffer_size=3)], ids=["quick", "full"])
def test_a_shard_that_is_whole_again_shifts_nothing(served, harm, ending, service):
    urls, paths, _ = served
    whole = paths[2].read_bytes()
    harm(paths[2])
    state, rest = stopped(ending(samples(names(urls), on_error="warn").map(checked_key)), 75, service)
    paths[2].write_bytes(whole)
    assert resumed(state, service) == rest


@pytest.mark.parametrize("service", [None, workers(1)])
@pytest.mark.parametrize("harm", [Path.unlink, cut])
def test_a_shard_that_is_lost_matters_only_if_it_is_needed(served, harm, service):
    urls, paths, _ = served
    state, rest = stopped(samples(names(urls), on_error="warn").map(checked_key), 79, service)
    harm(paths[2])
    assert resumed(state, service) == rest
    harm(paths[7])
    with pytest.raises(ValueError, match=f"{paths[7].name}.*restart_epoch=True"):
        resumed(state, service)


def test_a_buffered_sample_whose_shard_is_lost_is_an_error(served):
    urls, paths, _ = served
    state, _ = stopped(samples(names(urls)).shuffle(buffer_size=100).map(checked_key), 50, None)
    paths[10].unlink()
    with pytest.raises(ValueError, match=paths[10].name):
        resumed(state, None, 150)


def test_where_no_file_is_counted_another_number_of_skips_is_refused(served):
    urls, paths, _ = served
    state, _ = stopped(names(urls).read_from_http(skip_on_error=True).map(path_of).shuffle(buffer_size=2), 9, None)
    paths[2].unlink()
    with pytest.raises(ValueError, match=r"0 items were skipped by HttpReader.*1 now"):
        resumed(state, None)
