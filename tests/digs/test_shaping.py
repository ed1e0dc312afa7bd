import pytest
import torch

from dsprune.digs import gates
from dsprune.digs.shaping import Shaping
from dsprune.models.architecture import Architecture, LayerShape
from dsprune.units.goal import Goal
from tests import tiny


@pytest.fixture(scope="module")
def pieces():
    origin = Architecture(tiny.model(num_hidden_layers=5).config)
    goal = Goal(origin, 0.7, 1, 3, 32, uniform=True, exact=LayerShape(2, 4, 50))
    units = goal.units(origin)
    return units, goal, 1 + torch.randn(units.count, generator=torch.manual_seed(0), dtype=torch.float64)


@pytest.mark.parametrize("progress", [0.3, 0.7, 1.0])
def test_pinned_pools_follow_the_schedule_and_tied_ones_agree(pieces, progress):
    units, goal, logits = pieces
    shaping, before = Shaping(units, goal, logits), gates.keep_probability(logits)
    shaping.state.progress = progress
    shaped = shaping(logits, tie_strength=1, solve=True)
    keep = gates.keep_probability(shaped)
    for kind, final in (units.layers, 3), (units.width, 32):
        due = kind(before).sum().item() * (1 - progress) + final * progress
        assert kind(keep).sum().item() == pytest.approx(due, abs=0.1 if progress == 1 else 1e-3)
        assert torch.equal(kind(shaped).argsort(), kind(logits).argsort())
        assert progress < 1 or gates.undecided_share(kind(shaped)) == 0
    mean = sum(layer.channels.sum().item() for layer in units.split(before)) / 5
    assert [layer.channels.sum().item() for layer in units.split(keep)] == pytest.approx([mean] * 5, abs=1e-3)
    assert all((layer.groups == 1).all() for layer in units.split(gates.mean(shaped.float(), 1)))


def test_the_gradient_equals_finite_differences(pieces):
    units, goal, logits = pieces
    shaping = Shaping(units, goal, logits)
    shaping.state.progress = 0.5
    weights, direction = torch.randn(2, units.count, generator=torch.manual_seed(1), dtype=torch.float64)

    def loss(at):
        return gates.keep_probability(shaping(at, tie_strength=0.8, solve=True)) @ weights

    (gradient,) = torch.autograd.grad(loss(leaf := logits.clone().requires_grad_()), leaf)
    expected = (loss(logits + 0.01 * direction) - loss(logits - 0.01 * direction)) / 0.02
    assert (gradient @ direction).item() == pytest.approx(expected.item(), rel=0.01)
