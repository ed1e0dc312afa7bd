"""The gates of one student: their logits, their optimizer and their rule."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from dsprune.config import Settings
from dsprune.digs import gates
from dsprune.digs.cutting import mask_from
from dsprune.digs.head_ties import HeadTies
from dsprune.digs.hook import GNCLOpt
from dsprune.digs.multiplier import Solution
from dsprune.digs.pacing import Pacer, share_due
from dsprune.digs.seeding import initial_logits
from dsprune.digs.shaping import OPEN, Shaping, ShapingState
from dsprune.distill.checkpoint import Checkpoint
from dsprune.distill.loop import Progress
from dsprune.distill.trainer import Trainer
from dsprune.parallel.blocks import recompute_blocks
from dsprune.units.gating import GatedModel
from dsprune.units.goal import Goal
from dsprune.units.layout import Units

_ATTENTION_CHOSEN_AT = 0.4  # of the way to a uniform goal
_RECENT = 0.1  # weight of the newest step in a running mean


@dataclass
class _Running:
    tie_strength: float = 0.0
    infeasible_share: float = 0.0
    across: float = 0.0


class GateLearner:
    def __init__(self, trainer: Trainer, settings: Settings, goal: Goal, stage_tokens: float, steps: int) -> None:
        self.settings, self._stage_tokens = settings, stage_tokens
        self._ids, self._device = trainer.start.unit_ids, trainer.world.device
        self._goal, self._world = goal, trainer.world
        self.units = units = goal.units(trainer.share.architecture)
        self._model = _gated(trainer, units, goal)
        self._ties = HeadTies(self.units, self._device)
        logits = initial_logits(units, trainer.start.values, goal, settings.digs.initial_logit)
        self._raw = logits.to(self._device).requires_grad_()
        self._shaping = Shaping(units, goal, self._raw.detach())
        all_open = self._shaping.as_if_arrived(torch.ones_like(self._raw).double())
        self._already_cut = units.sparsity(all_open).item()
        self.running = _Running()
        self._solution: Solution | None = None
        self._settle()
        # Gate gradients are far below Adam's usual ε, which would freeze them.
        self._optimizer = torch.optim.Adam([self._raw], settings.digs.gate_lr, betas=(0.9, 0.99), eps=1e-18)
        rule = settings.digs.c_g or Pacer(self.sparsity, settings.sparsity, steps)
        self._gncl = GNCLOpt(trainer.engine, self._raw, self._optimizer, rule, trainer.world.tensor.group)

    @property
    def share_done(self) -> float:
        if not self._shaping.has_free_units:
            return self._shaping.state.progress
        return (self.sparsity - self._already_cut) / (self.settings.sparsity - self._already_cut)

    @property
    def has_arrived(self) -> bool:
        return self.share_done >= 1 and (self._goal.is_plain or self._shaping.state.progress >= 1)

    def begin_step(self, progress: Progress) -> None:
        noise = gates.logistic_noise(self.settings.seed, progress.step, self._ids)
        self._noise = self.settings.digs.noise * noise.to(self._device)
        self._spent = (progress.tokens - progress.stage_start_tokens) / self._stage_tokens
        if isinstance(pacer := self._gncl.rule, Pacer):
            pacer.steer(self._spent, self.sparsity)

    def before_forward(self) -> Tensor:
        for_task, for_pruning = map(self._shaped, self._gncl.branches())
        self._model.set(gates.sample(for_task, self._noise))
        return self.settings.sparsity - self._sparsity_on_arrival(for_pruning).float()

    def after_engine_step(self) -> None:
        self._solution = self._gncl.step()

    def end_step(self) -> Mapping[str, float]:
        running, solution = self.running, self._solution
        # Heads first find their order freely, and are fully tied half-way to the target.
        running.tie_strength = min(1, max(running.tie_strength, 2 * self.share_done))
        shaping = self._shaping
        ahead = min(self.share_done, 1) if self.settings.digs.c_g else 0
        shaping.state.progress = max(shaping.state.progress, share_due(self._spent), ahead)
        if shaping.awaits_attention and shaping.state.progress >= _ATTENTION_CHOSEN_AT:
            mask = self._world.on_main(lambda: mask_from(self.units, self.logits.cpu(), self._goal))
            chosen = self.units.sliced(mask).layers[0]
            shaping.pin_attention(chosen.kv_heads, chosen.heads, self.logits)
        self._settle()
        logged = {"gates/sparsity": self.reached, "gates/undecided": self.undecided}
        if solution is None:
            return logged
        running.infeasible_share += _RECENT * ((not solution.feasible) - running.infeasible_share)
        running.across += (_RECENT if running.across else 1) * (solution.geometry.across - running.across)
        return logged | {
            "gates/lambda": solution.multiplier,
            "gates/c_g": solution.target_norm,
            "gates/infeasible": not solution.feasible,
            "gates/grad_norm": solution.norm,
            "gates/distill_grad_norm": solution.geometry.task_norm,
            "gates/distill_grad_noise": solution.geometry.across,
            "gates/prune_grad_norm": solution.geometry.prune_norm,
        }

    def prepare_cut(self, sparsity: float, kl: Callable[[], float]) -> None:
        """Move the survivors' gates as far toward 1 as lowers `kl`.

        Weights that have had time to adapt to a half-open gate need its value. Those that have not do better without.
        """
        mask = mask_from(self.units, self.logits.cpu(), self._goal, sparsity).to(self._device)
        expected = gates.mean(self.logits, self.settings.digs.noise)
        self.units.layers(expected)[:] = self.units.width(expected)[:] = 1  # these cannot be folded into weights

        def damage(values: Tensor) -> float:
            self._model.set(values * mask)
            return kl()

        self._values = min((expected + share * (1 - expected) for share in (0, 0.5, 1)), key=damage)

    def state(self) -> tuple[dict[str, Any], Mapping[str, Tensor]]:
        tensors = {"logits": self.logits, "gates": self._values, "raw_logits": self._raw.detach()}
        tensors |= {f"adam.{name}": tensor for name, tensor in self._optimizer.state[self._raw].items()}
        values = {"gncl": self._gncl.state_dict(), "running": asdict(self.running), "sparsity": self.reached}
        values["shaping"] = asdict(self._shaping.state)
        return values, {name: tensor.clone() for name, tensor in tensors.items()}

    def restore(self, checkpoint: Checkpoint) -> None:
        values, tensors = checkpoint.state["method"], checkpoint.unit_tensors
        # Only what the rule has learnt comes back, since a fork may have changed its settings or the rule itself.
        rule = values["gncl"]["rule"]
        learnt = {key: rule[key] for key in rule.keys() & vars(self._gncl.rule).keys() - {"c_g", "steps"}}
        self._gncl.load_state_dict(values["gncl"] | {"rule": learnt})
        self.running = _Running(**values["running"])
        self._shaping.state = ShapingState(**values["shaping"])
        self._raw.data.copy_(tensors["raw_logits"])
        adam = {name.removeprefix("adam."): tensor for name, tensor in tensors.items() if name.startswith("adam.")}
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": {0: adam}})
        self._settle()

    @torch.no_grad()
    def _settle(self) -> None:
        self.logits = self._shaped(self._raw, solve=True)
        self.sparsity = self._sparsity_on_arrival(self.logits).item()
        self.reached = self.units.sparsity(gates.keep_probability(self.logits.double())).item()
        self.undecided = gates.undecided_share(self.logits[self.logits != OPEN]).item()
        self._values = gates.mean(self.logits, self.settings.digs.noise)
        self._model.set(self._values)

    def _shaped(self, logits: Tensor, solve: bool = False) -> Tensor:
        strength = self.running.tie_strength
        return self._shaping(self._ties(logits, strength), strength, solve)

    def _sparsity_on_arrival(self, logits: Tensor) -> Tensor:
        return self.units.sparsity(self._shaping.as_if_arrived(gates.keep_probability(logits.double())))


def _gated(trainer: Trainer, units: Units, goal: Goal) -> GatedModel:
    share, tower = trainer.share, trainer.towers[0] if goal.vision else None
    if tower:
        recompute_blocks(tower.blocks)  # an image has many times more patches than tokens
    return GatedModel(
        trainer.student,
        units,
        share.columns,
        layers=goal.layers < len(units.architecture.layers),
        width=goal.hidden_size < units.architecture.hidden_size,
        tower=tower,
        copies=(1 if share.seq_len else share.team.size, share.team.size),
    )
