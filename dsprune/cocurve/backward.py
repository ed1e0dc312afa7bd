"""One backward pass through a streamed model, with a label at each position drawn from the model's own prediction.

Activation × gradient is then the derivative of the loss by a unit's mask at that position, and the mean product of
two such derivatives is an entry of the masks' Fisher matrix, less the terms between positions.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

from dsprune import files
from dsprune.cocurve.calibration import Calibration, token_scales
from dsprune.cocurve.costs import Pass
from dsprune.cocurve.streaming import Context, StreamedModel, Sublayer
from dsprune.data.sampling import draw
from dsprune.distill.loss import Head, chunk_tokens
from dsprune.errors import blaming
from dsprune.models.weights import write_files
from dsprune.parallel.hardware import spare_bytes


class Trace(NamedTuple):
    """What passed through a sublayer's output projection, one row a position."""

    features: Tensor
    feature_grads: Tensor
    output_grads: Tensor
    scales: Tensor

    def mask_grads(self, width: int) -> Tensor:
        """For units that are runs of `width` features."""
        return (self.features * self.feature_grads).unflatten(1, (-1, width)).sum(2, dtype=torch.float32)


@torch.no_grad()
def walk_back(
    model: StreamedModel,
    calibration: Calibration,
    spill: Path,
    tasks: Pass,
    at_reader: Callable[[int, Tensor, Tensor], None] | None = None,
    at_input: Callable[[int, Tensor], None] | None = None,
) -> Iterator[tuple[Sublayer, Iterator[Trace]]]:
    """The sublayers from last to first, each with a trace for every part.

    Their inputs wait on a GPU while it has room, and else in the folder `spill`.
    Reading a sublayer's traces is what carries the gradient through it, so all must be read, in order.
    `at_reader` is shown a part's number, the stream and its gradient wherever a norm reads it, and `at_input` the
    number and the gradient at which the walk ends.
    """
    with files.scratch(spill):
        hidden, contexts = model.enter(calibration.parts)
        room = spare_bytes(calibration.world.device) // sum(part.nbytes for part in hidden)
        held: dict[str, list[Tensor]] = {}
        with calibration.world.agreeing():
            for sublayer in model.sublayers(tasks.forward):
                if len(held) < room:
                    held[sublayer.name] = hidden
                else:
                    _spill(spill / sublayer.name, hidden)
                hidden = list(map(sublayer, hidden, contexts))
        grads: list[Tensor] = []
        for final, part, draws in zip(tasks.head.over(hidden), calibration.parts, calibration.draws, strict=True):
            with torch.enable_grad():
                head = model.head(final.requires_grad_(), part)
            grads += torch.autograd.grad(head.hidden, final, _sampled_gradient(head, draws[part.scored]))
            if at_reader:
                at_reader(len(grads) - 1, final.detach(), grads[-1])
        for sublayer in model.sublayers(tasks.backward, reverse=True):
            if not sublayer.is_empty:
                hidden = held.pop(sublayer.name, []) or _read_back(spill / sublayer.name, calibration.world.device)
                watchers = (at_reader and partial(at_reader, at) for at in range(len(grads)))
                yield sublayer, map(partial(_trace, sublayer), hidden, grads, contexts, calibration.real, watchers)
        for at, grad in enumerate(grads if at_input else ()):
            at_input(at, grad)  # type: ignore[misc]


def _spill(path: Path, parts: list[Tensor]) -> None:
    named = {str(at): part for at, part in enumerate(parts)}
    write_files({path: named}, named.items())


def _read_back(path: Path, device: torch.device) -> list[Tensor]:
    """As copies, since NFS cannot remove a file that is still mapped."""
    with blaming(f"Cannot read {path}"):
        stored = load_file(path)
    return [stored[str(at)].to(device, copy=True) for at in range(len(stored))]


def _sampled_gradient(head: Head, draws: Tensor) -> Tensor:
    """The gradient of the loss by the hidden states."""
    size, grads = chunk_tokens(len(head.weight), draws.device), []
    for hidden, uniforms in zip(head.hidden.split(size), draws.split(size), strict=True):
        logits = head.capped(hidden @ head.weight.T)
        probabilities = logits.softmax(-1)
        labels = draw(probabilities, uniforms)
        probabilities[torch.arange(len(labels), device=labels.device), labels] -= 1
        grads.append(head.before_cap(probabilities, logits) @ head.weight)
    return torch.cat(grads)


@torch.no_grad()
def _trace(sublayer: Sublayer, hidden: Tensor, grad: Tensor, context: Context, real: Tensor, watcher: Any) -> Trace:
    """Also carries `grad` back through the sublayer, in place."""
    with torch.enable_grad():
        features = sublayer.features(hidden.requires_grad_(), context)
    output_grads = grad.clone()
    if sublayer.post_norm:
        output = sublayer.output(features).requires_grad_()
        with torch.enable_grad():
            (output_grads,) = torch.autograd.grad(sublayer.finish(output), output, grad)
    feature_grads = output_grads @ sublayer.output.weight
    (sent_back,) = torch.autograd.grad(features, hidden, feature_grads)
    grad += sent_back
    if watcher:
        watcher(hidden.detach(), sent_back)
    rows = (tensor.flatten(0, -2) for tensor in (features, feature_grads, output_grads, token_scales(hidden, real)))
    return Trace(*(tensor.detach() for tensor in rows))
