"""The multiplier λ that puts the norm of the gate gradient, g_d + λ·g_p, at a target."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# Both ε are relative, since ‖g_p‖ shrinks with the number of gates and as they saturate.
DENOMINATOR_EPS = 1e-12  # of ‖g_p‖²
SATURATION_EPS = 1e-3  # of the first ‖g_p‖
STALLING = 0.9  # a share of infeasible steps at which pruning all but stops


class Geometry(NamedTuple):
    """All that λ depends on: g_d split along and across g_p, and the length of g_p."""

    along: float
    across: float
    prune_norm: float

    @classmethod
    def of(cls, task_grad: Tensor, prune_grad: Tensor) -> "Geometry":
        return cls(*cls.measure(task_grad, prune_grad).tolist())

    @staticmethod
    def measure(task_grad: Tensor, prune_grad: Tensor) -> Tensor:
        """The three values, still on the device."""
        task, prune = task_grad.double().flatten(), prune_grad.double().flatten()
        direction = torch.nn.functional.normalize(prune, dim=0, eps=1e-300)
        along = task @ direction
        return torch.stack([along, (task - along * direction).norm(), prune.norm()])

    @property
    def task_norm(self) -> float:
        return math.hypot(self.along, self.across)


class Aim(NamedTuple):
    norm: float
    # Two values of λ give that norm. The larger advances along g_p, and the smaller gives ground.
    retreat: bool = False


class Solution(NamedTuple):
    multiplier: float
    target_norm: float
    feasible: bool  # D ≥ 0
    geometry: Geometry
    scale: float = 1.0  # of the whole gradient, where it is clipped

    @property
    def norm(self) -> float:
        along, across, prune_norm = self.geometry
        return self.scale * math.hypot(along + self.multiplier * prune_norm, across)


def solve(previous: float, geometry: Geometry, aim: Aim) -> Solution:
    along, across, prune_norm = geometry
    # The published D is ‖g_p‖² times this, in a form that cancels nothing.
    slack = (aim.norm - across) * (aim.norm + across)
    push = math.sqrt(max(slack, 0)) * (-1 if aim.retreat else 1)
    change = (push - along - previous * prune_norm) / (prune_norm * (1 + DENOMINATOR_EPS)) if prune_norm else 0
    return Solution(max(previous + change, 0), aim.norm, slack >= 0, geometry)


class NormRule(Protocol):
    """Chooses each step's target norm. Its state is its attributes, which must fit in JSON."""

    def aim(self, geometry: Geometry) -> Aim: ...

    def observe(self, solution: Solution) -> None:
        """Called for the steps that were applied."""


@dataclass
class FixedNorm:
    """The published rule: c_g, eased off as the gates saturate."""

    c_g: float
    first_prune_norm: float = 0.0

    def aim(self, geometry: Geometry) -> Aim:
        eps = SATURATION_EPS * (self.first_prune_norm or geometry.prune_norm)
        return Aim(self.c_g * geometry.prune_norm / (geometry.prune_norm + eps) if eps else 0)

    def observe(self, solution: Solution) -> None:
        self.first_prune_norm = self.first_prune_norm or solution.geometry.prune_norm
