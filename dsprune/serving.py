"""`--for`: keeping to the shapes that a runtime serves, splits and quantizes well, and stating the served size."""

import math
from collections.abc import Sequence
from dataclasses import replace

from dsprune.config import Runtime, Settings
from dsprune.console import gibibytes, short
from dsprune.errors import UserError
from dsprune.export import gguf, vllm
from dsprune.export.exactness import refuse_differences
from dsprune.models.architecture import Architecture
from dsprune.models.source import ModelSource
from dsprune.units.goal import Goal, Serving
from dsprune.units.selector import select

_BLOCKS = {"vllm": 128, "gguf": 256}  # of Marlin's kernels on each GPU, and of llama.cpp's K-quants
_FEWEST_STEPS = 4


def with_shape(settings: Settings, origin: Architecture) -> Settings:
    if unable := "gguf" in settings.runtimes and not gguf.takes_per_layer(origin):
        gguf.served(origin)  # refuses what no shape could mend
    if unable and settings.shape == "per-layer":
        raise UserError(
            f"--for gguf cannot hold per-layer sizes for this {origin.config.model_type} model, and padding "
            "would give back most of what was removed. The nearest is --shape uniform."
        )
    return settings.with_defaults({"shape": "uniform" if unable or settings.target_config else "per-layer"})


def constrained(goal: Goal, settings: Settings) -> Goal:
    if not settings.runtimes:
        return goal
    origin, ranks = goal.origin, settings.serving_tp
    step = _step(origin.hidden_size, settings, ranks=1)
    if goal.hidden_size % step and goal.hidden_size < origin.hidden_size and not goal.exact:
        nearest = min(max(round(goal.hidden_size / step), 1) * step, origin.hidden_size)
        raise UserError(
            f"--hidden-size {goal.hidden_size} would quantize poorly for {' and '.join(settings.runtimes)}: it "
            f"should be a multiple of {step}. The nearest is {nearest}."
        )
    step = _step(max(layer.heads for layer in origin.layers) * origin.head_dim, settings, ranks)
    goal = replace(goal, serving=Serving(step // math.gcd(step, origin.head_dim), ranks))
    if goal.uniform and not goal.attention_shapes(origin):
        raise _does_not_split(settings)
    return goal


def ffn_step(origin: Architecture, settings: Settings) -> int:
    ranks = settings.serving_tp
    return math.lcm(ranks, _step(max(layer.ffn for layer in origin.layers), settings, ranks))


def check(goal: Goal, settings: Settings) -> None:
    if settings.serving_tp > 1 and settings.serving_tp not in vllm.tensor_parallel_sizes(_likely(goal)):
        raise _does_not_split(settings)
    foresee(goal, settings)


def check_exact(model: ModelSource, settings: Settings) -> None:
    """Before a run: that each runtime can hold the model's tokenizer, and will give the model's answers."""
    found = {"llama.cpp": gguf.differences(model)} if "gguf" in settings.runtimes else {}
    if "vllm" in settings.runtimes:
        found["vLLM"] = vllm.differences(model, settings.shape == "per-layer")
    if not settings.export.inexact:
        for runtime, differences in found.items():
            refuse_differences(differences, runtime, "--set export.inexact=true")


def foresee(goal: Goal, settings: Settings) -> dict[str, str]:
    """`describe`, before the run has chosen its units."""
    if not settings.runtimes:
        return {}
    rows = describe(_likely(goal), settings.runtimes, settings.serving_tp)
    kinds = set(getattr(goal.origin.text, "layer_types", None) or ())
    if "gguf" in rows and goal.layers < len(goal.origin.layers) and len(kinds) > 1:
        rows["gguf"] += (
            " Which layers go may change this: if they break the pattern of sliding ones, zeros fill the gaps."
        )
    return {runtime: f"about {text}" for runtime, text in rows.items()}


def describe(model: Architecture, runtimes: Sequence[Runtime], ranks: int | None = None) -> dict[str, str]:
    """By default with all the numbers of GPUs that this very model splits over."""
    rows = {}
    if "vllm" in runtimes:
        padded = model.with_layers(vllm.least_shapes(model))
        sizes = ", ".join(map(str, [ranks] if ranks else vllm.tensor_parallel_sizes(model)))
        rows["vllm"] = f"{_size(padded.parameters)}, with --tensor-parallel-size {sizes}."
        rows["vllm"] += " Export it with --pad vllm." * (padded.layers != model.layers)
    if "gguf" in runtimes:
        served = gguf.served(model)
        sentences = f"{_size(served.parameters)}, as llama.cpp's {served.name}.", served.padding, *served.differences
        rows["gguf"] = " ".join(filter(None, sentences))
    return rows


def _size(parameters: int) -> str:
    return f"{short(parameters)} parameters, or {gibibytes(2 * parameters)} in 16 bits"


def _likely(goal: Goal) -> Architecture:
    units = goal.units(goal.origin)
    return units.sliced(select(units, units.cost + 1, goal))


def _step(size: int, settings: Settings, ranks: int) -> int:
    """Whole blocks of every runtime. A matrix with only a few just stays as easy to quantize as it was."""
    block = math.lcm(*(_BLOCKS[runtime] * (ranks if runtime == "vllm" else 1) for runtime in settings.runtimes))
    if size >= _FEWEST_STEPS * block:
        return block
    shared = math.gcd(block, size)
    return shared if shared < size else size // math.gcd(size, _FEWEST_STEPS)  # or it could lose only all or nothing


def _does_not_split(settings: Settings) -> UserError:
    return UserError(
        f"With this goal, {settings.model} cannot be cut to heads and FFN widths that split over --serving-tp "
        f"{settings.serving_tp}. Ask for fewer GPUs, or another shape."
    )
