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

_LEAST_REST = 1e-6  # below it, one minus a sum of probabilities is rounding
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


class Likeliest(NamedTuple):
    """A teacher's predictions, cut short."""

    tokens: Tensor  # positions × k
    log_probabilities: Tensor  # positions × (k + 1). The last is that of all other tokens together

    def rows(self, rows: slice) -> "Likeliest":
        return Likeliest(self.tokens[rows], self.log_probabilities[rows])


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


def rescaled_softmax(logits: Tensor, normalizers: Tensor, scales: Tensor) -> Tensor:
    return ((logits - normalizers).exp() * scales).to(logits.dtype)


@dataclass(frozen=True)
class Loss:
    """The kernels may be compiled."""

    cross_entropy_share: float = 0.0
    kl_kernel: Divergence = divergence
    cross_entropy_kernel: Divergence = cross_entropy
    softmax_kernel: Callable[..., Tensor] = rescaled_softmax

    @property
    def needs_teacher(self) -> bool:
        return self.cross_entropy_share < 1

    def __call__(self, student: Head, teacher: Head | Likeliest | None, labels: Tensor | None = None) -> Tensor:
        """Summed over tokens, and differentiable for the student."""
        return _Fused.apply(student.hidden, student.weight, student, teacher, labels, self)

    def of_chunk(
        self, vocabulary: Vocabulary, labels: Any, likeliest: Likeliest | None, *logits: Tensor
    ) -> tuple[Tensor, Tensor]:
        normalizers, share = vocabulary.normalizers(*logits), self.cross_entropy_share
        if self.needs_teacher:
            if likeliest is None:
                kl, kl_grad = self.kl_kernel(*logits, normalizers)
            else:
                kl, kl_grad = self._coarse_kl(logits[0], normalizers, likeliest, vocabulary)
            if not share:
                return kl, kl_grad
        own = vocabulary.own(labels, logits[0].shape[1])
        loss, grad = self.cross_entropy_kernel(logits[0], normalizers, own, labels >= 0)
        return (kl.lerp(loss, share), kl_grad.lerp_(grad, share)) if self.needs_teacher else (loss, grad)

    def _coarse_kl(
        self, logits: Tensor, normalizers: Tensor | None, teacher: Likeliest, vocabulary: Vocabulary
    ) -> tuple[Tensor, Tensor]:
        """With all but the teacher's likeliest tokens as one outcome, inside which the student keeps its own odds."""
        normalizer = _log_sum_exp(logits) if normalizers is None else normalizers[0]
        own = vocabulary.own(teacher.tokens.long(), logits.shape[1])
        places, here = own.clamp(min=0), own >= 0
        log_q = _with_rest(vocabulary.team.add_up((logits.gather(1, places) - normalizer).where(here, 0)))
        log_p = teacher.log_probabilities.float().log_softmax(-1)
        p, q = log_p.exp(), log_q.exp()
        grad = self.softmax_kernel(logits, normalizer, 1 - p[:, -1:] / q[:, -1:])
        # Other ranks' tokens all stand in our first column, and must write there what belongs there.
        values = (q - p)[:, :-1].to(grad.dtype)
        first = torch.where(
            (own == 0).any(1, keepdim=True), values.where(own == 0, 0).sum(1, keepdim=True), grad[:, :1]
        )
        return (p * (log_p - log_q)).sum() / vocabulary.team.size, grad.scatter_(1, places, values.where(here, first))


@torch.no_grad()
def likeliest(teacher: Head, count: int, rows: int) -> Likeliest:
    """Among the first `rows` of this rank's vocabulary, rounded as they are stored."""
    vocabulary, team, found = teacher.vocabulary, teacher.vocabulary.team, []
    for _, (logits,) in _chunks(teacher._replace(weight=teacher.weight[:rows]), None):
        normalizers = vocabulary.normalizers(logits)
        values, tokens = logits.topk(count)
        values = values - (_log_sum_exp(logits) if normalizers is None else normalizers[0])
        if team.size > 1:
            values, tokens = (
                team.stacked(each).movedim(0, 1).flatten(1) for each in (values, tokens + vocabulary.first)
            )
            values, best = values.topk(count)
            tokens = tokens.gather(1, best)
        found.append((tokens.int(), _with_rest(values).half()))
    if not found:
        return Likeliest(teacher.hidden.new_zeros(0, count).int(), teacher.hidden.new_zeros(0, count + 1).half())
    return Likeliest(*map(torch.cat, zip(*found, strict=True)))


def _log_sum_exp(logits: Tensor) -> Tensor:
    return logits[:, :1] - logits.log_softmax(-1, dtype=torch.float32)[:, :1]  # one pass, where logsumexp takes four


def _with_rest(log_probabilities: Tensor) -> Tensor:
    rest = (1 - log_probabilities.exp().sum(-1, keepdim=True)).clamp(min=_LEAST_REST)
    return torch.cat([log_probabilities, rest.log()], -1)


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
        ctx: Any, hidden: Tensor, weight: Tensor, student: Head, teacher: Any, labels: Any, kind: Loss
    ) -> Tensor:
        loss = hidden.new_zeros((), dtype=torch.float32)
        hidden_grad = torch.empty_like(hidden)
        weight_grad = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        short = isinstance(teacher, Likeliest)
        for rows, logits in _chunks(student, None if short else teacher):
            given = None if labels is None else labels[rows], teacher.rows(rows) if short else None
            part, logit_grad = kind.of_chunk(student.vocabulary, *given, *logits)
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
