"""Trains a small classifier on several ranks, with checkpoints from which it resumes in mid-epoch.

usage: torchrun --standalone --nproc-per-node 2 distributed_training.py FOLDER [--shards URL]

FOLDER gets the checkpoint, and a few shards unless you name your own. Kill the job and start it again: it ends with the
very same weights. Start it on another number of ranks: it goes on with the samples that it had not yet seen.
It needs the `images` and `progress` extras.
"""

import argparse
import hashlib
import os
import random
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from demo_shards import COLOURS, write_shards
from tqdm import tqdm

from torchdata.dataloader2 import DataLoader2
from torchdata.datapipes.iter import TarSamples
from torchdata.datapipes.utils import decode_image, random_resized_crop


def augment(sample: dict[str, Any]) -> tuple[torch.Tensor, int, str]:
    pixels = decode_image(sample[".jpg"], 8, crop=random_resized_crop) / 255
    if random.random() < 0.5:
        pixels = pixels.flip(-1)
    return (pixels + 0.1 * torch.randn_like(pixels)).flatten(), int(sample[".cls"].read()), sample["__key__"]


def make_loader(shards: str) -> DataLoader2[Any]:
    pipe = TarSamples(shards, shuffle=True, buffer_size=100).map_or_skip(augment).batch(8).collate()
    loader: DataLoader2[Any] = DataLoader2(pipe, num_workers=2)
    loader.seed(0)
    return loader


def save(path: Path, step: int, parts: dict[str, Any]) -> None:
    # One rank's state is enough for all ranks, however many they will be.
    if dist.get_rank() == 0:
        state = {name: part.state_dict() for name, part in parts.items()}
        torch.save({"step": step, **state}, path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)


def train(args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8 * 8 * 3, len(COLOURS)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    checkpoint, step, steps = args.folder / "checkpoint.pt", 0, args.steps
    with make_loader(args.shards or str(args.folder / "shards")) as loader:
        parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "loader": loader}
        if checkpoint.exists():
            state = torch.load(checkpoint, weights_only=True)
            step = state["step"]
            for name, part in parts.items():
                part.load_state_dict(state[name])
        print(f"rank {dist.get_rank()} (pid {os.getpid()}) starts at step {step}\n", end="", flush=True)
        with tqdm(initial=step, total=steps, disable=dist.get_rank() != 0) as progress:
            while step < steps:
                for inputs, labels, keys in loader:
                    if args.log_samples:
                        with open(args.folder / f"samples-{os.getpid()}.log", "a") as log:
                            print(step, *keys, file=log)
                    loss = torch.nn.functional.cross_entropy(model(inputs), labels)
                    optimizer.zero_grad()
                    loss.backward()
                    optimizer.step()
                    step += 1
                    progress.update()
                    if step % args.save_every == 0:
                        save(checkpoint, step, parts)
                    if step == steps:
                        break
    if dist.get_rank() == 0:
        weights = b"".join(parameter.detach().numpy().tobytes() for parameter in model.parameters())
        print(f"weights after {step} steps: {hashlib.sha256(weights).hexdigest()}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--save-every", type=int, default=7)
    parser.add_argument("--shards", help="a folder, glob, URL or brace pattern of shards with .jpg and .cls members")
    parser.add_argument("--log-samples", action="store_true", help="write the keys of each step's samples to FOLDER")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    args.folder.mkdir(parents=True, exist_ok=True)
    if dist.get_rank() == 0 and not args.shards and not (args.folder / "shards").exists():
        (args.folder / "writing").mkdir(exist_ok=True)
        write_shards(args.folder / "writing", shards=4 * dist.get_world_size(), samples=50)
        (args.folder / "writing").rename(args.folder / "shards")
    dist.barrier()
    train(args)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
