"""Test the papers' claims at the largest size that this machine allows.

    python tools/evidence.py [CLAIM ...] --folder evidence

It trains a teacher on real text, prunes it many times, and writes each claim's tables into the folder. The same
command resumes. The text is that of Debian's package dict-gcide, unless --text names a file of paragraphs.
"""

import argparse
import os
import sys
from pathlib import Path

import torch
from claims import edges, extrapolation, runs, scaling, tables, teacher

from dsprune import UserError, data, files
from dsprune.config import parse_settings
from dsprune.models.tokenizer import open_tokenizer

CLAIMS = "scaling", "law", "edges"
SIZES = {
    "cpu": teacher.Size(3, 64, 4, 2, 192, 512, seq_len=64, rows=16, steps=8000, lr=5e-3, batch_tokens=256),
    "cuda": teacher.Size(8, 256, 8, 4, 1024, 2048, seq_len=256, rows=32, steps=6000, lr=2e-3, batch_tokens=2048),
}
COMMON = {"sparsity": 0.6, "own_text": 0, "runtime.validate_every": 10**6, "runtime.report": False}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("claims", nargs="*", default=CLAIMS, help=f"Of {', '.join(CLAIMS)}. By default all.")
    parser.add_argument("--folder", type=Path, required=True, help="One for each teacher, text and --set.")
    parser.add_argument("--text", type=Path, default=teacher.DICTIONARY)
    parser.add_argument("--teacher", help="A model to prune, instead of training one.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--budgets", type=int, nargs="+", default=[320, 1280, 5120, 20480], help="In steps.")
    parser.add_argument("--law-steps", type=int, default=3000, help="The budget for which the law's trials are run.")
    parser.add_argument("--law-batch", type=int, default=4, help="Their steps are this many times the others'.")
    parser.add_argument("--route", choices=["ablation", "backward"], default="ablation", help="To the published H.")
    parser.add_argument("--test-tokens", type=int, default=2**16)
    parser.add_argument("--workers", type=int, default=min(len(os.sched_getaffinity(0)), 8))
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="Any setting, for every run.")
    options = parser.parse_args()
    if unknown := set(options.claims) - set(CLAIMS):
        parser.error(f"there is no claim named {unknown.pop()}")
    if not options.text.is_file():
        parser.error(f"there is no {options.text}. Run `apt install dict-gcide`, or give --text")
    return options


def prepare(options: argparse.Namespace, size: teacher.Size, device: torch.device) -> runs.Values:
    """The text, the teacher and the shards. Returns the settings that all runs share."""
    folder, model = options.folder, options.teacher or str(options.folder / "teacher")
    changes = dict(each.partition("=")[::2] for each in options.set)
    parse_settings(COMMON | {"model": model, "out": folder} | changes)
    given = {"text": str(options.text), "teacher": options.teacher, "set": options.set, "test": options.test_tokens}
    if (note := folder / "inputs.txt").exists() and note.read_text() != repr(given):
        sys.exit(f"{folder} holds results for {note.read_text()}. Name another --folder.")
    with files.atomic(note) as partial:
        partial.write_text(repr(given))
    if not (folder / "train.jsonl").exists():
        teacher.write_text(options.text, folder / "train.jsonl", folder / "test.jsonl")
    if not (options.teacher or Path(model).exists()):
        teacher.train(size, folder / "train.jsonl", Path(model), device)
    if not (folder / "packed").exists():
        data.pack([str(folder / "train.jsonl")], open_tokenizer(model), folder / "packed")
    shared = {"model": model, "data": str(folder / "packed"), "seq_len": size.seq_len, "train.validation_tokens": 2**15}
    return COMMON | shared | changes


def main() -> None:
    options, device = parse(), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    size, folder = SIZES[device.type], options.folder
    common = prepare(options, size, device)
    with runs.workers(options.workers) as pool:
        bench = runs.Bench(folder, common, folder / "test.jsonl", options.test_tokens, pool)
        for claim in options.claims:
            if claim == "scaling":
                cells = scaling.measure(bench, options.budgets, size.batch_tokens, options.seeds)
                tables.draw_quality(cells, folder / "quality.svg")
                text = tables.scaling(cells, options.budgets)
            elif claim == "law":
                batch_tokens = options.law_batch * size.batch_tokens
                text = tables.extrapolation(
                    extrapolation.measure(bench, options.law_steps, batch_tokens, options.seeds)
                )
            else:
                text = tables.edges(edges.measure(bench, options.seeds, options.route))
            (folder / f"{claim}.md").write_text(text)
            print(text, flush=True)


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(str(error))
