"""GNCL-Opt, and the hook under it: choosing λ inside the one backward pass of a DeepSpeed engine."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dsprune.digs.multiplier import FixedNorm, Geometry, NormRule, Solution, solve


class GateHook:
    """Trains gate logits on `task loss + λ · pruning loss`, with the λ that `rule.solve` gives for the whole batch.

    `logits` is a float32 leaf kept outside the engine, equal on all ranks, and `optimizer` is its own optimizer.
    For each micro-batch:

        for_task, for_pruning = hook.branches()
        engine.backward(task_loss(for_task) + pruning_loss(for_pruning))
        engine.step()
        hook.step()

    Under tensor parallelism, where each rank's task loss reaches only the gates of its own share, give `tensor_group`.
    """

    def __init__(
        self, engine: Any, logits: Tensor, optimizer: torch.optim.Optimizer, rule: Any, tensor_group: Any = None
    ) -> None:
        if not (logits.is_leaf and logits.requires_grad and logits.dtype == torch.float32):
            raise ValueError("The logits must be a float32 leaf that requires a gradient.")
        if any(logits is parameter for parameter in engine.module.parameters()):
            raise ValueError("Keep the logits outside the engine, which would round, shard and clip them.")
        self.engine, self.logits, self.optimizer, self.rule = engine, logits, optimizer, rule
        self.multiplier, self._team_size = 0.0, 1 if tensor_group is None else dist.get_world_size(tensor_group)
        if self._team_size > 1 and self._team_size * engine.dp_world_size != dist.get_world_size():
            raise ValueError("The tensor-parallel and data-parallel groups must together make up the job.")
        self._streams = logits.new_zeros(2, *logits.shape, dtype=torch.float64)
        self._grads: Tensor | None = None  # of the whole batch, from a boundary until `step`

    def branches(self) -> tuple[Tensor, Tensor]:
        """The logits twice, for the task loss and for the pruning loss. Call it once a micro-batch."""
        return _Fork.apply(self.logits, self)

    def measure(self) -> Tensor:
        """At a boundary, a `Geometry` that is still on the device, for a loop that fetches all its figures at once."""
        assert self._grads is not None
        return Geometry.measure(*self._grads)

    def step(self, geometry: Geometry | None = None) -> Solution | None:
        """Call it after `engine.step()`. Returns None between accumulation boundaries and for a skipped step."""
        grads, self._grads = self._grads, None
        if grads is None or not self.engine.was_step_applied():
            return None
        geometry = geometry or Geometry.of(*grads)
        if not math.isfinite(sum(geometry)):
            return None
        solution = self._solve(geometry)
        self.logits.grad = (solution.scale * (grads[0] + solution.multiplier * grads[1])).float()
        self.optimizer.step()
        self.logits.grad, self.multiplier = None, solution.multiplier
        self.rule.observe(solution)
        return solution

    def state_dict(self) -> dict[str, Any]:
        """Fit for JSON. The logits and their optimizer are saved by their owner."""
        return {"multiplier": self.multiplier, "rule": dict(vars(self.rule))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.multiplier = state["multiplier"]
        vars(self.rule).update(state["rule"])

    def _solve(self, geometry: Geometry) -> Solution:
        return self.rule.solve(geometry)

    def _collect(self, task_grad: Tensor, prune_grad: Tensor) -> None:
        self._streams += torch.stack([task_grad, prune_grad])
        if not self.engine.is_gradient_accumulation_boundary():
            return
        # λ is not linear in the gradient, so it is solved from the whole global batch, the same on every rank.
        group = self.engine.data_parallel_group
        self._streams[1] /= self._team_size  # a team's ranks each have a part of the first, and all of the second
        if dist.get_world_size() > 1:
            dist.all_reduce(self._streams, group=group if self._team_size == 1 else None)
        self._grads = self._streams / (dist.get_world_size(group) * getattr(self.engine.optimizer, "loss_scale", 1))
        self._streams.zero_()


class GNCLOpt(GateHook):
    """The hook, with the λ that holds the norm of the gates' gradient at `c_g`."""

    def __init__(
        self,
        engine: Any,
        logits: Tensor,
        optimizer: torch.optim.Optimizer,
        c_g: float | NormRule,
        tensor_group: Any = None,
    ) -> None:
        if isinstance(c_g, int | float):
            if not 0 < c_g < math.inf:
                raise ValueError(f"c_g must be a positive number, not {c_g}.")
            c_g = FixedNorm(c_g)
        super().__init__(engine, logits, optimizer, c_g, tensor_group)

    def _solve(self, geometry: Geometry) -> Solution:
        return solve(self.multiplier, geometry, self.rule.aim(geometry))


class _Fork(torch.autograd.Function):
    """Autograd hands the gradients of both branches to one call, before it would add them up."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, hook: GateHook) -> tuple[Tensor, Tensor]:
        ctx.hook = hook
        return logits.clone(), logits.clone()

    @staticmethod
    def backward(ctx: Any, task_grad: Tensor, prune_grad: Tensor) -> tuple[None, None]:
        ctx.hook._collect(task_grad, prune_grad)
        return None, None
