"""The published units: KV groups and runs of FFN channels, in the layers that are not protected."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dsprune.cocurve.streaming import Sublayer
from dsprune.models.families import Space
from dsprune.units.layout import Units


@dataclass(frozen=True)
class Group:
    layer: int
    space: Space
    columns: slice  # of the sublayer's output projection
    members: Tensor  # the units that it is made of


class Groups:
    """Numbered in the order in which the model runs them."""

    def __init__(self, units: Units, ffn_groups: int, protected_layers: int) -> None:
        self.units, self.all = units, []
        layers = list(enumerate(units.split(torch.arange(units.count))))
        for index, layer in layers[protected_layers : len(layers) - protected_layers]:
            width = layer.heads.shape[1] * units.architecture.head_dim
            for number, members in enumerate(torch.cat([layer.groups[:, None], layer.heads], dim=1)):
                self.all.append(Group(index, Space.QUERY, slice(number * width, (number + 1) * width), members))
            start = 0
            for members in filter(len, layer.channels.tensor_split(ffn_groups)):
                self.all.append(Group(index, Space.FFN, slice(start, start + len(members)), members))
                start += len(members)
        self.costs = torch.tensor([units.cost[group.members].sum() for group in self.all], dtype=torch.float64)
        self.layers = torch.tensor([group.layer for group in self.all], dtype=torch.long)
        self.layer_costs = torch.stack([sum(part.sum() for part in layer) for layer in units.split(units.cost)])  # type: ignore[misc]

    def within(self, sublayer: Sublayer) -> list[Group]:
        return [group for group in self.all if (group.layer, group.space) == (sublayer.layer, sublayer.space)]

    def mask(self, removed: Tensor) -> Tensor:
        mask = torch.ones(self.units.count, dtype=torch.bool)
        for number in removed.nonzero().flatten().tolist():
            mask[self.all[number].members] = False
        return mask
