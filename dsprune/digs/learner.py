"""The gates of one student: their logits, their optimizer and their rule."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsprune.config import Settings
from dsprune.digs import gates, shrinking
from dsprune.digs.cutting import mask_from
from dsprune.digs.dual import Dual
from dsprune.digs.head_ties import HeadTies
from dsprune.digs.hook import GateHook, GNCLOpt
from dsprune.digs.multiplier import Geometry
from dsprune.digs.pacing import Pacer, share_due
from dsprune.digs.seeding import initial_logits
from dsprune.digs.shaping import OPEN, Shaping, ShapingState
from dsprune.distill.checkpoint import Checkpoint
from dsprune.distill.loop import Progress
from dsprune.distill.trainer import Trainer
from dsprune.models.architecture import Architecture
from dsprune.parallel.blocks import recompute_blocks
from dsprune.units.gating import GatedModel
from dsprune.units.goal import Goal
from dsprune.units.layout import Units

_ATTENTION_CHOSEN_AT = 0.4  # of the way to a uniform goal
_RECENT = 0.1  # weight of the newest step in a running mean
_RULE_SETTINGS = {"c_g", "steps", "lr", "ramp", "cap", "clip"}


@dataclass
class _Running:
    tie_strength: float = 0.0
    infeasible_share: float = 0.0
    across: float = 0.0


class Standing(NamedTuple):
    sparsity: float  # that there would be if the scheduled pools had arrived
    reached: float
    undecided: float


class GateLearner:
    """Every unit that the student began with keeps its gate, so slicing closed ones out changes nothing here."""

    def __init__(
        self,
        trainer: Trainer,
        settings: Settings,
        goal: Goal,
        tokens: float,
        steps: int,
        saved: Checkpoint | None = None,
    ) -> None:
        """`tokens` and `steps` are those of the whole stage."""
        self.settings, self._stage_tokens = settings, tokens
        self._goal, self._world, self._device = goal, trainer.world, trainer.world.device
        self._ids = saved.unit_tensors["gated_ids"] if saved else trainer.start.unit_ids
        origin = Units(goal.origin)
        self.units = units = goal.units(origin.sliced(torch.isin(torch.arange(origin.count), self._ids)))
        self._ties, self._closed = HeadTies(units, self._device), gates.closed_below(settings.digs.noise)
        logits = initial_logits(units, None if saved else trainer.start.values, goal, settings.digs.initial_logit)
        self._raw = logits.to(self._device).requires_grad_()
        self._shaping = Shaping(units, goal, self._raw.detach())
        all_open = self._shaping.as_if_arrived(torch.ones_like(self._raw).double())
        self._already_cut = units.sparsity(all_open).item()
        self.running = _Running()
        self._for_the_cut: Tensor | None = None  # the gate values that `prepare_cut` has chosen
        self._attach(trainer)
        self._settle()
        # As in the last step, since asking the device again would make it wait.
        self.standing = self.present()
        # Gate gradients are far below Adam's usual ε, which would freeze them.
        self._optimizer = torch.optim.Adam([self._raw], settings.digs.gate_lr, betas=(0.9, 0.99), eps=1e-18)
        self._hook = self._hook_on(trainer, steps)
        if saved:
            self._restore(saved)

    @property
    def share_done(self) -> float:
        if not self._shaping.has_free_units:
            return self._shaping.state.progress
        return (self.standing.sparsity - self._already_cut) / (self.settings.sparsity - self._already_cut)

    @property
    def has_arrived(self) -> bool:
        return self.share_done >= 1 and (self._goal.is_plain or self._shaping.state.progress >= 1)

    def present(self) -> Standing:
        return Standing(*self._standing().tolist())

    def begin_step(self, progress: Progress) -> None:
        noise = gates.logistic_noise(self.settings.seed, progress.step, self._ids).to(self._device, non_blocking=True)
        self._spent = (progress.tokens - progress.stage_start_tokens) / self._stage_tokens
        # The noise is the same in all micro-batches, so the way between logits and gates is gone only once.
        for_task, for_pruning = map(self._shaped, self._hook.branches())
        carry_back = self._model.set_for_passes(
            self._of_student(gates.sample(for_task, self.settings.digs.noise * noise))
        )
        self._finish = partial(carry_back, self.settings.sparsity - self._sparsity_on_arrival(for_pruning).float())

    def after_backward(self) -> None:
        self._finish()

    def readings(self) -> Tensor:
        return torch.cat([self._hook.measure(), self._standing()])

    def end_step(self, readings: list[float]) -> Mapping[str, float]:
        running, shaping, self.standing = self.running, self._shaping, Standing(*readings[3:])
        if isinstance(rule := self._hook.rule, Pacer | Dual):
            rule.steer(self._spent, self.standing.sparsity)
        # Arrival is seen a step late, and under a fixed norm one more step could go far beyond it.
        solution = None if self.settings.digs.c_g and self.has_arrived else self._hook.step(Geometry(*readings[:3]))
        # Heads first find their order freely, and are fully tied half-way to the target.
        running.tie_strength = min(1, max(running.tie_strength, 2 * self.share_done))
        ahead = min(self.share_done, 1) if self.settings.digs.c_g else 0
        shaping.state.progress = max(shaping.state.progress, share_due(self._spent), ahead)
        if shaping.awaits_attention and shaping.state.progress >= _ATTENTION_CHOSEN_AT:
            chosen = self._student.sliced(self._mask()).layers[0]
            shaping.pin_attention(chosen.kv_heads, chosen.heads, self.logits)
        self._settle()
        logged = {"gates/sparsity": self.standing.reached, "gates/undecided": self.standing.undecided}
        logged["gates/sliced_out"] = self._goal.sparsity_of(self._student.architecture)
        if solution is None:
            return logged
        running.infeasible_share += _RECENT * ((not solution.feasible) - running.infeasible_share)
        running.across += (_RECENT if running.across else 1) * (solution.geometry.across - running.across)
        if isinstance(rule, Dual):
            logged["gates/lambda_1"], logged["gates/lambda_2"] = rule.multipliers
        else:
            logged |= {"gates/c_g": solution.target_norm, "gates/infeasible": not solution.feasible}
        return logged | {
            "gates/lambda": solution.multiplier,
            "gates/grad_norm": solution.norm,
            "gates/distill_grad_norm": solution.geometry.task_norm,
            "gates/distill_grad_noise": solution.geometry.across,
            "gates/prune_grad_norm": solution.geometry.prune_norm,
        }

    def rest(self) -> None:
        self._model.set(self._expected())

    def worth_keeping(self, steps_left: float) -> Tensor | None:
        """A mask over the student's units, if slicing it now repays the rebuilding."""
        student, logits = self._student, self._of_student(self.logits).cpu()

        def repays(keep: Tensor) -> bool:
            return shrinking.repays(1 - (student.kept_cost(keep) / student.cost.sum()).item(), steps_left)

        def decide() -> Tensor | None:
            keep = shrinking.survivors(student, logits, is_open, self._goal) if repays(is_open) else None
            return keep if keep is not None and repays(keep) else None

        is_open = logits > self._closed
        return self._world.on_main(decide)

    def release(self) -> None:
        """Let go of the engine, so that its memory is free before the next is built."""
        del self._model, self._hook.engine

    def follow(self, trainer: Trainer) -> None:
        """Go on with a student that has lost some closed units."""
        self._attach(trainer)
        self._hook.engine = trainer.engine
        self._settle()

    def prepare_cut(self, sparsity: float, kl: Callable[[], float]) -> None:
        """Move the survivors' gates as far toward 1 as lowers `kl`.

        Weights that have had time to adapt to a half-open gate need its value. Those that have not do better without.
        """
        mask, expected, student = self._mask(sparsity).to(self._device), self._expected(), self._student
        student.layers(expected)[:] = student.width(expected)[:] = 1  # these cannot be folded into weights

        def damage(values: Tensor) -> float:
            self._model.set(values * mask)
            return kl()

        self._for_the_cut = min((expected + share * (1 - expected) for share in (0, 0.5, 1)), key=damage)

    def state(self) -> tuple[dict[str, Any], Mapping[str, Tensor]]:
        folded = self._expected() if self._for_the_cut is None else self._for_the_cut
        tensors = {"logits": self._of_student(self.logits), "gates": folded}
        tensors |= {"gated_ids": self._ids, "raw_logits": self._raw.detach()}
        tensors |= {f"adam.{name}": tensor for name, tensor in self._optimizer.state[self._raw].items()}
        values = {"gncl": self._hook.state_dict(), "running": asdict(self.running), "sparsity": self.present().reached}
        values |= {"shaping": asdict(self._shaping.state), "standing": list(self.standing)}
        return values, {name: tensor.clone() for name, tensor in tensors.items()}

    def _hook_on(self, trainer: Trainer, steps: int) -> GateHook:
        settings, start, team = self.settings, self.standing.sparsity, trainer.world.tensor.group
        if settings.method == "l0-dual":
            dual = Dual(start, settings.sparsity, **settings.l0.model_dump())
            return GateHook(trainer.engine, self._raw, self._optimizer, dual, team)
        rule = settings.digs.c_g or Pacer(start, settings.sparsity, steps)
        return GNCLOpt(trainer.engine, self._raw, self._optimizer, rule, team)

    def _restore(self, checkpoint: Checkpoint) -> None:
        values, tensors = checkpoint.state["method"], checkpoint.unit_tensors
        # Only what the rule has learnt comes back, since a fork may have changed its settings or the rule itself.
        rule = values["gncl"]["rule"]
        learnt = {key: rule[key] for key in rule.keys() & vars(self._hook.rule).keys() - _RULE_SETTINGS}
        self._hook.load_state_dict(values["gncl"] | {"rule": learnt})
        self.running, self.standing = _Running(**values["running"]), Standing(*values["standing"])
        self._shaping.state = ShapingState(**values["shaping"])
        self._raw.data.copy_(tensors["raw_logits"])
        adam = {name.removeprefix("adam."): tensor for name, tensor in tensors.items() if name.startswith("adam.")}
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": {0: adam}})
        self._settle()

    def _attach(self, trainer: Trainer) -> None:
        self._student = self._goal.units(trainer.share.architecture)
        present = torch.isin(self._ids, trainer.start.unit_ids).to(self._device)
        self._places, self._ceiling = present.nonzero().flatten(), torch.where(present, torch.inf, self._closed)
        self._model = _gated(trainer, self._student, self._goal, self.units.architecture)

    @torch.no_grad()
    def _settle(self) -> None:
        self.logits = self._shaped(self._raw, solve=True)
        self._for_the_cut = None

    def _standing(self) -> Tensor:
        reached = self.units.sparsity(gates.keep_probability(self.logits.double()))
        undecided = gates.undecided_share(self.logits, among=self.logits != OPEN)
        return torch.stack([self._sparsity_on_arrival(self.logits), reached, undecided])

    def _expected(self) -> Tensor:
        return gates.mean(self._of_student(self.logits), self.settings.digs.noise)

    def _mask(self, sparsity: float | None = None) -> Tensor:
        logits = self._of_student(self.logits).cpu()
        return self._world.on_main(lambda: mask_from(self._student, logits, self._goal, sparsity))

    def _of_student(self, vector: Tensor) -> Tensor:
        return vector.index_select(0, self._places)

    def _shaped(self, logits: Tensor, solve: bool = False) -> Tensor:
        """A unit that is gone cannot open again."""
        strength = self.running.tie_strength
        return self._shaping(self._ties(logits, strength), strength, solve).minimum(self._ceiling)

    def _sparsity_on_arrival(self, logits: Tensor) -> Tensor:
        return self.units.sparsity(self._shaping.as_if_arrived(gates.keep_probability(logits.double())))


def _gated(trainer: Trainer, units: Units, goal: Goal, first: Architecture) -> GatedModel:
    share, tower = trainer.share, trainer.towers[0] if goal.vision else None
    if tower:
        recompute_blocks(tower.blocks)  # an image has many times more patches than tokens
    return GatedModel(
        trainer.student,
        units,
        share.columns,
        layers=goal.layers < len(first.layers),
        width=goal.hidden_size < first.hidden_size,
        tower=tower,
        copies=(1 if share.seq_len else share.team.size, share.team.size),
    )
