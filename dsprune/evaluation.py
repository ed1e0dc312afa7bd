"""`eval`: a pruned model beside its dense one, in one process."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from dsprune.config import DTypeName, ImageSettings, Settings, parse_settings, split_at_commas
from dsprune.console import short, table
from dsprune.data import Batch, Corpus, Imaging, check_sources, prepare
from dsprune.distill.pair import Pair, Quality, micro_batches
from dsprune.errors import UserError
from dsprune.in_memory import InMemory
from dsprune.models.folder import open_model
from dsprune.models.hub import pinned
from dsprune.models.source import ModelSource
from dsprune.models.tokenizer import check_same_tokenizer, open_tokenizer
from dsprune.models.tower import Tower
from dsprune.parallel.hardware import check_fits, fast_dtype, reuse_freed_memory
from dsprune.report.downstream import Tasks
from dsprune.report.speed import load_for_serving, serving_speeds, speed_ratio
from dsprune.run_folder import RunFolder
from dsprune.units.layout import prunable

_PASS_TOKENS = 2048
_ROLES = "pruned", "dense"


def evaluate(
    pruned: Any,
    *,
    dense: Any = None,
    tokenizer: Any = None,
    data: Any = None,
    field: str | None = None,
    seq_len: int | None = None,
    tokens: int = 65536,
    dtype: DTypeName | None = None,
    tasks: Sequence[str] | str = (),
    include_path: str | Path | None = None,
    limit: int | None = None,
    shots: int | None = None,
    batch_size: int = 8,
) -> dict[str, Any]:
    """Quality, size and speed. For a run, or a model inside one, `dense` and `data` default to the run's own.

    Models and data may be in memory, as for `prune`.
    `tasks` are lm-eval's, or those in `include_path`, with at most `limit` examples each and `shots` in each prompt.
    """
    task_names = split_at_commas(tasks)
    if not task_names and (include_path or limit or shots is not None):
        raise UserError("--include-path, --limit and --shots need --tasks.")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dtype = dtype or fast_dtype(device)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        in_memory = InMemory(Path(folder, "inputs"), tokenizer)
        pruned, dense, data = in_memory.model("pruned", pruned), in_memory.model("dense", dense), in_memory.data(data)
        stack.enter_context(in_memory.written())
        run = _run_around(Path(pruned))
        if not run and not (dense and data):
            raise UserError(f"{pruned} is not part of a dsprune run, so both --dense and --data are needed.")
        if run and run.path == Path(pruned) and not (pruned := run.model).is_dir():
            raise UserError(f"The run in {run.path} has not finished. Repeat its command to resume it.")
        stack.enter_context(pinned(run.revisions() if run else {}))
        names = str(pruned), str(dense or (run and _dense_of(run)))
        sources = [open_model(name) for name in names]
        check_same_tokenizer(*names)
        downstream = Tasks(task_names, include_path, limit, shots) if task_names else None
        check_fits(sum(source.architecture.parameters for source in sources), dtype, device, "The two models need")
        settings = parse_settings((run.begun_with() or {}) | {"out": run.path}) if run else None
        seq_len = _seq_len(seq_len, settings, sources)
        if data:
            paths = [str(data)] if isinstance(data, str | Path) else list(map(str, data))
            check_sources(paths, scoring=True)
            images = settings.images if settings else ImageSettings.model_validate({})
            imaging, packed = Imaging.of(sources[1].folder, images.max_pixels, images.most_bad), Path(folder, "data")
            prepare(paths, open_tokenizer(names[1]), packed, field=field, tokens=tokens, imaging=imaging, scoring=True)
            rows = Corpus(packed).sample(seq_len, tokens)
        elif run and settings:
            rows = run.text(settings).held_out(tokens, seq_len)
        if any(rows.pictures) and not sources[0].architecture.vision_ffn:
            raise UserError(f"The data has images, and {names[0]} takes none.")
        reuse_freed_memory(device)
        models = [load_for_serving(source, getattr(torch, dtype), device) for source in sources]
        result = _compared(sources, models, rows, dtype, device)
        if downstream:
            for role, model, name in zip(_ROLES, models, names, strict=True):
                result[role]["tasks"] = downstream.scores(model, open_tokenizer(name), batch_size)
    return result


def _run_around(path: Path) -> RunFolder | None:
    runs = (RunFolder(folder) for folder in [path, *path.absolute().parents[:2]] if path.is_dir())
    return next((run for run in runs if run.marker.is_file() and run.begun_with()), None)


def _dense_of(run: RunFolder) -> str:
    try:
        return run.dense_model()
    except UserError as error:
        raise UserError(f"{error} Name the model to compare with as --dense.") from error


def _seq_len(asked: int | None, settings: Settings | None, sources: Sequence[ModelSource]) -> int:
    most = min(source.architecture.positions for source in sources)
    if asked is not None and not 2 <= asked <= most:
        raise UserError(f"--seq-len must be from 2 to the {most:,} positions that the models have, not {asked:,}.")
    return asked or min(settings.seq_len if settings else 256, most)


def _compared(
    sources: Sequence[ModelSource], models: Sequence[Any], rows: Batch, dtype: DTypeName, device: torch.device
) -> dict[str, Any]:
    pruned, dense = (source.architecture for source in sources)
    towers = [Tower.of(source, getattr(torch, dtype), device) for source in sources]
    quality = score(Pair(models[0], models[1], towers), rows, device)
    vision = pruned.vision_ffn != dense.vision_ffn
    result: dict[str, Any] = {
        "sparsity": 1 - prunable(pruned, vision) / prunable(dense, vision),
        "kl": quality.kl,
        "top1_agreement": quality.top1_agreement,
        "scored_tokens": quality.scored_tokens,
        "device": device.type,
        "dtype": dtype,
    }
    perplexities = quality.perplexity, quality.teacher_perplexity
    for role, source, perplexity, speeds in zip(
        _ROLES, sources, perplexities, serving_speeds(models, device), strict=True
    ):
        count, size = source.architecture.parameters, source.architecture.stored_bytes
        result[role] = {"perplexity": perplexity, "parameters": count, "bytes": size, **speeds}
    return result


@torch.no_grad()
def score(pair: Pair, rows: Batch, device: torch.device) -> Quality:
    count, length = rows.input_ids.shape
    size = min(count, max(1, _PASS_TOKENS // length))
    parts = micro_batches(rows, slice(None), size, -(-count // size), device)
    return Quality.of(torch.stack([pair(part) for part in parts]).sum(0).tolist())


def describe(result: dict[str, Any]) -> str:
    def compared(key: str, show: Any = "{:,.1f}".format) -> str:
        dense, pruned = result["dense"][key], result["pruned"][key]
        return f"{show(dense):>10} {show(pruned):>10} {pruned / dense:6.2f}×"

    def speed(phase: str) -> str:
        dense, pruned = (result[role][f"{phase}_tokens_per_second"] for role in ("dense", "pruned"))
        return f"{dense:10,.1f} {pruned:10,.1f}   {speed_ratio(result['dense'], result['pruned'], phase)}"

    rows = {
        "": f"{'dense':>10} {'pruned':>10}",
        "parameters": compared("parameters", short),
        "bytes": compared("bytes", short),
        "perplexity": compared("perplexity"),
        "prefill tokens/s": speed("prefill"),
        "decode tokens/s": speed("decode"),
    }
    for task, scores in result["dense"].get("tasks", {}).items():
        for metric in (each for each in scores if "_stderr" not in each):
            pruned = result["pruned"]["tasks"][task]
            spread = pruned.get("{}_stderr{}{}".format(*metric.partition(",")))  # a filter's name follows the comma
            error = "" if spread is None else f"  ± {spread:.4f}"
            rows[f"{task}: {metric}"] = f"{scores[metric]:10.4f} {pruned[metric]:10.4f}{error}"
    headline = (
        "Sparsity {sparsity:.2%}, KL {kl:.3f}, top-1 agreement {top1_agreement:.1%}, "
        "on {scored_tokens:,} tokens ({device}, {dtype})"
    )
    return f"{headline.format(**result)}\n{table(rows)}"
