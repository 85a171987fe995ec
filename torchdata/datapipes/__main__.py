"""The command `python -m torchdata.datapipes index SHARDS`."""

import argparse
import json
import sys
import tarfile
from typing import Any

from torchdata.datapipes.iter.shards.indexing import SCAN_THREADS, write_indexes
from torchdata.datapipes.iter.shards.locations import find_shards, patterns_in
from torchdata.datapipes.iter.shards.tar_format import TarFormat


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
        help="count the samples of tar shards for TarSamples",
        description="Write the counts and offsets of tar shards into the folder .torchdata-index beside them. "
        "It can be interrupted: another run skips the shards whose index is up to date.",
    )
    index.add_argument("shards", nargs="+", metavar="SHARDS", help="a path, folder, glob, URL or brace pattern")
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


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    options, folder, tolerant = arguments.storage_options, arguments.to or None, arguments.on_error == "warn"
    try:
        shards = find_shards(patterns_in(arguments.shards), options)
        counts = write_indexes(
            TarFormat(), shards, folder, options, force=arguments.force, tolerant=tolerant, jobs=arguments.jobs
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
