"""Measures `TarSamples`: bytes fetched, resuming, mixing, and starting on a billion samples. Prints Markdown tables."""

import argparse
import copy
import http.server
import io
import itertools
import multiprocessing
import pickle
import random
import statistics
import sys
import tarfile
import tempfile
import tracemalloc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import perf_counter, sleep
from typing import Any, NamedTuple

from torchdata.dataloader2 import DataLoader2, MultiProcessingReadingService
from torchdata.datapipes.iter import IterableWrapper, TarSamples
from torchdata.datapipes.iter.shards.index import index_location
from torchdata.datapipes.iter.shards.tar_format import TarFormat

BATCH = 64
_LATENCY_SECONDS = 0.03
_FORK = multiprocessing.get_context("fork")


class Setting(NamedTuple):
    folder: Path
    # Divides the number of samples in a shard, and the buffer.
    shrink: int
    misses: list[str]

    @property
    def buffer_size(self) -> int:
        return 1000 // self.shrink

    def aim(self, holds: bool, miss: str) -> None:
        if not holds and self.shrink == 1:
            self.misses.append(miss)


def _require(holds: bool) -> None:
    if not holds:
        sys.exit("Samples were lost or repeated.")


def _write_shard(path: Path, numbers: range, sizes: Iterable[int]) -> None:
    """A shard and its index. Each sample is one file that is named by its number."""
    with tarfile.open(path, "w") as tar:
        for number, size in zip(numbers, sizes, strict=False):
            member = tarfile.TarInfo(f"{number}.jpg")
            member.size = size
            tar.addfile(member, io.BytesIO(bytes(size)))
    index = Path(index_location(str(path)))
    index.parent.mkdir(exist_ok=True)
    index.write_bytes(TarFormat().scan(str(path), {}, tolerant=False).index.to_bytes())


def _number_of(sample: dict[str, Any]) -> int:
    return int(sample["__key__"].rpartition("/")[2])


class Store(NamedTuple):
    url: str
    sent: Any

    def take_bytes_sent(self) -> int:
        # Replies to requests that were given up are still on their way.
        sleep(3 * _LATENCY_SECONDS)
        with self.sent.get_lock():
            count, self.sent.value = self.sent.value, 0
        return int(count)


@contextmanager
def _served(file_at: Callable[[str], Path], latency: float) -> Iterator[Store]:
    """An object store in another process. It counts a reply in full, even if the client hangs up."""
    sent = _FORK.Value("q", 0)

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def handle(self) -> None:
            with suppress(ConnectionError):
                super().handle()

        def do_GET(self) -> None:
            sleep(latency)
            if not (path := file_at(self.path[1:])).is_file():
                return self.send_error(404)
            size = path.stat().st_size
            first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
            start, stop = int(first), min(int(last or size) + 1, size)
            with sent.get_lock():
                sent.value += stop - start
            self.send_response(206)
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{size}")
            self.send_header("Content-Length", str(stop - start))
            self.send_header("ETag", '"1"')
            self.end_headers()
            with path.open("rb") as file:
                self.connection.sendfile(file, start, stop - start)

        def log_message(self, *arguments: Any) -> None:
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 128

    with Server(("127.0.0.1", 0), Handler) as server:
        process = _FORK.Process(target=server.serve_forever, daemon=True)
        process.start()
        try:
            yield Store(f"http://127.0.0.1:{server.server_port}", sent)
        finally:
            process.kill()
            process.join()


def _share(pipe: TarSamples, cuts: list[list[int]], share: int) -> TarSamples:
    pipe = copy.deepcopy(pipe)
    pipe.apply_sharding(len(cuts[-1]), share)
    pipe.seek(0, 0, cuts)
    return pipe


def _corpus(setting: Setting) -> tuple[Path, int, int]:
    """The folder of 20 shards of 8 KB samples, and their samples and bytes in all."""
    folder, count, rng = setting.folder / "corpus", 3000 // setting.shrink, random.Random(0)
    if not folder.exists():
        folder.mkdir()
        for shard in range(20):
            sizes = (rng.randrange(4_000, 12_000) for _ in range(count))
            _write_shard(folder / f"{shard}.tar", range(shard * count, (shard + 1) * count), sizes)
    return folder, 20 * count, sum(path.stat().st_size for path in folder.glob("*.tar"))


def fetched(setting: Setting) -> Iterator[str]:
    folder, total, size = _corpus(setting)
    yield "| Ranks x workers | Fetched in an epoch, in times the data |\n|---|--:|"
    with _served(folder.joinpath, 0) as store:
        pipe = TarSamples(store.url + "/{0..19}.tar", shuffle=True, buffer_size=setting.buffer_size)
        for before, shares in (0, 1), (0, 7), (0, 64), (0, 512 // setting.shrink), (8, max(64 // setting.shrink, 3)):
            # With two layouts, the first has delivered 90%. What it had fetched beyond that is left out.
            cuts = [[total * 9 // 10 // before] * before] if before else []
            done = [itertools.islice(_share(pipe, [[0] * before], share), cuts[0][0]) for share in range(before)]
            found = [_number_of(each) for samples in done for each in samples]
            del done
            store.take_bytes_sent()
            cuts, earlier = [*cuts, [0] * shares], len(found) / total
            found += [_number_of(each) for share in range(shares) for each in _share(pipe, cuts, share)]
            _require(sorted(found) == list(range(total)))
            ratio = earlier + store.take_bytes_sent() / size
            setting.aim(ratio <= 1.1, f"{shares} shares fetch {ratio:.2f} times the data")
            yield f"| {f'{before}, and from 90% on {shares}' if before else shares} | {ratio:.3f} |"


def _loader(pipe: Any, workers: int) -> Any:
    service = MultiProcessingReadingService(workers, multiprocessing_context="fork")
    return DataLoader2(pipe.map(_number_of).batch(BATCH), reading_service=service, save_graph=False)


def resuming(setting: Setting) -> Iterator[str]:
    folder, total, size = _corpus(setting)
    yield "| Stopped at | Workers | Fetched for the rest, of the data | First batch | State |\n|---|---|--:|--:|--:|"
    with _served(folder.joinpath, _LATENCY_SECONDS) as store:
        pipe = TarSamples(store.url + "/{0..19}.tar", shuffle=True, buffer_size=setting.buffer_size)
        stops, done = [], list[int]()
        with _loader(pipe, 2) as loader:
            loader.seed(0)
            running = iter(loader)
            for percent in 10, 90:
                while len(done) < total * percent // 100:
                    done += next(running)
                stops.append((percent, loader.state_dict(), list(done)))
        for (percent, state, done), workers in itertools.product(stops, (2, 3)):
            store.take_bytes_sent()
            start = perf_counter()
            with _loader(pipe, workers) as loader:
                loader.load_state_dict(state)
                running = iter(loader)
                rest = list(next(running))
                seconds = perf_counter() - start
                rest += itertools.chain.from_iterable(running)
            _require(sorted(done + rest) == list(range(total)))
            share, state_bytes = store.take_bytes_sent() / size, len(pickle.dumps(state))
            yield f"| {percent}% | 2, then {workers} | {share:.0%} | {seconds:.2f} s | {state_bytes / 1000:.1f} KB |"


def _distinct_labels(pipe: Any, label_size: int, seeds: int) -> float:
    counts = []
    with DataLoader2[Any](pipe.map(_number_of).batch(BATCH, drop_last=True)) as loader:
        for seed in range(seeds):
            loader.seed(seed)
            counts += [len({number // label_size for number in batch}) for batch in loader]
    return statistics.mean(counts)


def mixing(setting: Setting) -> Iterator[str]:
    yield f"| Samples in a shard | In a label | Labels in a batch of {BATCH} | The chain |\n|--:|--:|--:|--:|"
    total = 40_000 // setting.shrink
    for shard_size, label_size in (20, 20), (100, 100), (1000, 1000), (10_000, 1300), (10_000, 200):
        if not (folder := setting.folder / f"sorted-{shard_size}").exists():
            folder.mkdir()
            for start in range(0, total, shard_size):
                numbers = range(start, min(start + shard_size, total))
                _write_shard(folder / f"{start:06}.tar", numbers, itertools.repeat(0))
        paths = IterableWrapper(sorted(map(str, folder.glob("*.tar"))))
        chain = paths.shuffle().open_files("b").load_from_tar().webdataset().shuffle(buffer_size=setting.buffer_size)
        source = TarSamples(folder, shuffle=True, buffer_size=setting.buffer_size)
        ours, theirs = (_distinct_labels(pipe, label_size, seeds=2) for pipe in (source, chain))
        setting.aim(ours >= theirs, f"shards of {shard_size} samples mix worse than in the chain")
        yield f"| {shard_size:,} | {label_size:,} | {ours:.1f} | {theirs:.1f} |"


def starting(setting: Setting) -> Iterator[str]:
    shards, count, shares = 100_000 // setting.shrink, 10_000 // setting.shrink, 8192
    shard = setting.folder / "any.tar"
    _write_shard(shard, range(count), itertools.repeat(100))
    counts = {f"train-{number:06}.tar": count for number in range(shards)}
    rng, length = random.Random(0), shards * count // shares
    late = [length * 9 // 10 + rng.randrange(length // 100 + 1) for _ in range(shares)]
    cases = {
        "A fresh epoch": [[0] * shares],
        "Resuming at 90%": [late],
        "After three changes of layout": [late, [1] * 4096, [2] * 6000, [0] * shares],
    }
    yield f"| {shards:,} shards of {count:,} samples, {shares:,} workers | First sample | Memory |\n|---|--:|--:|"
    # Every name leads to the same shard.
    with _served(lambda name: Path(index_location(str(shard))) if name.endswith(".idx") else shard, 0) as store:

        def first_sample(cuts: list[list[int]]) -> None:
            pipe = TarSamples(f"{store.url}/train-{{000000..{shards - 1:06}}}.tar", shuffle=True, counts=counts)
            next(iter(_share(pickle.loads(pickle.dumps(pipe)), cuts, 5000)))

        for name, cuts in cases.items():
            start = perf_counter()
            first_sample(cuts)
            seconds = perf_counter() - start
            # Apart, because tracing slows it down.
            tracemalloc.start()
            first_sample(cuts)
            megabytes = tracemalloc.get_traced_memory()[1] / 1e6
            tracemalloc.stop()
            setting.aim(seconds < 2 and megabytes < 100, f"{name.lower()} takes over 2 s or 100 MB")
            yield f"| {name} | {seconds:.2f} s | {megabytes:.0f} MB |"


def main() -> int:
    tables = {table.__name__: table for table in (fetched, resuming, mixing, starting)}
    parser = argparse.ArgumentParser("python -m benchmarks.samples", description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=list(tables), default=list(tables))
    parser.add_argument("--quick", action="store_true", help="run on tiny data: shows that all works, and no more")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="torchdata-benchmarks-") as folder:
        setting = Setting(Path(folder), 50 if options.quick else 1, [])
        for name in options.tables:
            print(*tables[name](setting), "", sep="\n", flush=True)
    for miss in setting.misses:
        print(f"Missed: {miss}.")
    return 1 if setting.misses else 0


if __name__ == "__main__":
    sys.exit(main())
