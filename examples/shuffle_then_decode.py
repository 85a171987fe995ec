"""Shuffles open tar members, decodes them afterwards, and runs several epochs with workers.

usage: python shuffle_then_decode.py [SHARD ...]

Without shards, it writes a few of its own. It needs the `images` and `progress` extras.
"""

import argparse
import tempfile
from pathlib import Path

from demo_shards import write_shards
from tqdm import tqdm

from torchdata.dataloader2 import DataLoader2, MultiProcessingReadingService
from torchdata.datapipes.iter import IterableWrapper
from torchdata.datapipes.utils import decode_sample


def run(shards: list[str], total: int | None, epochs: int, workers: int) -> None:
    pipe = IterableWrapper(shards).shuffle().sharding_filter().open_files("rb").load_from_tar().webdataset()
    # The buffer holds references into the shards, not images, so it fills at once and takes little memory.
    pipe = pipe.shuffle(buffer_size=1000).map(decode_sample)
    if total is not None:
        pipe = pipe.set_length(total)

    print(f"Reading {len(shards)} shards with {workers} workers: shuffle first, decode afterwards.")
    with DataLoader2(pipe, reading_service=MultiProcessingReadingService(workers), profile=True) as loader:
        loader.seed(0)
        for sample in loader:
            print("A sample:", {name: f"{value!r:.60}" for name, value in sample.items() if name != "__key__"})
            print("Leaving this epoch with open members in the buffers. torchdata 0.9.0 would hang at the next.")
            break
        for epoch in range(1, epochs + 1):
            keys = [Path(sample["__key__"]) for sample in tqdm(loader, desc=f"epoch {epoch}", leave=False)]
            first = ", ".join(f"{key.parent.name}/{key.name}" for key in keys[:3])
            print(f"Epoch {epoch}: {len(keys)} samples, beginning with {first}")
        print(loader.stats())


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
