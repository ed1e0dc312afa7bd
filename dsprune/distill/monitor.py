"""The progress bar and TensorBoard."""

import sys
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

_SHOWN = {"train/loss": "loss {:.3f}", "gates/sparsity": "sparsity {:.1%}", "gates/lambda": "λ {:.3g}"}


class Monitor:
    """Does nothing on ranks other than the first."""

    def __init__(self, folder: Path, step: int, tokens: int, budget: int, active: bool) -> None:
        self._writer = SummaryWriter(str(folder), purge_step=step + 1, flush_secs=30) if active else None
        self._bar = tqdm(
            total=budget,
            initial=tokens,
            unit="tok",
            unit_scale=True,
            smoothing=0.1,
            miniters=1,
            mininterval=0.5 if sys.stderr.isatty() else 30,
            disable=not active,
        )

    def record(self, step: int, values: Mapping[str, float]) -> None:
        if self._writer:
            # One record a step: each costs a checksum in Python, which shows beside a small model's step.
            scalars = [Summary.Value(tag=name, simple_value=value) for name, value in values.items()]
            self._writer.file_writer.add_summary(Summary(value=scalars), step)  # type: ignore[attr-defined]

    def advance(self, stage: str, tokens: int, values: Mapping[str, float]) -> None:
        self._bar.set_description(stage, refresh=False)
        shown = (form.format(values[name]) for name, form in _SHOWN.items() if name in values)
        self._bar.set_postfix_str(", ".join(shown), refresh=False)
        self._bar.update(tokens)

    def close(self) -> None:
        self._bar.close()
        if self._writer:
            self._writer.close()
