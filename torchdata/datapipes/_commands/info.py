"""The command `info`."""

import json
import random
from collections import defaultdict
from statistics import fmean
from typing import Any

from torchdata.datapipes._commands.dataset import Dataset
from torchdata.datapipes._commands.values import as_text, fields, printable, say
from torchdata.datapipes.iter.shards.format import Sample
from torchdata.datapipes.iter.shards.indexing import local_stamp
from torchdata.datapipes.iter.shards.locations import is_local


def _sizes(number: int, sample: Sample | ValueError) -> dict[str, int]:
    if isinstance(sample, ValueError):
        raise sample
    return {
        name: len(value if isinstance(value, bytes) else as_text(value).encode(errors="replace"))
        for name, value in fields(sample)
    }


def _facts(data: Dataset) -> dict[str, Any]:
    counts, heads = data.counts(), data.heads(_sizes, random.Random(0))
    sizes = {shard: local_stamp(shard)[0] for shard in data.shards if is_local(shard)}
    for shard, count in [*zip(data.shards, counts or (), strict=False), *(head[:2] for head in heads)]:
        if count.size is not None:
            sizes[shard] = count.size
    mean_size = fmean(sizes.values() or [0])
    size = round(sum(sizes.get(shard, mean_size) for shard in data.shards))
    is_whole = len(heads) == len(data.shards) and all(head.is_whole for head in heads)
    if counts and not is_whole:
        samples = sum(count.samples for count in counts)
    else:
        read_size = sum(sizes.get(head.location, mean_size) for head in heads)
        samples = round(sum(head.found.samples for head in heads) * (size / read_size if read_size else 1))
    seen, by_field = [sample for head in heads for sample in head.results], defaultdict(list)
    for sample in seen:
        for name, length in sample.items():
            by_field[name].append(length)
    is_exact = {"samples": counts or is_whole, "bytes": sizes.keys() >= set(data.shards), "fields": is_whole}
    indexed = [data.format.has_footer or data.index(head.location) is not None for head in heads]
    return {
        "format": data.format.suffixes[0][1:],
        "shards": len(data.shards),
        "samples": samples,
        "bytes": size,
        "index": "yes" if all(indexed) else "partial" if any(indexed) else "no",
        "fields": {
            name: {"share": len(own) / len(seen), "min": min(own), "mean": round(fmean(own)), "max": max(own)}
            for name, own in sorted(by_field.items())
        },
        "estimates": [name for name in is_exact if not is_exact[name]],
        "read": {"shards": len(heads), "samples": len(seen)},
    }


def info(data: Dataset, *, as_json: bool) -> None:
    """Print what the shards hold."""
    facts = _facts(data)
    if as_json:
        print(json.dumps(facts, indent=2))
        return
    say(f"Format:  {facts['format']}")
    for name in "shards", "samples", "bytes":
        say(f"{name.title() + ':':9}{facts[name]:,}{' (estimate)' * (name in facts['estimates'])}")
    read = facts["read"]
    say(f"Index:   {facts['index']}" + f" (of {read['shards']} shards checked)" * (read["shards"] < facts["shards"]))
    say("Fields:" + f"  (estimates from {read['samples']:,} samples)" * ("fields" in facts["estimates"]))
    width = max(map(len, map(printable, facts["fields"])), default=0)
    say(f"  {'':{width}} {'present':>8} {'min bytes':>12} {'mean':>12} {'max':>12}")
    for name, own in facts["fields"].items():
        say(f"  {printable(name):{width}} {own['share']:8.1%} {own['min']:12,} {own['mean']:12,} {own['max']:12,}")
