"""Pretrains a tiny language model on a packed blend of Parquet and JSON Lines, and resumes on any number of ranks.

usage: torchrun --standalone --nproc-per-node 2 pretrain_language_model.py FOLDER --steps 100
       torchrun --standalone --nproc-per-node 3 pretrain_language_model.py FOLDER --steps 200 --web 0.2 --books 0.8

The data is FOLDER/web/*.jsonl and FOLDER/books/*.parquet, with a `text` in each row. Made-up text is written there if
FOLDER is new. The second command goes on from the first one's checkpoint, with the tokens that it had not yet seen.
It needs transformers and the `parquet` extra.
"""

import argparse
import json
import random
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM

from torchdata.dataloader2 import DataLoader2
from torchdata.datapipes.iter import JsonlSamples, Mix, ParquetSamples

# The tokens below these are bytes.
END, PAD = 256, 257
LENGTH = 128


def write_text(folder: Path) -> None:
    rng = random.Random(0)
    for name, words in ("web", ["click", "here", "for", "more"]), ("books", ["once", "upon", "a", "time"]):
        (folder / name).mkdir(parents=True)
        for shard in range(4):
            rows = [{"text": " ".join(rng.choices(words, k=rng.randint(1, 40)))} for _ in range(1000)]
            if name == "web":
                (folder / name / f"{shard}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            else:
                pq.write_table(pa.Table.from_pylist(rows), folder / name / f"{shard}.parquet")


def tokenize(row: dict[str, Any]) -> list[int]:
    return [*row["text"].encode(), END]


def make_loader(args: argparse.Namespace) -> DataLoader2[Any]:
    web = JsonlSamples(args.folder / "web", shuffle=True)
    books = ParquetSamples(args.folder / "books", shuffle=True, columns=["text"])
    documents = Mix({"web": (web, args.web), "books": (books, args.books)}).map(tokenize)
    # New weights apply from each worker's next window. The default one would outlast this short run.
    rows = documents.pack_sequences(LENGTH, pad_id=PAD, window=args.window)
    loader: DataLoader2[Any] = DataLoader2(rows.batch(4).collate(), num_workers=2)
    loader.seed(0)
    return loader


def make_model() -> LlamaForCausalLM:
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=PAD + 1, max_position_embeddings=LENGTH, **sizes))


def loss_of(model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    # With a cache or an `attention_mask`, transformers would let each document attend to those before it in the row.
    return model(**batch, use_cache=False).loss


def train(args: argparse.Namespace) -> None:
    model = torch.nn.parallel.DistributedDataParallel(make_model())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
    checkpoint, start = args.folder / "checkpoint.pt", 0
    with make_loader(args) as loader:
        parts: dict[str, Any] = {"model": model, "optimizer": optimizer, "loader": loader}
        if checkpoint.exists():
            state = torch.load(checkpoint, weights_only=True)
            start = state["step"]
            for name, part in parts.items():
                part.load_state_dict(state[name])
        # A Mix has no end, so the steps end the loop.
        for step, batch in zip(range(start + 1, args.steps + 1), loader, strict=False):
            if args.log_tokens:
                with open(args.folder / f"tokens-{dist.get_rank()}.log", "a") as log:
                    print(json.dumps(batch["input_ids"].tolist()), file=log)
            loss = loss_of(model, batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            # One rank's state is enough for all ranks, however many they will be.
            if dist.get_rank() == 0 and (step % args.save_every == 0 or step == args.steps):
                state = {name: part.state_dict() for name, part in parts.items()}
                torch.save({"step": step, **state}, checkpoint.with_suffix(".part"))
                checkpoint.with_suffix(".part").replace(checkpoint)
                print(f"step {step}: loss {loss.item():.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=100, help="the step to stop at")
    parser.add_argument("--save-every", type=int, default=10)
    parser.add_argument("--web", type=float, default=0.7, help="the weight of the JSON Lines")
    parser.add_argument("--books", type=float, default=0.3, help="the weight of the Parquet")
    parser.add_argument("--window", type=int, default=100, help="how many documents are packed together")
    parser.add_argument("--log-tokens", action="store_true", help="write each step's tokens to FOLDER")
    args = parser.parse_args()
    dist.init_process_group("gloo")
    if dist.get_rank() == 0 and not args.folder.exists():
        write_text(args.folder)
    dist.barrier()
    train(args)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
