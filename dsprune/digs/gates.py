"""Hard-concrete gates (Louizos et al., 2018)."""

import math

import numpy as np
import torch
from torch import Tensor

TEMPERATURE = 2 / 3
LOW, HIGH = -0.1, 1.1
_ZERO_SHIFT = TEMPERATURE * math.log(-LOW / HIGH)
UNDECIDED_WITHIN = -_ZERO_SHIFT
MANY_UNDECIDED = 0.5  # a share of the gates at which the cut costs quality


def sample(logits: Tensor, noise: Tensor) -> Tensor:
    """Gate values in [0, 1], given logistic noise."""
    return (torch.sigmoid((logits + noise) / TEMPERATURE) * (HIGH - LOW) + LOW).clamp(0, 1)


def keep_probability(logits: Tensor) -> Tensor:
    """P(gate > 0), under noise of scale 1."""
    return torch.sigmoid(logits - _ZERO_SHIFT)


def mean(logits: Tensor, noise_scale: float, points: int = 32) -> Tensor:
    """E[gate], as the integral over t of P(gate > t)."""
    stretched = [((index + 0.5) / points - LOW) / (HIGH - LOW) for index in range(points)]
    above = (torch.sigmoid((logits - TEMPERATURE * math.log(s / (1 - s))) / noise_scale) for s in stretched)
    return sum(above, torch.zeros_like(logits)) / points


def undecided_share(logits: Tensor, among: Tensor | None = None) -> Tensor:
    """The share of gates whose noiseless value is neither 0 nor 1."""
    among = torch.ones_like(logits, dtype=torch.bool) if among is None else among
    return ((logits.abs() < UNDECIDED_WITHIN) & among).sum() / among.sum().clamp(min=1)


def closed_below(noise_scale: float) -> float:
    """The logit under which noise opens a gate, and then barely, in less than one step in 10,000."""
    return _ZERO_SHIFT - noise_scale * math.log(9999)


def logistic_noise(seed: int, step: int, ids: Tensor) -> Tensor:
    """Noise that depends on the seed, the step and each unit's id alone, so that every layout draws the same."""
    key = _mix(_mix(np.array([seed], dtype=np.uint64)) + np.uint64(step))
    bits = _mix(_mix(ids.numpy().astype(np.uint64)) ^ key)
    uniform = ((bits >> np.uint64(12)) + 0.5) / 2**52
    return torch.from_numpy(uniform).logit().float()


def _mix(state: np.ndarray) -> np.ndarray:
    """The SplitMix64 hash."""
    state = state + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return state ^ (state >> np.uint64(31))
