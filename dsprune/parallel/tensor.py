"""A model as one tensor-parallel rank holds it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dsprune.models.families import Space
from dsprune.models.source import ModelSource
from dsprune.parallel.split import Split
from dsprune.parallel.team import Team


@dataclass(frozen=True)
class ModelShare(ModelSource):
    """`architecture` is the whole model's, and `weights` are this rank's. In a team of one, it is the stock model."""

    split: Split
    team: Team
    seq_len: int | None  # set for sequence parallelism

    @classmethod
    def of(
        cls, whole: ModelSource, team: Team, vocabulary: int | None = None, seq_len: int | None = None
    ) -> "ModelShare":
        split = Split(whole.architecture, team.size, vocabulary)
        weights = split.share(whole.weights, team.rank)
        return cls(whole.architecture, weights, whole.folder, split, team, seq_len if team.size > 1 else None)

    def skeleton(self) -> Any:
        model = super().skeleton()
        if self.team.size > 1:
            from dsprune.parallel.megatron_layers import parallelize  # seconds to import

            parallelize(model, self.split, self.team, self.seq_len)
        return model

    def columns(self, layer: int, space: Space) -> slice:
        """This rank's inputs of an output projection."""
        return self.split.columns(layer, space, self.team.rank)

    def gradient_copies(self, name: str) -> int:
        """Of a parameter that all ranks hold: 1 if each applies it to other heads or tokens, else their number."""
        family = self.architecture.family
        by_tokens = self.seq_len and name not in family.tables
        return 1 if by_tokens or family.parse(name)[1] in family.head_norms else self.team.size

    def joined(self, name: str, share: Tensor) -> Tensor:
        """The whole parameter, from the shares of the team."""
        division = self.split.divisions.get(name)
        return self.team.joined(share, division.axis, division.bounds) if division else share
