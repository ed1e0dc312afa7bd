"""Whether a run is healthy, in plain words."""

from typing import Literal, NamedTuple

from dsprune.console import short
from dsprune.digs.gates import MANY_UNDECIDED
from dsprune.digs.multiplier import STALLING
from dsprune.report.view import RunView

_RECENT_STEPS = 50


class Verdict(NamedTuple):
    kind: Literal["good", "bad", "open"]
    headline: str
    reasons: list[str]


def judge(run: RunView) -> Verdict:
    return _finished(run) if run.summary else _unfinished(run)


def _finished(run: RunView) -> Verdict:
    summary, faults, reasons = run.summary, [], []
    if "stalled" not in summary:
        reasons.append("CoCurve chose the units, so there were no gates to stall or to leave undecided.")
    else:
        undecided = summary["undecided_gates_at_cut"]
        reasons.append(
            f"At the cut, after {short(summary['cut_tokens'])} tokens, the gates stood at "
            f"{summary['gate_sparsity_at_cut']:.1%} of the {run.settings.sparsity:.1%} asked for, and {undecided:.0%} "
            "of them were undecided."
        )
        faults += ["stalled"] * summary["stalled"] + ["cut undecided gates"] * (undecided > MANY_UNDECIDED)
        if faults:
            reasons.append(summary["warning"] or "Raise --tokens or digs.gate_lr, so that more have time to settle.")
    if "kl_after_cut" in summary:
        before, after = summary["kl_after_cut"], summary.get("kl_before_sft", summary["kl"])
        reasons.append(f"Recovery took the held-out KL from {before:.3f} to {after:.3f}.")
        if not after <= before:
            faults.append("got worse in recovery")
            reasons.append("Lower train.lr, or raise --tokens.")
    if skipped := summary.get("skipped_steps"):
        reasons.append(f"Steps that were skipped because their gradient was not finite: {skipped:,}.")
    return Verdict("bad", f"It {' and '.join(faults)}", reasons) if faults else Verdict("good", "Healthy", reasons)


def _unfinished(run: RunView) -> Verdict:
    if (tokens := run.last("train/tokens")) is None:
        return Verdict("open", "Not finished", ["It has taken no training steps so far."])
    reasons = [f"It has spent {short(tokens)} of its {short(run.settings.tokens)} tokens."]
    if (sparsity := run.last("gates/sparsity")) is not None:
        reasons.append(
            f"The gates last stood at {sparsity:.1%} of the {run.settings.sparsity:.1%} asked for, and "
            f"{run.last('gates/undecided'):.0%} of them were undecided."
        )
    paused = run.curves.get("gates/infeasible")
    is_pruning = paused and paused.steps[-1] >= run.curves["train/tokens"].steps[-1] - 1
    if paused and is_pruning and run.settings.digs.c_g and paused.values[-_RECENT_STEPS:].mean() > STALLING:
        reasons.append("digs.c_g is below the noise in their gradient, which paused nearly all of the recent steps.")
        return Verdict("bad", "Not finished, and stalling", reasons)
    return Verdict("open", "Not finished", reasons)
