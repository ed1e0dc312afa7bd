import itertools

import pytest
import torch

from dsprune.models.architecture import Architecture, LayerShape
from dsprune.units.goal import Goal
from dsprune.units.layout import Units
from dsprune.units.selector import select
from tests import tiny


def units_of(**sizes):
    return Units(Architecture(tiny.model(**sizes).config))


@pytest.mark.parametrize("seed", range(12))
def test_masks_are_the_size_asked_for_aligned_and_runnable(seed):
    torch.manual_seed(seed)
    units = units_of(num_hidden_layers=8, intermediate_size=250, seed=seed)
    sparsity = 0.05 + 0.9 * seed / 11
    values = units.cost * torch.randn(units.count).exp() * 10.0 ** (seed - 8)
    mask = select(units, values, Goal.per_layer(units.architecture, sparsity, 8))
    sliced = units.sliced(mask)
    assert 1 - Units(sliced).total_cost / units.total_cost == pytest.approx(sparsity, abs=0.0021)
    assert all(layer.ffn % 8 == 0 or layer.ffn == 250 for layer in sliced.layers)
    for kept, own in zip(units.split(mask), units.split(values), strict=True):
        assert torch.equal(
            own.channels[kept.channels].sort(descending=True)[0], own.channels.topk(kept.channels.sum())[0]
        )


def test_the_choice_equals_brute_force():
    units = units_of(num_hidden_layers=1, hidden_size=8, num_attention_heads=4, intermediate_size=8)
    masks = torch.tensor(list(itertools.product([0.0, 1.0], repeat=14)), dtype=torch.float64)
    masks = torch.nn.functional.pad(masks, (0, units.count - 14), value=1)  # the layer and the stream stay
    per_group = masks[:, 2:6].view(-1, 2, 2).sum(-1)
    runnable = (per_group == masks[:, :2] * per_group.max(1, keepdim=True)[0]).all(1)
    masks = masks[runnable & (masks[:, :2].any(1) == per_group.any(1))]
    ratios = []
    for seed in range(30):
        values = units.cost * torch.randn(units.count, generator=torch.Generator().manual_seed(seed)).exp()
        chosen = select(units, values, Goal.per_layer(units.architecture, 0.2 + seed / 60, 1)).double()
        ratios.append((chosen @ values / (masks[masks @ units.cost == chosen @ units.cost] @ values).max()).item())
    assert ratios == pytest.approx([1] * 30)


def test_expected_sparsity_counts_nested_units_once():
    units = units_of(num_hidden_layers=1)
    keep = torch.rand(units.count, generator=torch.Generator().manual_seed(0))
    groups, heads, channels = units.split(keep)[0]
    head, channel = 2 * 8 * 48, 3 * 48
    kept = head * groups.sum() + head * (groups[:, None] * heads).sum() + channel * channels.sum()
    kept *= units.layers(keep)[0] * units.width(keep).mean()
    assert units.sparsity(keep).item() == pytest.approx(1 - kept.item() / (8 * head + 88 * channel))


@pytest.mark.parametrize("seed", range(8))
def test_the_uniform_choice_equals_brute_force(seed):
    units = Units(Architecture(tiny.model("mistral", intermediate_size=30).config))
    values = units.cost * (2 * torch.randn(units.count, generator=torch.manual_seed(seed))).exp()
    goal = Goal(units.architecture, 0.2 + seed / 20, 1, 3, 48, uniform=True)
    mask = select(units, values, goal)
    assert not units.sliced(mask).is_per_layer

    def best(groups, per_group, width):
        return sum(
            layer.heads.topk(per_group)[0].sum(1).add(layer.groups).topk(groups)[0].sum()
            + layer.channels.topk(width)[0].sum()
            for layer in units.split(values)
        ).item()

    as_large = [
        best(groups, per_group, width)
        for groups, per_group, width in itertools.product((1, 2), (1, 2, 3), range(1, 31))
        if 3 * 48 * (2 * 6 * groups * (1 + per_group) + 3 * width) == units.kept_cost(mask)
    ]
    assert len(as_large) > 1
    assert (values @ mask.double()).item() == pytest.approx(max(as_large))


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("shape", [{}, {"uniform": True}, {"uniform": True, "exact": LayerShape(2, 4, 77)}])
@pytest.mark.parametrize("seed", range(3))
def test_the_goal_can_be_reached_from_every_stop_on_the_way(family, shape, seed):
    model = origin = Architecture(tiny.model(family, num_hidden_layers=8, intermediate_size=200).config)
    sparsity = 1 - 6 * origin.matrix_parameters(LayerShape(2, 4, 77)) * 32 / 48 / origin.block_parameters
    goal = Goal(origin, sparsity, 1, 6, 32, **shape)
    for stop in 0.15, 0.3, 0.45, 0.6, sparsity:
        units = goal.units(model)
        values = (units.cost + 1) * (2 * torch.randn(units.count, generator=torch.manual_seed(seed))).exp()
        model = units.sliced(select(units, values, goal, stop))
        assert goal.sparsity_of(model) == pytest.approx(stop, abs=0.005)
        assert not (goal.uniform and model.is_per_layer)
    assert (len(model.layers), model.hidden_size, model.is_per_layer) == (6, 32, not shape)
    assert not goal.exact or set(model.layers) == {goal.exact}
