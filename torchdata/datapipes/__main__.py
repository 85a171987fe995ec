"""The command line: `torchdata-datapipes`, or `python -m torchdata.datapipes`."""

import argparse
import json
import os
import sys
import tarfile
import warnings
from itertools import takewhile
from typing import Any, NoReturn

from torchdata.datapipes._commands.dataset import Dataset
from torchdata.datapipes._commands.info import info
from torchdata.datapipes._commands.show import show
from torchdata.datapipes._commands.values import printable, say
from torchdata.datapipes._commands.verify import verify
from torchdata.datapipes._io.redaction import Redaction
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


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        say(f"error: {Redaction().scrub(message)}. See `{self.prog} --help`.", sys.stderr)
        sys.exit(2)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="torchdata-datapipes", description="Work with tar, Parquet or JSON Lines shards.")
    parser.set_defaults(jobs=SCAN_THREADS, html=None)
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, text: str, details: str = "") -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=text, description=f"{text} {details}")
        own.add_argument("shards", nargs="+", metavar="SHARDS", help="a path, folder, glob, URL or brace pattern")
        own.add_argument("--format", choices=_FORMATS, help="by default, the first of these that the files' names show")
        own.add_argument("--storage-options", type=_options, default={}, metavar="JSON", help="for the store's client")
        if name != "index":
            own.add_argument("--counts", metavar="FILE", help="a file of counts, such as `index --to` writes")
        if name in ("index", "verify"):
            own.add_argument("--jobs", type=int, default=SCAN_THREADS, metavar="N", help="shards at once (%(default)s)")
        return own

    index = add(
        "index",
        "Write the counts, offsets and checksums of shards into the folder .torchdata-index beside them.",
        "It can be interrupted: another run skips the shards whose index is up to date.",
    )
    index.add_argument("--to", metavar="FOLDER", help="write there instead, and then pass counts='FOLDER/counts.json'")
    index.add_argument("--force", action="store_true", help="scan also the shards whose index seems up to date")
    index.add_argument(
        "--on-error",
        choices=["raise", "warn"],
        default="raise",
        help="with 'warn', a damaged shard counts as its samples before the damage",
    )
    add("info", "Print the numbers of shards, samples and bytes, and the fields.").add_argument(
        "--json", action="store_true", help="print them as JSON"
    )
    add("verify", "Read everything, and report damaged shards, stale indexes and repeated keys.").add_argument(
        "--decode", action="store_true", help="also report the samples that cannot be decoded"
    )
    add("show", "Print samples.", "Give their numbers or keys after the shards, or get some at random.").add_argument(
        "--html", metavar="FILE", help="write a page with their pictures, audio and text instead"
    )
    return parser


def _shards_of(
    name: str | None, patterns: list[str], options: dict[str, Any], command: str
) -> tuple[Format, list[str]]:
    formats = [_FORMATS[name]] if name else list(_FORMATS.values())
    suffixes = tuple(suffix for format in formats for suffix in format.suffixes)
    shards = find_shards(patterns_in(patterns, command), options, suffixes, command)
    names = [split_location(shard)[1].lower() for shard in shards]
    format = next((format for format in formats if any(name.endswith(format.suffixes) for name in names)), formats[0])
    # A folder of tar shards may also hold their metadata, as Parquet.
    others = tuple(set(suffixes) - set(format.suffixes))
    return format, [shard for shard, name in zip(shards, names, strict=True) if not name.endswith(others)]


def _is_shard(name: str) -> bool:
    return any(split_location(name)[1].lower().endswith(format.suffixes) for format in _FORMATS.values())


def _run(arguments: argparse.Namespace) -> int:
    command, options, patterns, names = arguments.command, arguments.storage_options, arguments.shards, []
    if command == "show":
        # A shell expands a glob into several shards. The numbers and keys follow those.
        count = 1 + len(list(takewhile(_is_shard, patterns[1:])))
        patterns, names = patterns[:count], patterns[count:]
    format, shards = _shards_of(arguments.format, patterns, options, command)
    if command == "index":
        folder, tolerant = arguments.to or None, arguments.on_error == "warn"
        counts = write_indexes(
            format, shards, folder, options, force=arguments.force, tolerant=tolerant, jobs=arguments.jobs
        )
        say(f"Indexed. Shards: {len(counts):,}. Samples: {sum(count.samples for count in counts):,}.")
        return 0
    data = Dataset(format, shards, options, arguments.counts)
    if command == "verify":
        return 1 if verify(data, decode=arguments.decode, jobs=arguments.jobs) else 0
    if command == "info":
        info(data, as_json=arguments.json)
    else:
        show(data, names, arguments.html)
    return 0


def main(argv: list[str] | None = None) -> int:
    """Run a command, and return its exit status."""
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    if arguments.html is not None and not arguments.html.lower().endswith((".html", ".htm")):
        parser.error("--html takes a name that ends in .html, so that no shard is overwritten by mistake")
    is_index, usual_format = arguments.command == "index", warnings.formatwarning
    warnings.formatwarning = lambda message, *_, **__: f"warning: {printable(str(message))}\n"
    try:
        return _run(arguments)
    except BrokenPipeError:
        # A reader such as `head` has had enough. Python would complain when it flushes the rest at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        # A KeyError would put its message in quotes.
        message = error.args[0] if isinstance(error, KeyError) else error
        hint = " To index the other shards anyway, add --on-error warn."
        say(f"error: {message}{hint * (is_index and isinstance(error, tarfile.ReadError))}", sys.stderr)
        return 1
    except KeyboardInterrupt:
        say("Interrupted." + " Run the same command again to go on." * is_index, sys.stderr)
        return 130
    finally:
        warnings.formatwarning = usual_format


if __name__ == "__main__":
    sys.exit(main())
