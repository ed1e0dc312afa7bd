"""GNCL-Opt: solving for λ inside the one backward pass of a DeepSpeed engine."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dsprune.digs.multiplier import FixedNorm, Geometry, NormRule, Solution, solve


class GNCLOpt:
    """Trains gate logits on `task loss + λ · pruning loss`, with the λ that holds their gradient's norm at `c_g`.

    `logits` is a float32 leaf kept outside the engine, equal on all ranks, and `optimizer` is its own optimizer.
    For each micro-batch:

        for_task, for_pruning = gncl.branches()
        engine.backward(task_loss(for_task) + pruning_loss(for_pruning))
        engine.step()
        gncl.step()

    Under tensor parallelism, where each rank's task loss reaches only the gates of its own share, give `tensor_group`.
    """

    def __init__(
        self,
        engine: Any,
        logits: Tensor,
        optimizer: torch.optim.Optimizer,
        c_g: float | NormRule,
        tensor_group: Any = None,
    ) -> None:
        if not (logits.is_leaf and logits.requires_grad and logits.dtype == torch.float32):
            raise ValueError("The logits must be a float32 leaf that requires a gradient.")
        if any(logits is parameter for parameter in engine.module.parameters()):
            raise ValueError("Keep the logits outside the engine, which would round, shard and clip them.")
        if isinstance(c_g, int | float) and not 0 < c_g < math.inf:
            raise ValueError(f"c_g must be a positive number, not {c_g}.")
        self.engine, self.logits, self.optimizer = engine, logits, optimizer
        self.rule: NormRule = FixedNorm(c_g) if isinstance(c_g, int | float) else c_g
        self.multiplier, self._tensor_group = 0.0, tensor_group
        self._streams = logits.new_zeros(2, *logits.shape, dtype=torch.float64)
        self._pending: Solution | None = None

    def branches(self) -> tuple[Tensor, Tensor]:
        """The logits twice, for the task loss and for the pruning loss. Call it once a micro-batch."""
        return _Fork.apply(self.logits, self)

    def step(self) -> Solution | None:
        """Call it after `engine.step()`. Returns None between accumulation boundaries and for a skipped step."""
        solution, self._pending = self._pending, None
        applied = solution is not None and self.engine.was_step_applied()
        if solution is not None and applied:
            self.optimizer.step()
            self.multiplier = solution.multiplier
            self.rule.observe(solution)
        self.logits.grad = None
        return solution if applied else None

    def state_dict(self) -> dict[str, Any]:
        """Fit for JSON. The logits and their optimizer are saved by their owner."""
        return {"multiplier": self.multiplier, "rule": dict(vars(self.rule))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.multiplier = state["multiplier"]
        vars(self.rule).update(state["rule"])

    def _merge(self, task_grad: Tensor, prune_grad: Tensor) -> Tensor | None:
        self._streams += torch.stack([task_grad, prune_grad])
        if not self.engine.is_gradient_accumulation_boundary():
            return None
        # λ is not linear in the gradient, so it is solved from the whole global batch, the same on every rank.
        group = self.engine.data_parallel_group
        if self._tensor_group is not None:
            dist.all_reduce(self._streams[0], group=self._tensor_group)
        dist.all_reduce(self._streams, group=group)
        task, prune = self._streams / (dist.get_world_size(group) * getattr(self.engine.optimizer, "loss_scale", 1))
        self._streams.zero_()
        geometry = Geometry.of(task, prune)
        if not math.isfinite(sum(geometry)):
            return None
        self._pending = solve(self.multiplier, geometry, self.rule.aim(geometry))
        return (task + self._pending.multiplier * prune).float()


class _Fork(torch.autograd.Function):
    """Autograd hands the gradients of both branches to one call, before it would add them up."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, hook: GNCLOpt) -> tuple[Tensor, Tensor]:
        ctx.hook = hook
        return logits.clone(), logits.clone()

    @staticmethod
    def backward(ctx: Any, task_grad: Tensor, prune_grad: Tensor) -> tuple[Tensor | None, None]:
        return ctx.hook._merge(task_grad, prune_grad), None
