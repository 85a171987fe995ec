"""Times this package beside its peers. See docs/performance.md, or run `python -m benchmarks --help`."""
