"""The command `show`."""

import base64
import io
import random
import re
import sys
from functools import partial
from html import escape
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np

from torchdata.datapipes._commands.dataset import Dataset, key_folder, short_key
from torchdata.datapipes._commands.values import as_text, fields, file_name, say
from torchdata.datapipes._io.redaction import shown, shown_key
from torchdata.datapipes.iter.shards import pipe
from torchdata.datapipes.iter.shards.format import Sample
from torchdata.datapipes.utils.decoding import decode_sample

Titled = list[tuple[str, Sample | ValueError]]

_TERMINAL_SAMPLES, _PAGE_SAMPLES = 5, 24
_TERMINAL_CHARACTERS, _PAGE_CHARACTERS = 1000, 20_000
_PICTURE_PIXELS = 640
_AUDIO_TYPES = {"wav": "wav", "flac": "flac", "ogg": "ogg", "opus": "ogg", "mp3": "mpeg", "m4a": "mp4"}
_PAGE = """<!doctype html>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width">
<title>Samples</title>
<style>
body { display: grid; grid-template-columns: repeat(auto-fill, minmax(20em, 1fr)); gap: 1em; font: 14px sans-serif }
article { border: 1px solid #bbb; border-radius: 6px; padding: 0 1em; overflow-wrap: anywhere }
h2 { font-size: 1em }
dt { color: #666 }
dd { margin: .2em 0 .8em; max-height: 24em; overflow: auto; white-space: pre-wrap }
img, audio { display: block; max-width: 100%; max-height: 20em }
</style>
"""


def _looked_up(data: Dataset, wanted: list[int | str], how_many: int) -> Titled:
    source = getattr(pipe, data.format.pipe)(data.shards, counts=data.counts_file, storage_options=data.options)
    wanted = wanted or sorted(random.sample(range(source.total), min(how_many, source.total)))
    return [(f"Sample {shown_key(which)}", source[which]) for which in wanted]


def _searched(data: Dataset, wanted: list[int | str]) -> Titled:
    """Without counts, the shards are read in order until all the samples are found."""
    found, before = dict[int | str, Sample | ValueError](), 0

    def match(shard: str, before: int, number: int, sample: Sample | ValueError) -> dict[Any, Any] | None:
        key = short_key(shard, number, sample)
        names = {before + number, key, key_folder(shard) + key}.intersection(wanted)
        return dict.fromkeys(names, _read(sample)) if names else None

    for shard in data.shards:
        reading = data.read(shard, partial(match, shard, before))
        found = {name: sample for matches in reading.results for name, sample in matches.items()} | found
        before += reading.found.samples
        if found.keys() >= set(wanted):
            return [(f"Sample {shown_key(which)}", found[which]) for which in wanted]
    missing = next(which for which in wanted if which not in found)
    raise LookupError(f"There is no sample {shown_key(missing)!r} among the {before:,} of these shards.")


def _from_heads(data: Dataset, how_many: int) -> Titled:
    heads = data.heads(lambda number, sample: (number, _read(sample)), random.Random())
    found = [(head.location, number, sample) for head in heads for number, sample in head.results]
    if not found:
        raise LookupError(f"There is no sample in {shown(heads[0].location)}.")
    if len(heads) < len(data.shards) or not all(head.is_whole for head in heads):
        say("These shards have no index, so the samples are from the starts of a few of them.", sys.stderr)
    chosen = random.sample(found, min(how_many, len(found)))
    return [(f"Sample {number} of {shown(shard)}", sample) for shard, number, sample in chosen]


def _read(sample: Sample | ValueError) -> Sample | ValueError:
    """The sample with its members as bytes, which outlive the shard's file."""
    if isinstance(sample, ValueError):
        return sample
    return {name: value.read() if hasattr(value, "read") else value for name, value in sample.items()}


def _described(name: str, value: Any, longest: int) -> tuple[str, Any]:
    """A field as text, and its image if it is one."""
    if isinstance(value, bytes):
        size, name = f"{len(value):,} bytes", file_name(name, value)
        if name.rpartition(".")[2].lower() in _AUDIO_TYPES:
            return f"audio, {size}", None
        try:
            value = decode_sample({name: value}, extended=True, upright_rgb=True)[name]
        except (ValueError, ImportError) as error:
            return f"{size}. {str(error).replace(' of sample None', '', 1)}", None
        if hasattr(value, "thumbnail"):
            return f"image, {value.width} x {value.height}, {size}", value
        if isinstance(value, np.ndarray):
            value = f"{value.dtype} {value.shape}\n{value}"
        elif isinstance(value, bytes):
            text = value.decode(errors="replace")
            value = size if re.search("[\0\ufffd]", text) else text
    text = as_text(value)
    return text[:longest] + f"... ({len(text):,} characters)" * (len(text) > longest), None


def _field_html(name: str, value: Any) -> str:
    text, image = _described(name, value, _PAGE_CHARACTERS)
    extension, media = file_name(name, value).rpartition(".")[2].lower() if isinstance(value, bytes) else "", ""
    if image is not None:
        image.thumbnail((_PICTURE_PIXELS, _PICTURE_PIXELS))
        image.save(file := io.BytesIO(), "JPEG", quality=90)
        media = f'<img alt="" src="data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}">'
    elif kind := _AUDIO_TYPES.get(extension):
        media = f'<audio controls src="data:audio/{kind};base64,{base64.b64encode(value).decode()}"></audio>'
    return f'<dt>{escape(name)}</dt><dd dir="auto">{media}{escape(text)}</dd>'


def _entries(sample: Sample | ValueError) -> list[tuple[str, Any]]:
    if isinstance(sample, ValueError):
        return [("error", str(sample))]
    key = [("__key__", shown_key(sample["__key__"]))] if "__key__" in sample else []
    return [*key, *fields(sample)]


def show(data: Dataset, names: list[str], page: str | None) -> None:
    """Print the samples with these numbers or keys, or some at random, or write them to the file `page`."""
    wanted = [int(name) if re.fullmatch("0|[1-9][0-9]*", name) else name for name in names]
    how_many = _PAGE_SAMPLES if page else _TERMINAL_SAMPLES
    if data.counts():
        samples = _looked_up(data, wanted, how_many)
    else:
        samples = _searched(data, wanted) if wanted else _from_heads(data, how_many)
    if page is None:
        for title, sample in samples:
            say(title)
            for name, value in _entries(sample):
                say(f"  {name}: {_described(name, value, _TERMINAL_CHARACTERS)[0]}")
        return
    articles = [
        f"<article><h2>{escape(title)}</h2><dl>{''.join(starmap(_field_html, _entries(sample)))}</dl></article>\n"
        for title, sample in samples
    ]
    Path(page).write_text(_PAGE + "".join(articles), encoding="utf-8", errors="backslashreplace")
    say(f"Wrote {page}. Samples: {len(samples):,}.")
