"""Checking an export against its source."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from dsprune.console import gibibytes
from dsprune.errors import UserError
from dsprune.export import reference
from dsprune.export.megatron.chunk_reading import read_checkpoint
from dsprune.export.megatron.reading import read
from dsprune.models.source import ModelSource
from dsprune.parallel.hardware import memory_bytes

_TOKENS = 48
_TOLERANCE = 1e-3  # of the largest logit


def check(model: ModelSource, folder: Path) -> str:
    """Returns a line that says what was checked."""
    source, back = model.rounded(), read(folder)
    if back.architecture.layers != model.architecture.layers:
        raise UserError("The Megatron checkpoint reads back with other shapes than the model's.")
    names = list(model.architecture.shapes)
    for (name, expected), (_, found) in zip(source.weights.in_runs(names), back.weights.in_runs(names), strict=True):
        if expected.isnan().any():
            raise UserError(f"The model's {name} holds NaN.")
        if not torch.equal(found, expected):
            raise UserError(f"{name} reads back from the Megatron checkpoint with other values.")
    exact = "Every tensor reads back exactly"
    # In float32, and loading holds a second copy of the FFNs' inputs.
    needed = 2 * 4 * sum(shape.numel() for shape in read_checkpoint(folder).shapes.values())
    if needed > memory_bytes(torch.device("cpu"), 1) // 2:
        return f"{exact}. GPTModel was not run, since it would take {gibibytes(needed)} of memory."
    shape = 1, min(_TOKENS, model.architecture.positions)
    ids = torch.randint(model.architecture.vocabulary, shape, generator=torch.Generator().manual_seed(0))
    if (logits := _gpt_model_logits(folder, ids)) is None:
        return f"{exact}. GPTModel's process was killed, perhaps for lack of memory, so its logits were not compared."
    expected = reference.logits(source, ids)
    found = logits.log_softmax(-1)[..., : expected.shape[-1]]  # so that any weight on the padding shows
    error = float((found - expected.log_softmax(-1)).abs().max())
    if not error <= _TOLERANCE * float(expected.abs().max()):
        raise UserError(f"megatron-core's GPTModel gives logits that differ from the model's by up to {error:.2g}.")
    return f"{exact}, and megatron-core's GPTModel gives the same logits to {error:.1e} (float32, on the CPU)."


def _gpt_model_logits(folder: Path, ids: Tensor) -> Tensor | None:
    """From another process, since megatron-core needs a process group, and on a CPU changes to torch."""
    with tempfile.TemporaryDirectory() as scratch:
        exchange = Path(scratch, "tensors")
        save_file({"ids": ids}, exchange)
        done = subprocess.run(
            [sys.executable, "-B", Path(__file__).with_name("on_cpu.py"), folder, exchange],
            env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"},
            capture_output=True,
            text=True,
        )
        if done.returncode == -9:
            return None
        if done.returncode:
            raise UserError(f"megatron-core's GPTModel fails on the checkpoint:\n{done.stderr[-1500:]}")
        return load_file(exchange)["logits"].clone()
