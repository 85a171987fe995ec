"""Holds docs/from-webdataset.md against the webdataset library: its table of stages, and its port of open_clip."""

import io
import re
from operator import itemgetter

import numpy
import pytest
import torch

from support.programs import ROOT
from support.ranks import on_ranks
from support.shards import write_tar
from torchdata.datapipes.iter import TarSamples

wds = pytest.importorskip("webdataset")
Image = pytest.importorskip("PIL.Image")

TEXT = (ROOT / "docs" / "from-webdataset.md").read_text()
STAGES = re.findall(r"^\| `(\..*?)` \| `(\..*?)` \|", TEXT.partition("## Stages")[2], re.MULTILINE)
assert len(STAGES) == 16


@pytest.fixture(scope="module")
def page():
    """The names that the page's Python blocks define."""
    names = {"__name__": "page"}
    exec("\n".join(re.findall(r"^```python\n(.*?)^```$", TEXT, re.DOTALL | re.MULTILINE)), names)
    return names


def picture(number, kind="PNG"):
    file = io.BytesIO()
    Image.new("L", (8, 8), number).save(file, kind, lossless=True)
    return file.getvalue()


def plain(value):
    """`value` without the differences that the page states: dots in field names, keys, and types of arrays."""
    if isinstance(value, dict):
        return {name.lstrip("."): plain(field) for name, field in value.items() if not name.startswith("__")}
    if isinstance(value, (list, tuple)):
        return [plain(each) for each in value]
    if isinstance(value, (Image.Image, numpy.ndarray, torch.Tensor)):
        return numpy.asarray(value).tolist()
    return value


def fail_on_three(pair):
    return pair[1] // (pair[1] - 3)


# What a row's stage is applied to, in each library, and its `fn`. The default is (caption, label) pairs.
DECODED, PAIRS = ('.decode("pil")', ".map(decode)"), ('.to_tuple("txt", "cls")', '.map(itemgetter(".txt", ".cls"))')
INPUTS = {
    "decode": [],
    "map_dict": [DECODED],
    "to_tuple": [DECODED],
    "unlisted": [DECODED, PAIRS, (".listed(4)", ".batch(4)")],
}
FUNCTIONS = {"select": lambda pair: pair[1] > 6, "map": itemgetter(0), "map_dict": str, "map_tuple": str.upper}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("row", STAGES, ids=itemgetter(0))
def test_a_stage_gives_what_webdatasets_does(row, page, tmp_path, monkeypatch):
    # Its warning handler sleeps for half a second.
    monkeypatch.setattr(wds.handlers.time, "sleep", lambda _: None)
    fields = [{"png": picture(number), "txt": b"cat %d" % number, "cls": b"%d" % number} for number in range(10)]
    members = [(f"{number}.{end}", data) for number, each in enumerate(fields) for end, data in each.items()]
    shard, stage = write_tar(tmp_path / "0.tar", members), re.match(r"\.(\w+)", row[0])[1]
    names = {**page, "wds": wds, "fn": fail_on_three if "handler" in row[0] else FUNCTIONS.get(stage)}
    sources = wds.WebDataset(shard, shardshuffle=False), TarSamples(shard)
    chains = map("".join, zip(*INPUTS.get(stage, [DECODED, PAIRS]), row, strict=True))
    theirs, ours = (eval("x" + chain, {**names, "x": source}) for source, chain in zip(sources, chains, strict=True))
    expected, found = plain(list(theirs)), plain(list(ours))
    if stage == "shuffle":
        assert found != sorted(found)
        expected, found = sorted(expected), sorted(found)
    if stage == "with_length":
        assert len(ours) == len(theirs)
    assert found == expected != []


@pytest.fixture
def scraped(tmp_path):
    """Two shards with 48 good pairs, whose grey level is their caption, among samples that must be left out."""
    for shard in range(2):
        members = [("html.jpg", b"<html>Not found"), ("html.txt", b"0"), ("uncaptioned.png", picture(0))]
        for number in range(shard * 24, shard * 24 + 24):
            end, kind = [("png", "PNG"), ("webp", "WEBP"), ("jpg", "JPEG"), ("jpeg", "JPEG")][number % 4]
            members += [(f"{number}.{end}", picture(number, kind)), (f"{number}.txt", b"%d" % number)]
            members.append((f"{number}.json", b"not read, so it may be broken"))
        write_tar(tmp_path / f"{shard}.tar", [*members, ("no-image.txt", b"0")])
    return str(tmp_path / "{0..1}.tar")


def clip_loader(page, shards, **options):
    def tokenize(text):
        return torch.tensor([[int(text)]])

    return page["clip_loader"](shards, numpy.array, tokenize, batch_size=5, **options)


def captions(batches):
    found = []
    for images, tokens in batches:
        assert images.shape[1:] == (8, 8, 3)
        assert (images[:, 0, 0, 0] - tokens[:, 0]).abs().max() <= 1
        found.append(tokens[:, 0].tolist())
    return found


def flat(batches):
    return [number for batch in batches for number in batch]


def test_open_clips_validation_sees_each_good_pair_once(page, scraped):
    def on_rank(rank):
        with clip_loader(page, scraped, workers=2, training=False, distributed=True) as loader:
            return flat(captions(loader))

    assert sorted(flat(on_ranks(on_rank, 3))) == list(range(48))


def test_open_clips_training_has_full_batches_and_resumes(page, scraped):
    with clip_loader(page, scraped, workers=2, epoch_size=27) as loader:
        loader.seed(0)
        batches = iter(loader)
        first, state = captions([next(batches)]), loader.state_dict()
        rest, second_epoch = captions(batches), captions(loader)
    with clip_loader(page, scraped, workers=2, epoch_size=27) as loader:
        loader.load_state_dict(state)
        assert (captions(loader), captions(loader)) == (rest, second_epoch)
    assert {len(batch) for batch in first + rest + second_epoch} == {5}
    seen = flat(first + rest + second_epoch)
    assert len(set(seen)) == len(seen) >= 30
    assert seen != sorted(seen)
