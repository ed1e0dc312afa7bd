"""KL(teacher ‖ student) over the whole vocabulary, fused with the output heads.

Logits exist for one chunk of tokens at a time. The gradient with respect to them is known in closed form, so it is
carried to the hidden states and the head while the chunk is at hand, and nothing is recomputed.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

_CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**28}

Divergence = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class Head(NamedTuple):
    """What a model's logits are made of: `hidden @ weight.T`."""

    hidden: Tensor  # tokens × width
    weight: Tensor  # vocabulary × width


def divergence(student: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    """The KL summed over tokens, and its gradient with respect to the student's logits."""
    log_q, log_p = student.float().log_softmax(-1), teacher.float().log_softmax(-1)
    p = log_p.exp()
    return (p * (log_p - log_q)).sum(-1).sum(), (log_q.exp() - p).to(student.dtype)


def fused_kl(student: Head, teacher: Head, kernel: Divergence = divergence) -> Tensor:
    """The KL summed over tokens, differentiable for the student. `kernel` may be a compiled `divergence`."""
    return _FusedKL.apply(student.hidden, student.weight, teacher, kernel)


@torch.no_grad()
def compare(student: Head, teacher: Head, labels: Tensor) -> Tensor:
    """Sums over tokens of: KL, top-1 agreement, the student's and the teacher's loss on labels, tokens, labels."""
    sums = torch.zeros(6, dtype=torch.float64, device=labels.device)
    for rows, *logits in _chunks(student, teacher):
        log_q, log_p = (chunk.float().log_softmax(-1) for chunk in logits)
        sums += torch.stack(
            [
                (log_p.exp() * (log_p - log_q)).sum(),
                (log_q.argmax(-1) == log_p.argmax(-1)).sum(),
                *(torch.nn.functional.nll_loss(each, labels[rows], reduction="sum") for each in (log_q, log_p)),
                log_q.new_tensor(len(log_q)),
                (labels[rows] >= 0).sum(),
            ]
        )
    return sums


def chunk_tokens(vocabulary: int, device: torch.device) -> int:
    """A power of two, so that it divides the usual micro-batches."""
    return 1 << max(1, _CHUNK_LOGITS[device.type] // vocabulary).bit_length() - 1


def _chunks(student: Head, teacher: Head) -> Iterator[tuple[slice, Tensor, Tensor]]:
    # Models with one tokenizer can differ in rows of padding, which stand for no token.
    vocabulary = min(len(student.weight), len(teacher.weight))
    size = chunk_tokens(vocabulary, student.hidden.device)
    for start in range(0, len(student.hidden), size):
        rows = slice(start, start + size)
        yield rows, *(head.hidden[rows] @ head.weight[:vocabulary].T for head in (student, teacher))  # type: ignore[misc]


class _FusedKL(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, teacher: Head, kernel: Divergence) -> Tensor:
        loss = hidden.new_zeros((), dtype=torch.float32)
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for rows, student_logits, teacher_logits in _chunks(Head(hidden, weight), teacher):
            part, logit_grad = kernel(student_logits, teacher_logits)
            loss += part
            vocabulary = logit_grad.shape[1]
            torch.mm(logit_grad, weight[:vocabulary], out=hidden_grad[rows])
            if weight_grad is not None:
                weight_grad[:vocabulary] += logit_grad.T @ hidden[rows]
        ctx.save_for_backward(hidden_grad, None if weight_grad is None else weight_grad.to(weight.dtype))
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if grad is None else grad * scale for grad in ctx.saved_tensors), None, None
