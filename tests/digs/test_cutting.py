import pytest
import torch

from dsprune.digs.cutting import mask_from
from dsprune.models.architecture import Architecture
from dsprune.units.goal import Goal
from dsprune.units.layout import Units
from tests import tiny


@pytest.mark.parametrize("sparsity", [0.3 + 0.001 * step for step in range(12)])
def test_wide_open_heads_never_give_way_to_a_closer_fit(sparsity):
    """The gates fall short of the target, so that some open channels must go too."""
    model = Architecture(tiny.model().config)
    units, torch_rng = Units(model), torch.Generator().manual_seed(0)
    logits = torch.full([units.count], 5.0)
    for layer in units.split(logits):
        layer.channels[:] = 3 + torch.rand(88, generator=torch_rng)
        layer.channels[:35] = -6
    mask = mask_from(units, logits, Goal.per_layer(model, sparsity, 2))
    assert all(layer.heads.all() and not layer.channels[:35].any() for layer in units.split(mask))
    assert units.sparsity(mask).item() == pytest.approx(sparsity, abs=0.005)
