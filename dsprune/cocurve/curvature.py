"""What each unit is worth, from one backward pass with labels sampled from the model itself.

At each position, activation × gradient is the derivative of the loss by a unit's mask. Its mean square is the
diagonal of the masks' Fisher matrix, less the terms between positions. The edges within a sublayer come from the
Gram matrices of its features and of its output's gradient.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from dsprune.cocurve.calibration import Calibration, token_scales
from dsprune.cocurve.least_squares import damping_for, removal_costs
from dsprune.cocurve.streaming import Context, StreamedModel, Sublayer
from dsprune.distill.loss import Head, chunk_tokens
from dsprune.errors import UserError
from dsprune.models.families import Space
from dsprune.parallel.world import World
from dsprune.units.layout import Units


@torch.no_grad()
def measure(model: StreamedModel, calibration: Calibration, world: World) -> tuple[Tensor, Tensor]:
    """For each unit, the KL that its removal adds: alone and as it is, and after cheaper ones with a refit."""
    hidden, contexts = model.enter(calibration.parts)
    inputs = []
    for sublayer in model.sublayers():
        inputs.append([part.cpu() for part in hidden])
        hidden = list(map(sublayer, hidden, contexts))
    grads: list[Tensor] = []
    for final, part, draws in zip(hidden, calibration.parts, calibration.draws, strict=True):
        with torch.enable_grad():
            head = model.head(final.requires_grad_(), part)
        grads += torch.autograd.grad(head.hidden, final, _sampled_gradient(head, draws[part.scored]))
    if world.total(not all(grad.isfinite().all() for grad in grads))[0]:
        raise UserError("The model's predictions are not finite. Check its weights.")

    units = Units(model.source.architecture)
    results = torch.zeros(2, units.count, device=world.device)
    numbers = units.split(torch.arange(units.count, device=world.device))
    waiting: list[tuple[Tensor, Callable[[], Tensor]]] = []
    for sublayer in model.sublayers(reverse=True):
        hidden = [part.to(world.device) for part in inputs.pop()]
        own = (
            numbers[sublayer.layer].channels if sublayer.space is Space.FFN else numbers[sublayer.layer].heads.flatten()
        )
        owner = sublayer.layer % world.size
        if not sublayer.is_empty:
            sums = _backward(sublayer, len(own), hidden, grads, contexts, calibration.real)
            for total in sums:
                dist.reduce(total, owner)
            if owner == world.rank:
                waiting.append((own, partial(_costs, sublayer.output.weight.float(), calibration.tokens, *sums)))
        if owner == 0 and sublayer.space is Space.QUERY:  # each rank now has one layer to work on
            while waiting:
                own, costs = waiting.pop()
                results[:, own] = costs()
    dist.all_reduce(results)
    alone, refitted = results.cpu() / (2 * world.total(sum(len(part.scored) for part in calibration.parts))[0])
    return alone, refitted


def _sampled_gradient(head: Head, draws: Tensor) -> Tensor:
    """The gradient by the hidden states of the loss on one label a position, drawn from the model's own prediction."""
    size, grads = chunk_tokens(len(head.weight), draws.device), []
    for hidden, draw in zip(head.hidden.split(size), draws.split(size), strict=True):
        probabilities = (hidden @ head.weight.T).softmax(-1, dtype=torch.float32)
        labels = torch.searchsorted(probabilities.cumsum(-1), draw[:, None])[:, 0].clamp(max=len(head.weight) - 1)
        probabilities[torch.arange(len(labels), device=labels.device), labels] -= 1
        grads.append(probabilities.to(hidden.dtype) @ head.weight)
    return torch.cat(grads)


def _backward(
    sublayer: Sublayer,
    count: int,
    inputs: list[Tensor],
    grads: list[Tensor],
    contexts: list[Context],
    real: list[Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    """Carry `grads` back through the sublayer, and return its saliencies and the two Gram matrices."""
    weight = sublayer.output.weight
    saliency = weight.new_zeros(count, dtype=torch.float32)
    output_gram, feature_gram = (saliency.new_zeros(size, size) for size in weight.shape)
    for index, (hidden, context, mask) in enumerate(zip(inputs, contexts, real, strict=True)):
        with torch.enable_grad():
            features = sublayer.features(hidden.requires_grad_(), context)
        feature_grad = grads[index] @ weight
        scales = token_scales(hidden, mask)
        scaled, output_grad = features.flatten(0, 1) * scales, grads[index].flatten(0, 1) / scales.clamp(min=1e-12)
        saliency += (features.float() * feature_grad).view(len(mask), count, -1).sum(2).square().sum(0)
        feature_gram.addmm_(scaled.T, scaled)
        output_gram.addmm_(output_grad.T, output_grad)
        grads[index] = grads[index] + torch.autograd.grad(features, hidden, feature_grad)[0]
    return saliency, feature_gram, output_gram


def _costs(weight: Tensor, tokens: int, saliency: Tensor, feature_gram: Tensor, output_gram: Tensor) -> Tensor:
    output_gram.diagonal().add_(1e-3 * output_gram.diagonal().mean() + 1e-30)
    as_the_loss_sees_it = torch.linalg.cholesky(output_gram.double()).float().T @ weight
    damping = damping_for(len(feature_gram), 4 * tokens)  # the refit itself sees several times these tokens
    return torch.stack([saliency, removal_costs(feature_gram, as_the_loss_sees_it, saliency, damping)])
