"""The linear algebra of removing inputs from a projection and refitting it. It knows nothing of models or ranks."""

import torch
from torch import Tensor

_ROUNDS = 96
_ATTEMPTS = 10


def damping_for(features: int, tokens: int, strength: float) -> float:
    """As a share of each feature's energy."""
    return max(strength * features / tokens, 0.01)


def _normalized(gram: Tensor, damping: float) -> tuple[Tensor, Tensor]:
    """The damped Gram matrix of the features at unit scale, and their scales. Dead and duplicate ones are harmless."""
    energy = gram.diagonal()
    scale = energy.clamp(min=max(1e-8 * energy.mean().item(), 1e-30)).sqrt()
    matrix = gram / scale / scale[:, None]
    matrix.diagonal().fill_(1 + damping)
    return matrix, scale


def factored(gram: Tensor) -> Tensor:
    """The Cholesky factor. A Gram matrix summed in bfloat16 can be slightly indefinite, and is then damped further."""
    for attempt in range(_ATTEMPTS):
        factor, failed = torch.linalg.cholesky_ex(gram)
        if not failed:
            return factor
        gram = gram + (0.01 * 2**attempt * gram.diagonal()).diag()
    return torch.linalg.cholesky(gram)


def ridge(gram: Tensor, cross: Tensor, damping: float) -> Tensor:
    """The outputs × features matrix that best predicts targets, from featuresᵀ·features and featuresᵀ·targets."""
    matrix, scale = _normalized(gram, damping)
    return (torch.cholesky_solve(cross / scale[:, None], factored(matrix)) / scale[:, None]).T


def removal_costs(gram: Tensor, weight: Tensor, saliency: Tensor, damping: float) -> Tensor:
    """What each unit costs to remove once cheaper ones are gone, if the columns that remain are refitted.

    A unit is an equal run of `weight`'s columns, and `saliency` is its cost alone and with no refit. Units are
    eliminated cheapest first, so of two that back each other up, the second bears the cost of both.
    """
    return _eliminate(gram, weight, saliency, damping)[0]


def elimination_order(gram: Tensor, weight: Tensor, damping: float) -> Tensor:
    """The columns in the order in which iterative OBS removes them."""
    return _eliminate(gram, weight, gram.diagonal() * weight.square().sum(0), damping)[1]


def _eliminate(gram: Tensor, weight: Tensor, saliency: Tensor, damping: float) -> tuple[Tensor, Tensor]:
    count = len(saliency)
    width = len(gram) // count
    matrix, scale = _normalized(gram, damping)
    weight = weight * scale
    inverse = torch.cholesky_inverse(factored(matrix))

    def own_blocks(square: Tensor) -> Tensor:
        return square.unflatten(0, (count, width)).unflatten(2, (count, width)).diagonal(0, 0, 2).permute(2, 0, 1)

    def weight_blocks() -> Tensor:
        if width == 1:
            return weight.square().sum(0).view(-1, 1, 1)
        columns = weight.T.unflatten(0, (count, width))
        return columns @ columns.mT

    # The error in the output only says what share of a unit's measured saliency survives a refit.
    exchange = saliency / (weight_blocks() * own_blocks(matrix)).sum((1, 2)).clamp(min=1e-30)
    costs, left, gone = torch.zeros_like(saliency), torch.arange(count, device=gram.device), []
    while len(left):
        errors = torch.linalg.solve(own_blocks(inverse)[left], weight_blocks()[left]).diagonal(0, 1, 2).sum(1)
        order = left[(errors * exchange[left]).argsort(stable=True)]
        going, left = order[: -(-count // _ROUNDS)], order[-(-count // _ROUNDS) :]
        columns = (going[:, None] * width + torch.arange(width, device=gram.device)).flatten()
        factor = torch.linalg.cholesky(inverse[columns][:, columns])
        lost, spread = (
            torch.linalg.solve_triangular(factor, m, upper=False) for m in (weight[:, columns].T, inverse[columns])
        )
        costs[going] = lost.square().reshape(len(going), -1).sum(1) * exchange[going]
        weight.addmm_(lost.T, spread, alpha=-1)
        inverse.addmm_(spread.T, spread, alpha=-1)
        gone.append(going)
    return costs, torch.cat(gone)
