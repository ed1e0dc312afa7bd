import torch

from dsprune.digs import gates
from dsprune.digs.seeding import initial_logits
from dsprune.models.architecture import Architecture
from dsprune.units.goal import Goal
from dsprune.units.layout import Units
from tests import tiny


def test_cheap_units_start_nearer_to_closing_but_all_start_open():
    units = Units(Architecture(tiny.model().config))
    worth = torch.rand(units.count, generator=torch.Generator().manual_seed(0))
    logits = initial_logits(units, worth * units.cost, Goal.per_layer(units.architecture, 0.2, 1), open_logit=3.0)
    channels = units.cost == 3 * 48
    ordered = logits[channels][worth[channels].argsort()]
    assert (ordered.diff() >= 0).all()
    assert ordered[0] < 1.7 < ordered[-1] == 3
    assert units.sparsity(gates.keep_probability(logits)) < 0.1
    assert all(torch.equal(layer.groups, layer.heads.amax(1)) for layer in units.split(logits))
