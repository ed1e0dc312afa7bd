"""Comparing streamed models, which need not fit on a device."""

from collections.abc import Sequence

import torch

from dsprune.cocurve.calibration import Calibration
from dsprune.cocurve.costs import Pass
from dsprune.cocurve.streaming import StreamedModel
from dsprune.console import UNWATCHED, Task
from dsprune.distill.loss import Head, compare
from dsprune.distill.pair import Quality


class Judge:
    """Scores models against one teacher on some sets of rows, in one pass over each model."""

    def __init__(self, teacher: StreamedModel, sets: Sequence[Calibration], task: Task) -> None:
        self._world = sets[0].world
        self._parts = [part for rows in sets for part in rows.parts]
        self._counts = [len(rows.parts) for rows in sets]
        self._expected: list[Head] = teacher.heads(self._parts, task)

    def __call__(self, model: StreamedModel, tasks: Pass) -> list[Quality]:
        return self.score(model.heads(self._parts, tasks.forward), tasks.head)

    def score(self, heads: Sequence[Head], task: Task = UNWATCHED) -> list[Quality]:
        sums = map(compare, task.over(heads), self._expected, (part.labels for part in self._parts))
        return [
            Quality.of(self._world.total(*rows.sum(0).tolist())) for rows in torch.stack([*sums]).split(self._counts)
        ]
