"""Measure the loader: tokens/s a core, starting and resuming on 100B tokens, and memory over a long read.

    python tools/bench_loader.py [--folder SCRATCH]

Some shards of a million tokens are packed from made-up text. The large folder lists 100,000 shards, each a hard link
of its own to one of them, so every name is parsed, looked up and opened as in a real folder. Their contents come from
the page cache: the figures are the loader's, not the disk's. An index lists the same files in place.
Starting and resuming are timed in new processes, after the imports.
"""

import argparse
import hashlib
import json
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from dsprune import data
from dsprune.data import packing
from dsprune.data.packed import INDEX

WORDS = 100_000  # more than 65,536, so tokens take four bytes, as with most current models
SHARD_TOKENS, REAL_SHARDS, SHARDS = 10**6, 32, 100_000
BATCH_TOKENS = 2**17  # one rank's part of a step
FIRST_BATCH_TOKENS = 2**22  # a whole step
FAR_ROW = 48_000_000


def make_tokenizer() -> PreTrainedTokenizerFast:
    core = Tokenizer(models.WordLevel({"</s>": 0} | {f"w{word}": word for word in range(1, WORDS)}, "</s>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


def make_folders(scratch: Path) -> None:
    documents = (REAL_SHARDS + 2) * SHARD_TOKENS // 1000
    np.save(scratch / "ids.npy", np.random.default_rng(0).integers(1, WORDS, (documents, 999), np.int32))
    packing.SHARD_TOKENS = SHARD_TOKENS
    data.pack([str(scratch / "ids.npy")], make_tokenizer(), scratch / "real")
    index = json.loads((scratch / "real" / INDEX).read_bytes())
    full = [shard for shard in index["shards"] if shard["split"] == "train"][:REAL_SHARDS]
    originals = [full[number % REAL_SHARDS] for number in range(SHARDS)]
    originals += [shard for shard in index["shards"] if shard["split"] != "train"]
    (scratch / "packed").mkdir()
    index["shards"] = []
    for number, shard in enumerate(originals):
        name = f"{shard['split']}-text-{number:06}.tar"
        for suffix in ".tar", ".idx":
            os.link(
                (scratch / "real" / shard["name"]).with_suffix(suffix), (scratch / "packed" / name).with_suffix(suffix)
            )
        index["shards"].append(shard | {"name": name, "digest": hashlib.sha256(name.encode()).hexdigest()})
    (scratch / "packed" / INDEX).write_text(json.dumps(index, indent=2))


def make_index(scratch: Path) -> None:
    """Really indexes the distinct shards. Their other names share those entries."""
    shards = json.loads((scratch / "packed" / INDEX).read_bytes())["shards"][:SHARDS]
    (scratch / "tars").mkdir()
    for shard in shards[:REAL_SHARDS]:
        os.link(scratch / "packed" / shard["name"], scratch / "tars" / shard["name"])
    data.index([str(scratch / "tars")], make_tokenizer(), scratch / "index")
    index = json.loads((scratch / "index" / INDEX).read_bytes())
    starts = [piece for piece in index["shards"] if not piece["first"]]
    index["shards"] = [piece for piece in index["shards"] if piece["split"] != "train"]
    for number, shard in enumerate(shards):
        own = {
            "location": str(scratch / "packed" / shard["name"]),
            "tokens": shard["tokens"],
            "digest": shard["digest"],
        }
        index["shards"].append(starts[number % REAL_SHARDS] | own | {"split": "train"})
    (scratch / "index" / INDEX).write_text(json.dumps(index, indent=2))


def opened(scratch: Path, seq_len: int, kind: str = "packed") -> data.Mixture:
    return data.Mixture(data.Corpus(scratch / f"run-{kind}"), None, 0, seq_len, seed=0)


def seconds_to_first_batch(scratch: Path, kind: str, row: int) -> float:
    """What a run does, in its order. The first call prepares the run's folder, and later ones find it."""
    tokenizer, sources = make_tokenizer(), [str(scratch / kind)]
    started = time.perf_counter()
    if not row:
        data.check_sources(sources)
    data.prepare(sources, tokenizer, scratch / f"run-{kind}", field=None, tokens=10**11, begun=row > 0)
    mixture = opened(scratch, 2048, kind)
    mixture.held_out(2**16)
    mixture.read(range(row, row + FIRST_BATCH_TOKENS // 2048))
    return time.perf_counter() - started


def read(mixture: data.Mixture, seq_len: int, first_token: int, tokens: int) -> None:
    for start in range(first_token, first_token + tokens, BATCH_TOKENS):
        mixture.read(range(start // seq_len, (start + BATCH_TOKENS) // seq_len))


def tokens_per_second(scratch: Path, seq_len: int, tokens: int) -> tuple[float, float]:
    """By the clock, and by the CPU time of all threads."""
    mixture = opened(scratch, seq_len)
    clock, cpu = time.perf_counter(), time.process_time()
    read(mixture, seq_len, 0, tokens)
    return tokens / (time.perf_counter() - clock), tokens / (time.process_time() - cpu)


def footprints(scratch: Path, tokens: int, looks: int) -> list[tuple[int, float, int]]:
    """Tokens read, resident MiB and open files."""
    mixture, found = opened(scratch, 2048), []
    for look in range(looks):
        read(mixture, 2048, look * tokens, tokens)
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        descriptors = len(list(Path("/proc/self/fd").iterdir()))
        found.append(((look + 1) * tokens, pages * os.sysconf("SC_PAGE_SIZE") / 2**20, descriptors))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", help="where to write about 400 MB and 200,000 links, which are removed afterwards")
    with tempfile.TemporaryDirectory(dir=parser.parse_args().folder) as folder:
        scratch = Path(folder)
        make_folders(scratch)
        make_index(scratch)
        print(f"seconds to the held-out rows and a first batch of {FIRST_BATCH_TOKENS:,} tokens:")
        context = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(1, context, torch.set_num_threads, (1,), max_tasks_per_child=1) as fresh:
            for kind in "packed", "index":
                start, resume = (
                    fresh.submit(seconds_to_first_batch, scratch, kind, row).result() for row in (0, FAR_ROW)
                )
                shards = [shard for shard in data.Corpus(scratch / f"run-{kind}").shards if shard.split == "train"]
                size = f"{sum(shard.tokens for shard in shards):,} tokens in {len(shards):,} shards"
                print(f"  {kind}, {size}: start {start:.2f}, resume at row {FAR_ROW:,} {resume:.2f}")
        print("reading the packed shards on one core:")
        torch.set_num_threads(1)
        for seq_len, tokens in (256, 2**25), (2048, 2**27):
            clock, cpu = tokens_per_second(scratch, seq_len, tokens)
            print(f"  rows of {seq_len:,}: {clock / 1e6:.1f}M tokens/s ({cpu / 1e6:.1f}M a second of CPU)")
        for tokens, resident, descriptors in footprints(scratch, 2**27, looks=5):
            print(f"  after {tokens:,} tokens: {resident:.1f} MiB resident, {descriptors} open files")


if __name__ == "__main__":
    main()
