"""The pacer against a stand-in for distillation: units of known importance, and a noisy, spiky gradient."""

import pytest
import torch

from dsprune.digs import gates
from dsprune.digs.multiplier import Geometry, solve
from dsprune.digs.pacing import SPIKE, Pacer
from dsprune.recipe import gate_lr


def simulate(steps, target, scale, units=1000):
    generator = torch.Generator().manual_seed(0)
    importance = scale * (1.5 * torch.randn(units, generator=generator)).exp() / units
    logits = torch.full([units], 3.0, requires_grad=True)
    optimizer = torch.optim.Adam([logits], gate_lr(steps), (0.9, 0.99), 1e-18)
    pacer = Pacer(1 - gates.keep_probability(logits).mean().item(), target, steps)
    multiplier, path = 0.0, []
    for step in range(steps):
        sparsity = 1 - gates.keep_probability(logits).mean()
        path.append(sparsity.item())
        pacer.steer(step / steps, path[-1])
        values = gates.sample(logits, gates.logistic_noise(0, step, torch.arange(units)))
        damage = importance * (values.detach() - 1)
        spread = 3 * (importance * (damage * (values.detach() - 1)).sum() / units).sqrt()
        noise = spread * torch.randn(units, generator=generator) * (0.5 * torch.randn(1, generator=generator)).exp()
        (task,), (prune,) = torch.autograd.grad(values, logits, damage + noise), torch.autograd.grad(-sparsity, logits)
        geometry = Geometry.of(task, prune)
        solution = solve(multiplier, geometry, pacer.aim(geometry))
        pacer.observe(solution)
        multiplier = solution.multiplier
        logits.grad = task + multiplier * prune
        optimizer.step()
    return path, importance[logits.argsort()[: int(target * units)]].sum() / importance.sum()


@pytest.mark.parametrize(
    ("steps", "target", "scale"), [(70, 0.3, 1), (70, 0.6, 1e-5), (700, 0.15, 1e3), (7000, 0.6, 1)]
)
def test_it_lands_on_the_target_at_any_length_and_scale(steps, target, scale):
    path, importance_lost = simulate(steps, target, scale)
    assert path[-1] == pytest.approx(target, rel=0.08 if steps < 100 else 0.02)
    assert max(path) < 1.02 * target
    assert path[steps // 4] < 0.5 * target
    assert importance_lost < target / 3  # a random choice would lose `target`


def test_a_spike_pauses_pruning_and_does_not_move_the_level():
    pacer, calm, spike = Pacer(0.01, 0.5, 100), Geometry(-1, 10, 1e-3), Geometry(-1, 400, 1e-3)
    pacer.steer(0.5, 0.3)
    for _ in range(3):
        pacer.observe(usual := solve(0, calm, pacer.aim(calm)))
    paused = solve(usual.multiplier, spike, pacer.aim(spike))
    pacer.observe(paused)
    assert usual.feasible
    assert usual.norm == pytest.approx(usual.target_norm)
    assert not paused.feasible
    assert paused.target_norm == SPIKE * 10
    assert pacer.aim(spike).norm == SPIKE * 10


def test_gates_that_nothing_resists_are_still_pushed():
    pacer, open_gates = Pacer(0.01, 0.5, 100), Geometry(0, 0, 1e-3)
    pacer.steer(0.5, 0.01)
    assert solve(0, open_gates, pacer.aim(open_gates)).multiplier > 0
