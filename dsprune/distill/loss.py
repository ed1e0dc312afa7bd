"""KL(teacher ‖ student) over the whole vocabulary, and any share of cross-entropy, fused with the output heads.

Logits exist for one chunk of tokens at a time. The gradient with respect to them is known in closed form, so it is
carried to the hidden states and the head while the chunk is at hand, and nothing is recomputed.

Under tensor parallelism a rank has some rows of the vocabulary. Only the softmax's normalizers are exchanged, and each
result is the rank's term of a sum over its team.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsprune.parallel.hardware import CHUNK_LOGITS
from dsprune.parallel.team import ALONE, Team

Divergence = Callable[..., tuple[Tensor, Tensor]]


class Vocabulary(NamedTuple):
    """How the rows are divided."""

    team: Team = ALONE
    first: int = 0  # this rank's
    most: int = 0  # on any rank, so that all take the same chunks

    def normalizers(self, *logits: Tensor) -> Tensor | None:
        """The log-sum-exp over all ranks' rows, for each set of logits and each token."""
        if self.team.size == 1:
            return None
        own = torch.stack([each.float().logsumexp(-1, keepdim=True) for each in logits])
        return self.team.stacked(own).logsumexp(0)

    def own(self, labels: Tensor, rows: int) -> Tensor:
        """Labels as numbers of this rank's rows, and -100 for those of other ranks."""
        own = labels - self.first
        return own.where((own >= 0) & (own < rows), -100)

    def likeliest(self, log_probabilities: Tensor) -> Tensor:
        values, tokens = log_probabilities.max(-1)
        if self.team.size == 1:
            return tokens
        return self.team.stacked(tokens + self.first).gather(0, self.team.stacked(values).argmax(0, keepdim=True))[0]


class Head(NamedTuple):
    """What a model's logits are made of: `hidden @ weight.T`, squeezed to within any `cap`."""

    hidden: Tensor  # tokens × width
    weight: Tensor  # vocabulary × width
    vocabulary: Vocabulary = Vocabulary()
    cap: float | None = None

    def capped(self, logits: Tensor) -> Tensor:
        return torch.tanh(logits / self.cap) * self.cap if self.cap else logits

    def before_cap(self, grad: Tensor, capped: Tensor) -> Tensor:
        """Carry a gradient back through `capped`."""
        return grad * (1 - (capped / self.cap).square()) if self.cap else grad


def divergence(student: Tensor, teacher: Tensor, normalizers: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The KL summed over tokens, and its gradient with respect to the student's logits."""
    log_q, log_p = _log_probabilities(student, teacher, normalizers)
    p = log_p.exp()
    return (p * (log_p - log_q)).sum(-1).sum(), (log_q.exp() - p).to(student.dtype)


def cross_entropy(logits: Tensor, normalizers: Tensor | None, own: Tensor, labelled: Tensor) -> tuple[Tensor, Tensor]:
    """Summed over the `labelled` tokens, and its gradient. `own` are the labels as `Vocabulary.own` gives them."""
    log_q = logits.float().log_softmax(-1) if normalizers is None else logits - normalizers[0]
    chosen = own[:, None] == torch.arange(logits.shape[1], device=logits.device)
    return -log_q.where(chosen, 0).sum(), (log_q.exp() * labelled[:, None] - chosen.float()).to(logits.dtype)


@dataclass(frozen=True)
class Loss:
    """The kernels may be compiled."""

    cross_entropy_share: float = 0.0
    kl_kernel: Divergence = divergence
    cross_entropy_kernel: Divergence = cross_entropy

    @property
    def needs_teacher(self) -> bool:
        return self.cross_entropy_share < 1

    def __call__(self, student: Head, teacher: Head | None, labels: Tensor | None = None) -> Tensor:
        """Summed over tokens, and differentiable for the student."""
        return _Fused.apply(student.hidden, student.weight, student, teacher, labels, self)

    def of_chunk(self, vocabulary: Vocabulary, labels: Any, *logits: Tensor) -> tuple[Tensor, Tensor]:
        normalizers, share = vocabulary.normalizers(*logits), self.cross_entropy_share
        if not share:
            return self.kl_kernel(*logits, normalizers)
        own = vocabulary.own(labels, logits[0].shape[1])
        loss, grad = self.cross_entropy_kernel(logits[0], normalizers, own, labels >= 0)
        if not self.needs_teacher:
            return loss, grad
        kl, kl_grad = self.kl_kernel(*logits, normalizers)
        return kl.lerp(loss, share), kl_grad.lerp_(grad, share)


@torch.no_grad()
def compare(student: Head, teacher: Head, labels: Tensor) -> Tensor:
    """Sums over tokens of: KL, top-1 agreement, the student's and the teacher's loss on labels, tokens, labels."""
    sums = torch.zeros(6, dtype=torch.float64, device=labels.device)
    vocabulary = student.vocabulary
    counted = vocabulary.team.rank == 0
    for rows, (ours, theirs) in _chunks(student, teacher):
        log_q, log_p = _log_probabilities(ours, theirs, vocabulary.normalizers(ours, theirs))
        own = vocabulary.own(labels[rows], log_q.shape[1])
        sums += torch.stack(
            [
                (log_p.exp() * (log_p - log_q)).sum(),
                counted * (vocabulary.likeliest(log_q) == vocabulary.likeliest(log_p)).sum(),
                *(torch.nn.functional.nll_loss(each, own, reduction="sum") for each in (log_q, log_p)),
                log_q.new_tensor(counted * len(log_q)),
                counted * (labels[rows] >= 0).sum(),
            ]
        )
    return sums


def chunk_tokens(vocabulary: int, device: torch.device) -> int:
    """A power of two, so that it divides the usual micro-batches."""
    return 1 << max(1, CHUNK_LOGITS[device.type] // vocabulary).bit_length() - 1


def _log_probabilities(student: Tensor, teacher: Tensor, normalizers: Tensor | None) -> tuple[Tensor, Tensor]:
    if normalizers is None:
        return student.float().log_softmax(-1), teacher.float().log_softmax(-1)
    return student - normalizers[0], teacher - normalizers[1]


def _chunks(student: Head, teacher: Head | None) -> Iterator[tuple[slice, list[Tensor]]]:
    # Models with one tokenizer can differ in rows of padding, which stand for no token.
    heads = [student, teacher] if teacher else [student]
    vocabulary = min(len(head.weight) for head in heads)
    size = chunk_tokens(student.vocabulary.most or vocabulary, student.hidden.device)
    for start in range(0, len(student.hidden), size):
        rows = slice(start, start + size)
        yield rows, [head.capped(head.hidden[rows] @ head.weight[:vocabulary].T) for head in heads]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, student: Head, teacher: Head | None, labels: Any, kind: Loss
    ) -> Tensor:
        loss = hidden.new_zeros((), dtype=torch.float32)
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for rows, logits in _chunks(student, teacher):
            part, logit_grad = kind.of_chunk(student.vocabulary, None if labels is None else labels[rows], *logits)
            logit_grad = student.before_cap(logit_grad, logits[0])
            loss += part
            vocabulary = logit_grad.shape[1]
            torch.mm(logit_grad, weight[:vocabulary], out=hidden_grad[rows])
            if weight_grad is not None:
                weight_grad[:vocabulary] += logit_grad.T @ hidden[rows]
        ctx.save_for_backward(hidden_grad, None if weight_grad is None else weight_grad.to(weight.dtype))
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if grad is None else grad * scale for grad in ctx.saved_tensors), None, None, None, None
