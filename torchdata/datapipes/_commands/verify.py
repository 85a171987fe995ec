"""The command `verify`."""

import json
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, zip_longest
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

import numpy as np

from torchdata.datapipes._commands.dataset import Dataset, short_key
from torchdata.datapipes._commands.values import fields, file_name, say
from torchdata.datapipes._io.redaction import shown
from torchdata.datapipes.iter.shards.format import Count, Sample
from torchdata.datapipes.iter.shards.indexing import index_command
from torchdata.datapipes.iter.shards.locations import allows_threads
from torchdata.datapipes.utils.decoding import decode_sample

_BAR_WIDTH = 40
# A sample's key, if it has one, and its problems.
_Finding = tuple[str | None, list[str]]


class _Keys(NamedTuple):
    """The keys of a shard's samples. As strings, those of a large data set would not fit in memory."""

    hashes: Any
    packed: bytes


@contextmanager
def _noting(problems: list[str], shard: str = "") -> Iterator[None]:
    """Turn an error into a problem that names the shard. A missing library is no fault of the data."""
    try:
        yield
    except ImportError:
        raise
    except Exception as error:
        name = shown(shard)
        problems.append(str(error) if name in str(error) else f"{name}: {error}")


def _check_sample(shard: str, decode: bool, number: int, sample: Sample | ValueError) -> _Finding | None:
    if isinstance(sample, ValueError):
        return None, [str(sample)]
    key, problems = short_key(shard, number, sample), list[str]()
    with _noting(problems, shard):
        files = {file_name(name, value): value for name, value in fields(sample) if isinstance(value, bytes)}
        if decode:
            decode_sample({**files, "__key__": key}, extended=True)
    if "__key__" in sample:
        return key, problems
    return (None, problems) if problems else None


def _check_shard(data: Dataset, decode: bool, shard: str, stated: Count | None) -> tuple[int, _Keys, list[str]]:
    problems, keys, samples = list[str](), list[str](), 0
    with _noting(problems, shard):
        _, found, _, results = data.read(shard, partial(_check_sample, shard, decode))
        samples, keys = found.samples, [key for key, _ in results if key is not None]
        problems += (problem for _, own in results for problem in own)
        index = data.index(shard)
        for kind, claim in ("index", index.count if index else None), ("count", stated):
            if claim and (difference := _difference(claim, found)):
                raise ValueError(
                    f"{shown(shard)} is damaged, or its {kind} is stale: {difference}. Download it again, or if "
                    f"it was changed on purpose, run: {index_command([shard], '--force')}"
                )
    return samples, _Keys(np.fromiter(map(hash, keys), np.int64), zlib.compress(json.dumps(keys).encode())), problems


def _difference(claim: Count, found: Count) -> str | None:
    for name, what in ("samples", "number of samples"), ("size", "size"), ("checksum", "checksum"):
        if getattr(claim, name) not in (None, getattr(found, name)):
            return f"its {what} is {getattr(found, name)}, not {getattr(claim, name)}"
    return None


def _repeated_keys(shards: list[str], keys: list[_Keys]) -> Iterator[str]:
    hashes = np.sort(np.concatenate([own.hashes for own in keys]))
    repeated, first = set(hashes[1:][hashes[1:] == hashes[:-1]].tolist()), dict[str, str]()
    for shard, own in zip(map(shown, shards), keys if repeated else (), strict=False):
        for key in json.loads(zlib.decompress(own.packed)):
            if key in first:
                yield f"{shard}: the key {key!r} is repeated. It first comes in {first[key]}."
            elif hash(key) in repeated:
                first[key] = shard


def _draw_bar(done: int, total: int) -> None:
    """The cursor stays at the start of the line, and `_erase_bar` clears that for other output."""
    if sys.stderr.isatty():
        bar = "#" * (_BAR_WIDTH * done // total)
        print(f"[{bar:{_BAR_WIDTH}}] {done:,} of {total:,} shards", end="\r", file=sys.stderr, flush=True)


def _erase_bar() -> None:
    if sys.stderr.isatty():
        print("\x1b[K", end="", file=sys.stderr, flush=True)


def verify(data: Dataset, *, decode: bool, jobs: int) -> int:
    """Read all shards, print each problem, and return the number of problems."""
    count_problems, counts = list[str](), None
    with _noting(count_problems):
        counts = data.counts()
    samples, keys, total = 0, list[_Keys](), 0
    work = zip_longest(data.shards, counts or ())
    # Unlike an executor's, these threads are daemons, so an interrupt does not wait for a large shard.
    with ThreadPool(jobs if all(map(allows_threads, data.shards)) else 1) as pool:
        _draw_bar(0, len(data.shards))
        for own_samples, own_keys, problems in pool.imap(lambda each: _check_shard(data, decode, *each), work):
            _erase_bar()
            for problem in problems:
                say(problem)
            # Counting may have met the same damage.
            count_problems = [each for each in count_problems if not any(each in problem for problem in problems)]
            samples, total = samples + own_samples, total + len(problems)
            keys.append(own_keys)
            _draw_bar(len(keys), len(data.shards))
    _erase_bar()
    if not (samples or total or count_problems):
        count_problems.append("The shards have no samples.")
    for problem in chain(count_problems, _repeated_keys(data.shards, keys)):
        say(problem)
        total += 1
    say(f"Shards: {len(data.shards):,}. Samples: {samples:,}. Problems: {total:,}.")
    return total
