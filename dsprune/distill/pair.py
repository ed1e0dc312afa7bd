"""Student and teacher as one module, whose forward pass ends in the loss."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsprune.data import Batch
from dsprune.distill.loss import Head, Likeliest, Loss, Vocabulary, compare, likeliest
from dsprune.models.families import FAMILIES
from dsprune.models.tower import Images, Tower, see


class MicroBatch(NamedTuple):
    input_ids: Tensor
    position_ids: Tensor
    scored: Tensor  # flat indices of the positions that count
    labels: Tensor  # of those positions
    images: Images | None = None
    # Given a function that runs the teacher for its k likeliest tokens, it returns those, from there or from a cache.
    recall: Callable[[Callable[[int], Likeliest]], Likeliest] | None = None


def micro_batches(batch: Batch, rows: slice, size: int, count: int, device: torch.device) -> Iterator[MicroBatch]:
    """Exactly `count` parts of `size` rows, filled up with unscored rows, so that all ranks run the same passes."""
    input_ids, position_ids, loss_mask, labels, image_mask = (
        nn.functional.pad(tensor[rows], (0, 0, 0, size * count - len(tensor[rows]))).unflatten(0, (count, size))
        for tensor in (batch.input_ids, batch.position_ids, batch.loss_mask, batch.labels, batch.image_mask)
    )
    position_ids.flatten(0, 1)[len(batch.lengths[rows]) :] = torch.arange(position_ids.shape[-1])
    for at, mask in enumerate(loss_mask):
        scored, places = (each.flatten().nonzero().flatten() for each in (mask, image_mask[at]))
        tensors = input_ids[at], position_ids[at], scored, labels[at][mask], places
        ids, positions, scored, targets, places = (tensor.to(device, non_blocking=True) for tensor in tensors)
        pictures = [picture for row in batch.pictures[rows][at * size : (at + 1) * size] for picture in row]
        yield MicroBatch(ids, positions, scored, targets, Images(pictures, places) if pictures else None)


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
        self,
        student: Any,
        teacher: Any,
        towers: Sequence[Tower | None] = (None, None),
        loss: Loss | None = None,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        super().__init__()
        self.student, self.teacher, self.towers = student, teacher.requires_grad_(False), towers
        self.loss, self.vocabulary = loss or Loss(), vocabulary or Vocabulary()

    def forward(self, part: MicroBatch) -> Tensor:
        """The summed loss, or with gradients off the sums that make a `Quality`."""
        if torch.is_grad_enabled() and not self.loss.needs_teacher:
            return self.loss(self._head(self.student, part, *see(part.images, self.towers[0])), None, part.labels)
        features = see(part.images, *self.towers)
        run_teacher = torch.no_grad()(lambda: self._head(self.teacher, part, features[1]))
        rows = min(len(model.get_output_embeddings().weight) for model in (self.student, self.teacher))
        teacher: Any = (
            part.recall(lambda count: likeliest(run_teacher(), count, rows)) if part.recall else run_teacher()
        )
        student = self._head(self.student, part, features[0])
        return (self.loss if torch.is_grad_enabled() else compare)(student, teacher, part.labels)

    def _head(self, model: Any, part: MicroBatch, features: Tensor | None) -> Head:
        return head_of(model, decode(model, part, features), part, self.vocabulary)


def decode(model: Any, part: MicroBatch, features: Tensor | None) -> Tensor:
    """The decoder's output, with `features` in the places of the image tokens."""
    family, positions = FAMILIES[model.config.model_type], part.position_ids
    decoder = model.get_submodule(family.decoder)
    embedded = decoder.get_input_embeddings()(part.input_ids)
    if part.images and features is not None:
        embedded = embedded.flatten(0, 1).index_copy(0, part.images.places, features).view_as(embedded)
    if family.vision and family.vision.spatial_positions:
        spatial = part.images.spatial_positions(positions) if part.images else positions.expand(3, -1, -1)
        positions = torch.cat([positions[None], spatial])
    # With no cache and no mask, transformers keeps apart the sequences whose positions restart.
    return decoder(inputs_embeds=embedded, position_ids=positions, use_cache=False).last_hidden_state


def head_of(model: Any, normed: Tensor, part: MicroBatch, vocabulary: Vocabulary | None = None) -> Head:
    hidden, cap = (
        normed.flatten(0, 1).index_select(0, part.scored),
        getattr(model.config, "final_logit_softcapping", None),
    )
    return Head(hidden, model.get_output_embeddings().weight, vocabulary or Vocabulary(), cap)
