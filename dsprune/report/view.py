"""All that a report shows of one run, finished or not."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dsprune.config import Settings
from dsprune.report.curves import Curve
from dsprune.units.layout import Units


@dataclass(frozen=True)
class RunView:
    name: str
    settings: Settings
    units: Units  # of the dense model
    summary: dict[str, Any]  # empty until the run has finished
    curves: dict[str, Curve]
    kept: Tensor | None  # over `units`, by the mask or else by the newest checkpoint
    logits: Tensor | None  # of the gates that were learnt, at the cut or else at the newest checkpoint
    curvature: dict[str, Tensor]  # as measured on the dense model
    showcase: dict[str, Any]

    def last(self, curve: str) -> float | None:
        return float(self.curves[curve].values[-1]) if curve in self.curves else None
