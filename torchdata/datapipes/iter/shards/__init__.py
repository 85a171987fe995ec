"""Data sets of tar shards: `TarSamples`, and the order, counts, indexes and cache that it works with."""
