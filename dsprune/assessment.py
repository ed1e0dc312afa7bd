"""How good a run's model is: on the held-out text, on each kind of the model's own, and on longer text."""

from dataclasses import asdict
from typing import Any

import torch

from dsprune.cocurve.calibration import Calibration
from dsprune.cocurve.costs import Costs
from dsprune.cocurve.scoring import Judge
from dsprune.cocurve.streaming import StreamedModel
from dsprune.console import Meter
from dsprune.data import Batch
from dsprune.models.source import ModelSource
from dsprune.models.tower import see
from dsprune.parallel.world import World
from dsprune.preparation import Job

LONGER = 4  # times --seq-len
_PART_TOKENS = 2048


def assess(model: ModelSource, job: Job, held_out: Batch | None, world: World) -> dict[str, Any]:
    """Figures for the summary. A run that has scored its held-out rows already passes None."""
    settings, own = job.settings, job.text.own_held_out()
    positions = (source.architecture.positions for source in (model, job.teacher))
    length = min(LONGER * settings.seq_len, *positions)
    named = own | {"long": job.text.long_held_out(length), "held out": held_out}
    sets = {
        name: Calibration.share(rows, world, world.size * max(1, _PART_TOKENS // rows.input_ids.shape[1]))
        for name, rows in named.items()
        if rows and rows.loss_mask.any()
    }
    quality = {}
    if sets:
        dtype = getattr(torch, settings.dtype)
        teacher, student = (StreamedModel(source, dtype, world.device, length) for source in (job.teacher, model))
        for part in (part for rows in sets.values() for part in rows.parts):
            see(part.images, student.tower, teacher.tower)
        tokens = sum(rows.tokens for rows in sets.values())
        with Meter("scoring") as meter:
            first = Costs(meter, job.teacher.architecture).forward(tokens, "the teacher")
            then = Costs(meter, model.architecture).scoring(tokens, "the pruned model")
            quality = dict(zip(sets, Judge(teacher, list(sets.values()), first)(student, then), strict=True))
    long = quality.get("long")
    return {
        **(asdict(quality["held out"]) if held_out else {}),
        "kl_on_own_text": {kind: quality[kind].kl for kind in own if kind in quality},
        "beyond_seq_len": long and {"kl": long.kl, "first_position": settings.seq_len, "last_position": length - 1},
    }
