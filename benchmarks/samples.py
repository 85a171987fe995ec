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

import numpy

from torchdata.dataloader2 import DataLoader2
from torchdata.datapipes.iter import TarSamples
from torchdata.datapipes.iter.seeking.source import Plan
from torchdata.datapipes.iter.shards.count_files import Counts
from torchdata.datapipes.iter.shards.format import Count
from torchdata.datapipes.iter.shards.index import ShardIndex, index_location
from torchdata.datapipes.iter.shards.tar_format import TarFormat

BATCH = 64
_LATENCY_SECONDS = 0.03
_FORK = multiprocessing.get_context("fork")


class Setting(NamedTuple):
    folder: Path
    # Divides the number of samples in a shard.
    shrink: int
    misses: list[str]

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


def _planned(pipe: TarSamples, cuts: list[list[int]]) -> Plan:
    """The plan of the last layout. `cuts` has a row for each layout: the samples that its workers have consumed."""
    plan = pipe.plan(0, len(cuts[0]), None)
    for row, following in itertools.pairwise(cuts):
        plan = pipe.divide_rest(plan, [(count,) for count in row], len(following))
    return plan


def _share(pipe: TarSamples, plan: Plan, worker: int) -> Iterator[dict[str, Any]]:
    """One worker's samples. It reads a copy of the pipe, and so has no index yet."""
    return (sample for _, sample in copy.deepcopy(pipe).read(plan, worker, (0,)))


def _corpus(setting: Setting) -> tuple[Path, int, int]:
    """The folder of 20 shards of 30 KB samples, and their samples and bytes in all."""
    folder, count, rng = setting.folder / "corpus", 3000 // setting.shrink, random.Random(0)
    if not folder.exists():
        folder.mkdir()
        for shard in range(20):
            sizes = (rng.randrange(20_000, 40_000) for _ in range(count))
            _write_shard(folder / f"{shard}.tar", range(shard * count, (shard + 1) * count), sizes)
    return folder, 20 * count, sum(path.stat().st_size for path in folder.glob("*.tar"))


def fetched(setting: Setting) -> Iterator[str]:
    folder, total, size = _corpus(setting)
    yield "| Workers on all ranks | Fetched in an epoch, in times the data |\n|---|--:|"
    with _served(folder.joinpath, 0) as store:
        pipe = TarSamples(store.url + "/{0..19}.tar", shuffle=True)
        for before, workers in (0, 1), (0, max(64 // setting.shrink, 2)), (8, max(64 // setting.shrink, 3)):
            # With two layouts, the first has delivered 90%. What it had fetched beyond that is left out.
            cuts = [[total * 9 // 10 // before] * before] if before else []
            done = (itertools.islice(_share(pipe, _planned(pipe, cuts), n), cuts[0][0]) for n in range(before))
            found = [_number_of(each) for samples in done for each in samples]
            store.take_bytes_sent()
            plan, earlier = _planned(pipe, [*cuts, [0] * workers]), len(found) / total
            found += [_number_of(each) for worker in range(workers) for each in _share(pipe, plan, worker)]
            _require(sorted(found) == list(range(total)))
            ratio = earlier + store.take_bytes_sent() / size
            setting.aim(ratio <= 1.1, f"{workers} workers fetch {ratio:.2f} times the data")
            yield f"| {f'{before}, and from 90% on {workers}' if before else workers} | {ratio:.3f} |"


def _loader(pipe: Any, workers: int) -> Any:
    return DataLoader2(pipe.map(_number_of).batch(BATCH), num_workers=workers)


def resuming(setting: Setting) -> Iterator[str]:
    folder, total, size = _corpus(setting)
    yield "| Stopped at | Workers | Fetched for the rest, of the data | First batch | State |\n|---|---|--:|--:|--:|"
    with _served(folder.joinpath, _LATENCY_SECONDS) as store:
        pipe = TarSamples(store.url + "/{0..19}.tar", shuffle=True)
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


def _counts_file(setting: Setting, shards: int, count: Count) -> tuple[str, Path]:
    """A pattern for so many equal shards, and the summary that the `index` command would write for them."""
    path = setting.folder / "counts.json"
    path.write_bytes(Counts({f"{number:06}.tar": count for number in range(shards)}).to_summary())
    return f"{{000000..{shards - 1:06}}}.tar", path


def mixing(setting: Setting) -> Iterator[str]:
    """Only the order is computed. The samples have 110 kB, and their 1,000 labels are sorted."""
    yield f"| Sorted shards, on 8 ranks of 8 workers | Labels in a batch of {BATCH}, of 62 |\n|---|--:|"
    for shards, count, unit in (1024, 1250, 1), (100_000 // setting.shrink, 10_000, 1), (1024, 1250, 0):
        pattern, counts = _counts_file(setting, shards, Count(count, count * 110_000, unit))
        pipe = TarSamples(f"{setting.folder}/{pattern}", shuffle=True, counts=counts)
        plan, labels = pipe.plan(0, 64, None), list[int]()
        for worker in range(0, 64, setting.shrink):
            samples = itertools.chain.from_iterable(pipe.rounds(plan, worker, 0))
            batches = numpy.fromiter(samples, int, 100 * BATCH).reshape(-1, BATCH) * 1000 // (shards * count)
            labels += (len(set(batch)) for batch in batches.tolist())
        setting.aim(statistics.mean(labels) >= 56 or not unit, f"{shards} shards mix badly")
        yield f"| {shards:,} of {count:,} samples{'' if unit else ', compressed'} | {statistics.mean(labels):.1f} |"


def starting(setting: Setting) -> Iterator[str]:
    shards, count, workers = 100_000 // setting.shrink, 10_000 // setting.shrink, 8192 // setting.shrink
    shard, rng = setting.folder / "any.tar", random.Random(0)
    _write_shard(shard, range(count), itertools.repeat(8000))
    index = Path(index_location(str(shard)))
    pattern, counts = _counts_file(setting, shards, ShardIndex.from_bytes(index.read_bytes(), "").count)
    layouts = [workers, *(rng.randint(workers // 2, workers) for _ in range(29)), workers]
    cuts = [[rng.randrange(shards * count // workers // 30) for _ in range(size)] for size in layouts]
    yield f"| {shards:,} shards of {count:,} samples, {workers:,} workers | First sample | Memory | State |"
    yield "|---|--:|--:|--:|"
    # Every name leads to the same shard.
    with _served(lambda name: {".idx": index, "json": counts}.get(name[-4:], shard), 0) as store:

        def first_sample(saved: Plan | None, cursors: list[tuple[int]]) -> None:
            pipe = TarSamples(f"{store.url}/{pattern}", shuffle=True)
            plan = pipe.plan(0, workers, None) if saved is None else pipe.divide_rest(saved, cursors, workers)
            next(_share(pipe, plan, workers // 2))

        saved = _planned(TarSamples(f"{store.url}/{pattern}", shuffle=True), cuts[:-1])
        for name, plan, row in ("A fresh epoch", None, []), ("After 30 changes of layout", saved, cuts[-2]):
            start, cursors = perf_counter(), [(count,) for count in row]
            first_sample(plan, cursors)
            seconds = perf_counter() - start
            # Apart, because tracing slows it down.
            store.take_bytes_sent()
            tracemalloc.start()
            first_sample(plan, cursors)
            megabytes = tracemalloc.get_traced_memory()[1] / 1e6
            tracemalloc.stop()
            # Uncompressed. All else in a state takes about a kilobyte.
            state = len(pickle.dumps((plan, cursors))) / 1e6
            setting.aim(seconds < 2 and megabytes < 100 and state < 1, f"{name.lower()} is over 2 s, 100 MB or 1 MB")
            yield f"| {name} | {seconds:.2f} s | {megabytes:.0f} MB | {f'{state:.2f} MB' if plan else ''} |"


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
