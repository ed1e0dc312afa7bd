"""The rules that fill in settings from the model's size and the budget. docs/method.md explains them."""

import math
from collections.abc import Sequence
from typing import TypeVar

from dsprune.config import Settings
from dsprune.console import short
from dsprune.errors import DoesNotFit, UserError
from dsprune.manifest import Outset
from dsprune.models.architecture import Architecture

N = TypeVar("N", int, float)
MIN_STEPS, MIN_PRUNING_STEPS = 20, 8
STEPS_THAT_REPAY_GATES = 1000
TOP_K = 64
USUAL_CONVERSATIONS = 0.99
OWN_TEXT_SHARE, OWN_TEXT_EPOCHS, MOST_OWN_TOKENS = 0.1, 4, 20_000_000
_PUBLISHED = {
    "cocurve.curvature_tokens": 128 * 2048,
    "published.route": "ablation",
    "published.repair": "none",
    "published.selection_tokens": 8192,
    "published.ffn_groups": 16,
    "published.protected_layers": 2,
    "published.layer_cap": 1.5,
}


def seq_len_choices(settings: Settings, student: Architecture, conversations: Sequence[int], most: int) -> list[int]:
    """The best first, for the caller to take the first that fits. `conversations` are their lengths."""
    longest = student.positions
    if settings.seq_len and settings.seq_len > longest:
        raise UserError(f"--seq-len {settings.seq_len} is beyond the {longest} positions that {settings.model} has.")
    if settings.seq_len:
        return [settings.seq_len]
    by_budget = _clamp(_batch_tokens(settings.tokens or 1) // 8, 512 if conversations else 256, 2048)
    choices = [min(by_budget, longest, settings.batch_tokens or longest)]
    if conversations:
        # All of them, but for a few that are far longer than the rest and would slow every step.
        wanted = min(max(conversations), 2 * sorted(conversations)[int(USUAL_CONVERSATIONS * len(conversations))])
        most = min(most, settings.tokens // MIN_STEPS or most)
        while choices[0] < min(wanted, longest):
            longer = min(2 ** choices[0].bit_length(), longest)
            if longer > most or (settings.batch_tokens or 0) % longer:
                break
            choices.insert(0, longer)
    return choices


def check_epochs(settings: Settings, spent: int, tokens_per_epoch: float) -> None:
    """Beyond that, training learns the data by heart. A fork has `spent` its parent's tokens."""
    if (epochs := (settings.tokens - spent) / tokens_per_epoch) > (most := settings.train.max_epochs):
        what, remedy = ("the data", "more --data") if settings.data else ("the model's own text", "--data")
        raise UserError(
            f"--tokens {short(settings.tokens)} would go over {what} {epochs:,.0f} times. It can bear "
            f"--tokens {spent + int(most * tokens_per_epoch)} ({most:g} epochs). Give that or less, or {remedy}, "
            "or raise train.max_epochs."
        )


def with_sizes(settings: Settings, student: Architecture, room: float, writes_quickly: bool = True) -> Settings:
    """What is settled before the data is read. `room` is how many activations all ranks together can hold."""
    settings = _with_method(settings)
    widest = max(1, *(layer.ffn for layer in student.layers))
    if settings.uses_cocurve:
        settings = _with_cocurve(settings, student, widest, room)
    return _with_own_text(settings, writes_quickly).with_defaults(
        {
            "train.freeze_embeddings": settings.tokens < 1000 * student.vocabulary,
            "train.validation_tokens": _clamp(settings.tokens // 32, 8192, 2**20),
        }
    )


def _with_method(settings: Settings) -> Settings:
    """Settings of a method ask for that method, and are never silently ignored."""
    given = {key for key, value in settings.given().items() if value is not None}

    def asked(*prefixes: str) -> list[str]:
        return sorted(key for key in given if key.startswith(prefixes))

    for_gates = asked("digs.", "cocurve.cut_share") + ["train.dense_steps"] * bool(settings.train.dense_steps)
    step = settings.batch_tokens or 4 * math.sqrt(settings.tokens or 1)  # unrounded, lest the choice flip back
    gates = for_gates or settings.distill_tokens >= STEPS_THAT_REPAY_GATES * step
    method = "l0-dual" if asked("l0.") else "cocurve+digs" if gates else "cocurve"
    settings = settings.with_defaults({"method": method})
    if settings.uses_gates and not settings.distill_tokens:
        raise UserError(f"--method {settings.method} trains, so it needs a budget, such as --tokens 250k.")
    if settings.teacher and not settings.tokens:
        raise UserError("--teacher is for training, so it needs a budget, such as --tokens 250k.")
    for key in "cross_entropy", "teacher_cache", "fp8_teacher":
        if getattr(settings.train, key) and not settings.distill_tokens:
            raise UserError(f"train.{key} is for distillation, so it needs a budget, such as --tokens 250k.")
    if settings.train.teacher_cache:
        settings = settings.with_defaults({"train.top_k": TOP_K})
    elif settings.train.top_k:
        raise UserError("train.top_k needs train.teacher_cache.")
    if settings.sft.lr and not settings.sft.tokens:
        raise UserError("sft.lr needs sft.tokens.")
    if settings.sft.tokens and not settings.data:
        raise UserError("sft.tokens needs --data to fine-tune on.")
    unused = [] if settings.uses_gates else for_gates
    unused += [] if settings.uses_cocurve else asked("cocurve.", "published.", "curvature")
    unused += asked("digs.c_g" if settings.method == "l0-dual" else "l0.")
    if unused:
        raise UserError(f"The setting {unused[0]} does not apply to --method {settings.method}.")
    if not settings.uses_cocurve:
        return settings
    settings = settings.with_defaults({"cocurve.protocol": "published" if asked("published.") else "rounds"})
    protocol = settings.cocurve.protocol
    of_rounds = asked("cocurve.step", "cocurve.refit_lr", "cocurve.edges")
    if unused := asked("published.") if protocol == "rounds" else of_rounds:
        raise UserError(f"The setting {unused[0]} does not apply to cocurve.protocol={protocol}.")
    return settings


def _with_cocurve(settings: Settings, student: Architecture, widest: int, room: float) -> Settings:
    most = room / (2 * student.hidden_size + widest)  # a refit holds two residual streams and one sublayer's features
    if (asked := settings.cocurve.refit_tokens or 0) > most:
        raise DoesNotFit(f"cocurve.refit_tokens cannot be {asked}: the memory of these ranks has room for {int(most)}.")
    tokens = _clamp(64 * widest, 2**13, int(min(2**19, most)))
    if settings.uses_gates:
        settings = settings.with_defaults({"cocurve.cut_share": 2 / 3})
    if settings.cocurve.protocol == "published":
        return settings.with_defaults(_PUBLISHED | {"cocurve.refit_tokens": tokens // 4})
    tokens = tokens if settings.data else tokens // 2  # own text must be written first
    return settings.with_defaults(
        {
            "cocurve.step": 0.15,
            "cocurve.edges": True,
            "cocurve.curvature_tokens": tokens // 4,
            "cocurve.refit_tokens": tokens,
            "cocurve.refit_lr": rounded(0.36 / math.sqrt(student.hidden_size)),
        }
    )


def _with_own_text(settings: Settings, writes_quickly: bool) -> Settings:
    calibration = max(settings.cocurve.refit_tokens or 0, settings.cocurve.curvature_tokens or 0)
    usual = writes_quickly * min(OWN_TEXT_SHARE, OWN_TEXT_EPOCHS * MOST_OWN_TOKENS / max(settings.tokens, 1))
    settings = settings.with_defaults({"own_text": rounded(usual) if settings.data else 1})
    if (settings.own_text == 1) == bool(settings.data):
        cause = "would leave --data unused" if settings.data else "needs --data for the other rows"
        raise UserError(f"--own-text {settings.own_text:g} {cause}.")
    training = settings.tokens / OWN_TEXT_EPOCHS if settings.data else settings.tokens
    tokens = min(math.ceil(settings.own_text * max(calibration, training)), MOST_OWN_TOKENS)
    return settings.with_defaults({"train.own_text_tokens": tokens}) if tokens else settings


def with_calibration_batch(settings: Settings, ranks: int) -> Settings:
    """About 100 steps for the last refit. Fewer if that gives every rank a row, but the steps come first."""
    rows = settings.cocurve.refit_tokens // settings.seq_len
    least = 2 if settings.seq_len < 1024 else 1
    even = -(-max(rows // 96, least) // ranks) * ranks
    return settings.with_defaults({"cocurve.batch_tokens": min(even, max(rows // 32, least)) * settings.seq_len})


def with_batch(settings: Settings) -> Settings:
    """The same whatever the layout."""
    length = settings.seq_len
    rows = max(_batch_tokens(settings.tokens) // length, 1)
    settings = settings.with_defaults({"batch_tokens": rows * length})
    if settings.batch_tokens % length:
        raise UserError(f"--batch-tokens {settings.batch_tokens} is not a multiple of --seq-len {length}.")
    return settings


def with_schedule(settings: Settings, student: Architecture, tokens_per_step: float, other_teacher: bool) -> Settings:
    """What depends on the number of steps."""
    steps = int(settings.tokens / tokens_per_step)
    if steps < MIN_STEPS:
        raise UserError(
            f"--tokens {short(settings.tokens)} is too few: it makes {steps} steps of {tokens_per_step:,.0f} tokens, "
            f"and training needs {MIN_STEPS}. Give at least {math.ceil(MIN_STEPS * tokens_per_step)}, or lower "
            "--batch-tokens and --seq-len."
        )
    scale = _clamp(math.log10(steps / 100) / 2, 0, 1)  # 0 at 100 steps, 1 from the published runs' 10,000
    # A refitted model starts near its optimum, and a short run has no time to settle again after large steps.
    gentleness = 0.3 + 0.7 * scale if settings.uses_cocurve else 1
    settings = settings.with_defaults(
        {
            "train.lr": rounded(gentleness * min(1e-4 * 2048 / student.hidden_size, 2e-3)),
            "train.betas": [rounded(0.8 + 0.1 * scale), 0.95],
            "train.warmup_steps": _clamp(steps // 25, 1, 1000),
            "runtime.validate_every": max(
                math.ceil(12 * settings.train.validation_tokens / tokens_per_step), steps // 100
            ),
        }
    )
    if settings.sft.tokens:
        if settings.sft.tokens < settings.batch_tokens:
            raise UserError(f"sft.tokens cannot be {settings.sft.tokens}: a step has up to {settings.batch_tokens}.")
        settings = settings.with_defaults({"sft.lr": rounded(settings.train.lr / 4)})
    steps = int(settings.distill_tokens / tokens_per_step)
    return _with_gates(settings, steps, scale, other_teacher) if settings.uses_gates else settings


def _with_gates(settings: Settings, steps: int, scale: float, other_teacher: bool) -> Settings:
    settings = settings.with_defaults(
        {
            "train.dense_steps": min(steps // 10, 1000) if other_teacher else 0,
            "digs.shrink": True,
            "digs.noise": rounded(0.3 + 0.7 * scale),
            "digs.initial_logit": rounded(3 + 2 * scale),
        }
    )
    dense_share = min(settings.train.dense_steps / max(steps, 1), 0.9)
    # Under a fixed c_g it is only a limit. Otherwise long runs gain more from recovery than from slower pruning.
    share = dense_share + (1 - dense_share) * (0.5 + (0.35 if settings.digs.c_g else -0.2) * scale)
    settings = settings.with_defaults({"digs.prune_share": rounded(share)})
    pruning_steps = int(settings.digs.prune_share * steps) - settings.train.dense_steps
    if pruning_steps < MIN_PRUNING_STEPS:
        raise UserError(
            f"Of {steps} steps, digs.prune_share and train.dense_steps leave {max(pruning_steps, 0)} for pruning, "
            f"which needs {MIN_PRUNING_STEPS}."
        )
    if settings.method == "l0-dual":
        lr = rounded(_clamp((pruning_steps / 600) ** 1.5, 0.1, 3))
        settings = settings.with_defaults({"l0.lr": lr, "l0.ramp": 0.6})
    return settings.with_defaults({"digs.gate_lr": gate_lr(pruning_steps)})


def share_with_gates(settings: Settings, outset: Outset | None) -> float:
    """Of the tokens that are still to be spent."""
    if not settings.uses_gates or (outset and outset.is_sliced):
        return 0
    spent = outset.tokens if outset else 0
    return max(settings.digs.prune_share * settings.distill_tokens - spent, 1) / (settings.tokens - spent)


def gate_lr(pruning_steps: int) -> float:
    """A power law from 0.3 at 60 steps down to the published 0.01 at 100,000."""
    return rounded(max(0.3 * (60 / pruning_steps) ** 0.46, 0.01))


def _batch_tokens(budget: int) -> int:
    """The power of two nearest to 4·√budget, if that leaves enough steps."""
    return min(2 ** round(math.log2(4 * math.sqrt(budget))), budget // MIN_STEPS, 2**22)


def _clamp(value: N, low: N, high: N) -> N:
    return min(max(value, low), high)


def rounded(value: float) -> float:
    return float(f"{value:.3g}")
