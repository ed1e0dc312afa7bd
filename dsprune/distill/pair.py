"""Student and teacher as one module, whose forward pass ends in the loss."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsprune.data import Batch
from dsprune.distill.loss import Divergence, Head, Vocabulary, compare, divergence, fused_kl


class MicroBatch(NamedTuple):
    input_ids: Tensor
    position_ids: Tensor
    scored: Tensor  # flat indices of the positions that count
    labels: Tensor  # of those positions


def micro_batches(batch: Batch, rows: slice, size: int, count: int, device: torch.device) -> Iterator[MicroBatch]:
    """Exactly `count` parts of `size` rows, filled up with unscored rows, so that all ranks run the same passes."""
    input_ids, position_ids, loss_mask, labels = (
        nn.functional.pad(tensor[rows], (0, 0, 0, size * count - len(tensor[rows]))).unflatten(0, (count, size))
        for tensor in (batch.input_ids, batch.position_ids, batch.loss_mask, batch.labels)
    )
    position_ids.flatten(0, 1)[len(batch.lengths[rows]) :] = torch.arange(position_ids.shape[-1])
    for ids, positions, mask, targets in zip(input_ids, position_ids, loss_mask, labels, strict=True):
        tensors = ids, positions, mask.flatten().nonzero().flatten(), targets[mask]
        yield MicroBatch(*(tensor.to(device, non_blocking=True) for tensor in tensors))


@dataclass(frozen=True)
class Quality:
    kl: float
    top1_agreement: float
    perplexity: float
    teacher_perplexity: float
    scored_tokens: int

    @classmethod
    def of(cls, sums: Sequence[float]) -> "Quality":
        kl, agreed, student_loss, teacher_loss, tokens, labels = sums
        student, teacher = (math.exp(min(loss / labels, 700)) for loss in (student_loss, teacher_loss))
        return cls(kl / tokens, agreed / tokens, student, teacher, round(tokens))


class Pair(nn.Module):
    def __init__(
        self, student: Any, teacher: Any, kernel: Divergence = divergence, vocabulary: Vocabulary | None = None
    ) -> None:
        super().__init__()
        self.student, self.teacher, self.kernel = student, teacher.requires_grad_(False), kernel
        self.vocabulary = vocabulary or Vocabulary()

    def forward(self, part: MicroBatch) -> Tensor:
        """The summed KL, or with gradients off the sums that make a `Quality`."""
        with torch.no_grad():
            teacher = _head(self.teacher, part, self.vocabulary)
        student = _head(self.student, part, self.vocabulary)
        if torch.is_grad_enabled():
            return fused_kl(student, teacher, self.kernel)
        return compare(student, teacher, part.labels)


def _head(model: Any, part: MicroBatch, vocabulary: Vocabulary) -> Head:
    # With no cache and no mask, transformers keeps apart the sequences whose positions restart.
    output = model.base_model(input_ids=part.input_ids, position_ids=part.position_ids, use_cache=False)
    hidden = output.last_hidden_state.flatten(0, 1).index_select(0, part.scored)
    return Head(hidden, model.get_output_embeddings().weight, vocabulary)
