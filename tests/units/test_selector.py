import itertools

import pytest
import torch

from dsprune.errors import UserError
from dsprune.models.architecture import Architecture
from dsprune.units.layout import Units
from dsprune.units.selector import check_reachable, select
from tests import tiny


def units_of(**sizes):
    return Units(Architecture(tiny.model(**sizes).config))


@pytest.mark.parametrize("seed", range(12))
def test_masks_are_the_size_asked_for_aligned_and_runnable(seed):
    torch.manual_seed(seed)
    units = units_of(num_hidden_layers=8, intermediate_size=250, seed=seed)
    sparsity = 0.05 + 0.9 * seed / 11
    values = units.cost * torch.randn(units.count).exp() * 10.0 ** (seed - 8)
    mask = select(units, values, sparsity, align=8)
    sliced = units.sliced(mask)
    assert 1 - Units(sliced).total_cost / units.total_cost == pytest.approx(sparsity, abs=0.0021)
    assert all(layer.ffn % 8 == 0 or layer.ffn == 250 for layer in sliced.layers)
    for kept, own in zip(units.split(mask), units.split(values), strict=True):
        assert torch.equal(
            own.channels[kept.channels].sort(descending=True)[0], own.channels.topk(kept.channels.sum())[0]
        )


def test_the_choice_equals_brute_force():
    units = units_of(num_hidden_layers=1, hidden_size=8, num_attention_heads=4, intermediate_size=8)
    masks = torch.tensor(list(itertools.product([0.0, 1.0], repeat=units.count)), dtype=torch.float64)
    per_group = masks[:, 2:6].view(-1, 2, 2).sum(-1)
    runnable = (per_group == masks[:, :2] * per_group.max(1, keepdim=True)[0]).all(1)
    masks = masks[runnable & (masks[:, :2].any(1) == per_group.any(1))]
    ratios = []
    for seed in range(30):
        values = units.cost * torch.randn(units.count, generator=torch.Generator().manual_seed(seed)).exp()
        chosen = select(units, values, 0.2 + seed / 60, align=1).double()
        ratios.append((chosen @ values / (masks[masks @ units.cost == chosen @ units.cost] @ values).max()).item())
    assert ratios == pytest.approx([1] * 30)


def test_expected_sparsity_counts_nested_units_once():
    units = units_of(num_hidden_layers=1)
    keep = torch.rand(units.count, generator=torch.Generator().manual_seed(0))
    groups, heads, channels = units.split(keep)[0]
    head, channel = 2 * 8 * 48, 3 * 48
    kept = head * groups.sum() + head * (groups[:, None] * heads).sum() + channel * channels.sum()
    assert units.sparsity(keep).item() == pytest.approx(1 - kept.item() / (8 * head + 88 * channel))


@pytest.mark.parametrize(("sparsity", "align"), [(0.0001, 1), (0.99999, 1), (0.02, 88)])
def test_unreachable_sparsities_are_named(sparsity, align):
    with pytest.raises(UserError, match="nearest"):
        check_reachable(units_of(num_hidden_layers=1), sparsity, align)
