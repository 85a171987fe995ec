"""The command `python -m torchdata.datapipes index SHARDS`."""

import argparse
import json
import sys
import tarfile
from typing import Any

from torchdata.datapipes.iter.shards.format import Format
from torchdata.datapipes.iter.shards.index import split_location
from torchdata.datapipes.iter.shards.indexing import SCAN_THREADS, write_indexes
from torchdata.datapipes.iter.shards.jsonl_format import JsonlFormat
from torchdata.datapipes.iter.shards.locations import find_shards, patterns_in
from torchdata.datapipes.iter.shards.parquet_format import ParquetFormat
from torchdata.datapipes.iter.shards.tar_format import TarFormat

_FORMATS: dict[str, Format] = {"tar": TarFormat(), "parquet": ParquetFormat(), "jsonl": JsonlFormat()}


def _options(text: str) -> dict[str, Any]:
    try:
        options = json.loads(text)
    except (ValueError, RecursionError):
        options = None
    if not isinstance(options, dict):
        # Without the text, which may hold credentials.
        raise argparse.ArgumentTypeError("it must be a JSON object, such as '{\"anon\": true}'")
    return options


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m torchdata.datapipes")
    index = parser.add_subparsers(dest="command", required=True).add_parser(
        "index",
        help="count the samples of tar, Parquet or JSON Lines shards",
        description="Write the counts, offsets and checksums of shards into the folder .torchdata-index beside them. "
        "It can be interrupted: another run skips the shards whose index is up to date.",
    )
    index.add_argument("shards", nargs="+", metavar="SHARDS", help="a path, folder, glob, URL or brace pattern")
    index.add_argument("--format", choices=_FORMATS, help="by default, the first of these that the files' names show")
    index.add_argument("--to", metavar="FOLDER", help="write there instead, and then pass counts='FOLDER/counts.json'")
    index.add_argument("--force", action="store_true", help="scan also the shards whose index seems up to date")
    index.add_argument("--jobs", type=int, default=SCAN_THREADS, metavar="N", help="shards at once (%(default)s)")
    index.add_argument("--storage-options", type=_options, default={}, metavar="JSON", help="for the store's client")
    index.add_argument(
        "--on-error",
        choices=["raise", "warn"],
        default="raise",
        help="with 'warn', a damaged shard counts as its samples before the damage",
    )
    return parser


def _shards_of(name: str | None, patterns: list[str], options: dict[str, Any]) -> tuple[Format, list[str]]:
    formats = [_FORMATS[name]] if name else list(_FORMATS.values())
    suffixes = tuple(suffix for format in formats for suffix in format.suffixes)
    shards = find_shards(patterns_in(patterns), options, suffixes, "index")
    names = [split_location(shard)[1].lower() for shard in shards]
    format = next((format for format in formats if any(name.endswith(format.suffixes) for name in names)), formats[0])
    # A folder of tar shards may also hold their metadata, as Parquet.
    others = tuple(set(suffixes) - set(format.suffixes))
    return format, [shard for shard, name in zip(shards, names, strict=True) if not name.endswith(others)]


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    options, folder, tolerant = arguments.storage_options, arguments.to or None, arguments.on_error == "warn"
    try:
        format, shards = _shards_of(arguments.format, arguments.shards, options)
        counts = write_indexes(
            format, shards, folder, options, force=arguments.force, tolerant=tolerant, jobs=arguments.jobs
        )
    except tarfile.ReadError as error:
        print(f"error: {error} To index the other shards anyway, add --on-error warn.", file=sys.stderr)
        return 1
    except (OSError, ValueError, ImportError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted. Run the same command again to go on.", file=sys.stderr)
        return 130
    print(f"Indexed. Shards: {len(counts):,}. Samples: {sum(count.samples for count in counts):,}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
