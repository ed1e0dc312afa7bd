"""Holding the gates to the goal's shape while they are learnt.

Units whose number the goal constrains form pools: the layers, the stream's channels, or one layer's KV groups. A pool's
logits are all shifted by the amount that makes it keep the right number on average, so its units compete for places.
In a pinned pool that number falls to the goal's on a schedule. In tied pools, one a layer, it is the mean of all.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from dsprune.digs import gates
from dsprune.units.goal import Goal
from dsprune.units.layout import Units

OPEN = 30.0  # a logit that no noise closes
_MARGIN, _MARGIN_FROM = 6.0, 0.8  # late on, winners and losers are drawn apart until they are decided
_HALVINGS = 24
_ATTENTION = "groups", "heads"


@dataclass
class ShapingState:
    progress: float = 0.0  # of the pinned pools
    # For each pinned kind: how many a pool keeps in the end, how many it had when it was pinned, and the progress then.
    pins: dict[str, list[float]] = field(default_factory=dict)


class Shaping:
    def __init__(self, units: Units, goal: Goal, logits: Tensor) -> None:
        """`logits` are those at the start."""
        self._units, self._goal, self.state = units, goal, ShapingState()
        numbers = torch.arange(units.count, device=logits.device)
        layers = units.split(numbers)
        pools = {"layers": [units.layers(numbers)], "width": [units.width(numbers)]}
        if goal.uniform:
            pools["groups"] = [layer.groups for layer in layers]
            pools["heads"] = [group for layer in layers for group in layer.heads]
            pools["channels"] = [layer.channels for layer in layers]
            pools |= {"vision": units.vision(numbers)} if goal.vision else {}
        self._pools = {kind: nn.utils.rnn.pad_sequence(each, True, units.count) for kind, each in pools.items()}
        self._shifts: dict[str, Tensor] = {}
        self._fixed = torch.zeros(units.count + 1, dtype=torch.bool, device=logits.device)
        for channels in units.vision(self._fixed):
            channels[:] = not goal.vision
        self._pin({"layers": goal.layers, "width": goal.hidden_size}, logits)
        for kind in "layers", "width":
            if self.state.pins[kind][0] == self._pools[kind].numel():  # it loses nothing, and should take no time
                self._fixed[self._pools.pop(kind)] = True
                del self.state.pins[kind]
        shapes = goal.attention_shapes(units.architecture)
        if goal.uniform and len(shapes) == 1:
            self.pin_attention(*shapes[0], logits)
        # Where the pinned pools meet the budget by themselves, λ has nothing to do.
        all_open = self.as_if_arrived(torch.ones_like(logits).double())
        self.has_free_units = units.sparsity(all_open).item() < goal.sparsity - 1e-4
        if not self.has_free_units:
            self._fixed[:-1] |= ~torch.isin(
                numbers, torch.cat([numbers[:0], *(self._pools[kind].flatten() for kind in self.state.pins)])
            )

    @property
    def awaits_attention(self) -> bool:
        """Only some head counts make a stock config, so the gates cannot be left to settle between them."""
        return self._goal.uniform and "groups" not in self.state.pins

    def pin_attention(self, kv_heads: int, heads: int, logits: Tensor) -> None:
        self._pin(dict(zip(_ATTENTION, (kv_heads, heads // kv_heads), strict=True)), logits)

    def __call__(self, logits: Tensor, tie_strength: float, solve: bool = False) -> Tensor:
        """With `solve`, the shifts are found anew. They hold for as long as the logits stay as they are."""
        padded = torch.cat([logits, logits.new_full([1], -2 * OPEN)]).where(~self._fixed, OPEN)
        for kind, pools in self._pools.items():
            own, sizes = (
                padded.gather(0, pools.flatten()).view_as(pools),
                (pools < self._units.count).sum(1, keepdim=True),
            )
            if pin := self.state.pins.get(kind):
                final, first, since = pin
                part = (self.state.progress - since) / (1 - since) if since < 1 else 1
                wanted = torch.full_like(own[:, :1], first + part * (final - first))
            else:
                counts = gates.keep_probability(own).sum(1, keepdim=True)
                wanted = counts + tie_strength * (counts.mean() - counts)
            if solve:
                self._shifts[kind] = _shift_for(own.detach(), wanted.detach().minimum(sizes - 1e-3))
            shifted = _held(own + self._shifts[kind], wanted)
            if pin:
                margin = _MARGIN * max(part - _MARGIN_FROM, 0) / (1 - _MARGIN_FROM)
                shifted = (shifted + margin * (2 * _winners(own, final) - 1)).where(sizes > final, OPEN)
            padded = torch.cat([padded.index_put((pools,), shifted)[:-1], padded[-1:]]).where(~self._fixed, OPEN)
        return padded[:-1]

    def as_if_arrived(self, keep: Tensor) -> Tensor:
        """Keep probabilities, with those of pinned pools scaled to their final number, leaving λ to find the rest."""
        keep = nn.functional.pad(keep, (0, 1))
        for kind, (final, *_) in self.state.pins.items():
            own = keep[self._pools[kind]].detach()
            keep = keep.index_put((self._pools[kind],), own * final / own.sum(1, keepdim=True))
        return keep[:-1]

    def _pin(self, finals: dict[str, int], logits: Tensor) -> None:
        keep = nn.functional.pad(gates.keep_probability(logits), (0, 1))
        for kind, final in finals.items():
            self.state.pins[kind] = [final, keep[self._pools[kind]].sum(1).mean().item(), self.state.progress]


def _winners(logits: Tensor, count: float) -> Tensor:
    ranks = logits.detach().argsort(dim=1, descending=True, stable=True).argsort(dim=1)
    return (ranks < count).to(logits.dtype)


def _shift_for(logits: Tensor, wanted: Tensor) -> Tensor:
    shift = torch.zeros_like(wanted)
    for halving in range(1, _HALVINGS + 1):
        shift += OPEN / 2**halving * (wanted - gates.keep_probability(logits + shift).sum(1, keepdim=True)).sign()
    return shift


def _held(shifted: Tensor, wanted: Tensor) -> Tensor:
    """The same values, with the gradient that follows from the shift's dependence on the logits."""
    keep = gates.keep_probability(shifted)
    missing, slope = wanted - keep.sum(1, keepdim=True), (keep * (1 - keep)).sum(1, keepdim=True).detach()
    return shifted + (missing - missing.detach()) / slope.clamp(min=1e-2)
