"""Running a model a sublayer at a time, so that only one block's weights are ever in memory."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dsprune.console import UNWATCHED, Task
from dsprune.distill.loss import Head
from dsprune.distill.pair import MicroBatch, decode, head_of
from dsprune.errors import UserError
from dsprune.models.families import Space
from dsprune.models.source import ModelSource
from dsprune.models.tower import Tower, see
from dsprune.parallel.attention import choose_attention
from dsprune.parallel.team import ALONE, Team
from dsprune.parallel.tensor import ModelShare

Context = list[dict[str, Any]]  # what the model passes to each block: masks and positions


@dataclass(frozen=True)
class Sublayer:
    """x ↦ x + post_norm(output(features(norm(x))))"""

    layer: int
    space: Space
    norm: Any
    inner: Any  # the stock attention or FFN, without its output projection
    output: Any
    post_norm: Any  # None in most families
    parameters: dict[str, Tensor]  # by their names in the model

    @property
    def name(self) -> str:
        return f"{self.layer}-{self.space.value}"

    @property
    def is_empty(self) -> bool:
        return not hasattr(self.output, "weight")

    def features(self, hidden: Tensor, context: Context) -> Tensor:
        if self.space is Space.FFN:
            return self.inner(self.norm(hidden))
        return self.inner(hidden_states=self.norm(hidden), **context[self.layer])[0]

    def __call__(self, hidden: Tensor, context: Context) -> Tensor:
        return hidden + self.update(self.features(hidden, context))

    def update(self, features: Tensor) -> Tensor:
        return self.finish(self.output(features))

    def finish(self, output: Tensor) -> Tensor:
        return self.post_norm(output) if self.post_norm else output


class _Recorder(nn.Module):
    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self._names = list(inspect.signature(block.forward).parameters)[1:]

    def forward(self, hidden: Tensor, *in_order: Any, **arguments: Any) -> Tensor:
        self.hidden, self.arguments = hidden, dict(zip(self._names, in_order, strict=False)) | arguments
        return hidden


class StreamedModel:
    def __init__(
        self, source: ModelSource, dtype: torch.dtype, device: torch.device, seq_len: int, team: Team = ALONE
    ) -> None:
        """In a `team`, features are a rank's own and heads are not available."""
        self.source, self._dtype, self._device = ModelShare.of(source, team), dtype, device
        self._family = family = source.architecture.family
        self._shell = self.source.without_blocks(dtype, device)
        choose_attention(self._shell, device, dtype, seq_len)
        self._recorders = self._shell.get_submodule(family.layers)
        self._blocks = list(self._recorders)
        for index, block in enumerate(self._blocks):
            self._recorders[index] = _Recorder(block)
        self.final_norm = self._shell.get_submodule(family.final_norm)
        self.tower = Tower.of(source, dtype, device)

    @torch.no_grad()
    def enter(self, parts: Sequence[MicroBatch]) -> tuple[list[Tensor], list[Context]]:
        """For each part, the input of the first block and the arguments of all."""
        hidden, contexts = [], []
        for part in parts:
            decode(self._shell, part, *see(part.images, self.tower))
            hidden.append(self._recorders[0].hidden)
            contexts.append([recorder.arguments for recorder in self._recorders])
        return hidden, contexts

    def sublayers(self, task: Task = UNWATCHED, reverse: bool = False, runs: Sequence[int] = ()) -> Iterator[Sublayer]:
        """Each is loaded for as long as it is the current one. `runs` tells how often the task runs each layer."""
        order = [(index, *output) for index in range(len(self._blocks)) for output in self._family.outputs.items()]
        order = order[::-1] if reverse else order
        weights = [self._size(index, space) * (runs[index] if runs else 1) for index, _, space in order]
        for index, path, space in task.over(order, weights):
            block, (inner_name, _, output_name) = self._blocks[index], path.partition(".")
            names = [*filter(None, (inner_name, self._family.norms[space], self._family.post_norms.get(space)))]
            modules = [block.get_submodule(name) for name in names]
            inner, norm, post_norm = [*modules, None][:3]
            parameters: dict[str, Tensor] = {}
            for name, module in zip(names, modules, strict=True):
                parameters |= self.source.fill(
                    module, f"{self._family.layers}.{index}.{name}", self._dtype, self._device
                )
            output = getattr(inner, output_name)
            setattr(inner, output_name, nn.Identity())
            try:
                yield Sublayer(index, space, norm, inner, output, post_norm, parameters)
            finally:
                setattr(inner, output_name, output)
                for module in modules:
                    module.to("meta")

    def head(self, hidden: Tensor, part: MicroBatch) -> Head:
        return head_of(self._shell, self.final_norm(hidden), part)

    @torch.no_grad()
    def heads(self, parts: Sequence[MicroBatch], task: Task = UNWATCHED) -> list[Head]:
        hidden, contexts = self.enter(parts)
        if any(len(part.scored) for part in parts):  # most of a large job's ranks have no rows, and need read nothing
            for sublayer in self.sublayers(task):
                hidden = list(map(sublayer, hidden, contexts))
        return list(map(self.head, hidden, parts))

    def not_finite(self) -> UserError:
        return UserError(f"The model's predictions or gradients are not finite in {self._dtype}. Check its weights.")

    def _size(self, layer: int, space: Space) -> int:
        """In rows of weights, and never nothing."""
        widths = self.source.architecture.widths(self.source.architecture.layers[layer])
        own = [Space.FFN] if space is Space.FFN else [Space.KV, Space.QUERY]
        return 1 + sum(widths[each] * self._family.matrices(each) for each in own)
