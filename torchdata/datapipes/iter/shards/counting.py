"""Finds how many samples each shard has."""

import os
from collections.abc import Mapping
from typing import Any

from torchdata.datapipes._io.redaction import public_name
from torchdata.datapipes.iter.shards.count_files import Count, Counts
from torchdata.datapipes.iter.shards.reading import whole_shard


def find_counts(
    shards: list[str], patterns: list[str], counts: Any, options: Mapping[str, Any], tolerant: bool
) -> list[Count]:
    if counts is None:
        return [Count(sum(1 for _ in whole_shard(shard, tolerant)), os.path.getsize(shard)) for shard in shards]
    if isinstance(counts, Mapping):
        known = Counts.from_mapping(counts)
    else:
        with open(counts, "rb") as file:
            known = Counts.from_bytes(file.read(), os.fspath(counts))
    found = []
    for shard in shards:
        if (count := known.of(shard)) is None:
            raise ValueError(f"TarSamples' `counts` has no count for {public_name(shard)}.")
        found.append(count)
    return found
