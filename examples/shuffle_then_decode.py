"""Shuffles open tar members, decodes them afterwards, runs several epochs with workers, and resumes one.

usage: python shuffle_then_decode.py [SHARD ...]

Without shards, it writes a few of its own. It needs the `images` and `progress` extras.
"""

import argparse
import sys
import tempfile
from functools import partial
from pathlib import Path

from demo_shards import write_shards
from tqdm import tqdm

from torchdata.dataloader2 import DataLoader2
from torchdata.datapipes.iter import IterableWrapper
from torchdata.datapipes.utils import decode_sample


def make_loader(shards: list[str], total: int | None, workers: int) -> DataLoader2:
    pipe = IterableWrapper(shards).shuffle().sharding_filter().open_files("rb").load_from_tar().webdataset()
    # The buffer holds references into the shards, not images, so it fills at once and takes little memory.
    pipe = pipe.shuffle(buffer_size=1000).map(partial(decode_sample, extended=True, upright_rgb=True))
    if total is not None:
        pipe = pipe.set_length(total)
    return DataLoader2(pipe, num_workers=workers, profile=True)


def run(shards: list[str], total: int | None, epochs: int, workers: int) -> None:
    print(f"Reading {len(shards)} shards with {workers} workers: shuffle first, decode afterwards.")
    with make_loader(shards, total, workers) as loader:
        loader.seed(0)
        samples = iter(loader)
        if (sample := next(samples, None)) is None:
            sys.exit("These shards hold no samples. A sample is a group of files such as 0001.jpg and 0001.cls.")
        print("A sample:", {name: f"{value!r:.60}" for name, value in sample.items() if name != "__key__"})
        checkpoint, following = loader.state_dict(), next(samples, None)
        print("Leaving this epoch with open members in the buffers. torchdata 0.9.0 would hang at the next.")
        for epoch in range(1, epochs + 1):
            keys = [sample["__key__"] for sample in tqdm(loader, desc=f"epoch {epoch}", leave=False)]
            first = ", ".join(map(short, keys[:3]))
            print(f"Epoch {epoch}: {len(keys)} samples, beginning with {first}")
        print(loader.stats())

    if following is not None:
        with make_loader(shards, total, workers) as loader:
            loader.load_state_dict(checkpoint)
            resumed = next(iter(loader))
        print(f"After the first sample came {short(following['__key__'])}.")
        print(f"A new loader resumes from a checkpoint taken there with {short(resumed['__key__'])}.")


def short(key: str) -> str:
    return "/".join(Path(key).parts[-2:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shards", nargs="*", metavar="SHARD", help="WebDataset tar files, or folders of them")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    shards = []
    for path in map(Path, args.shards):
        found = sorted([*path.glob("*.tar*"), *path.glob("*.tgz")]) if path.is_dir() else [path] * path.exists()
        if not found:
            parser.error(f"{path} is neither a tar file nor a folder of tar files")
        shards += map(str, found)
    if shards:
        run(shards, None, args.epochs, args.workers)
        return
    with tempfile.TemporaryDirectory() as folder:
        print("Writing 4 shards of 250 JPEGs.")
        run(write_shards(Path(folder), shards=4, samples=250), 1000, args.epochs, args.workers)


if __name__ == "__main__":
    main()
