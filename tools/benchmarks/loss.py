"""The fused loss alone, at two numbers of tokens, and on a GPU beside Liger's if that is installed."""

import importlib.util
import statistics
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from benchmarks.timing import Values, seconds_of
from dsprune.config import parse_settings
from dsprune.distill.loss import Head, Loss, divergence
from dsprune.models.folder import open_architecture
from dsprune.parallel.hardware import peak_memory_bytes
from dsprune.parallel.world import join_world

Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]


def measure(values: Values, steps: int) -> list[Values]:
    settings, device = parse_settings(values), join_world().device
    model, ours = open_architecture(settings.model), Loss(0, torch.compile(divergence))
    kernels: dict[str, Kernel] = {"dsprune": lambda s, t, table: ours(Head(s, table), Head(t, table)) / len(s)}
    if device.type == "cuda" and importlib.util.find_spec("liger_kernel"):
        from liger_kernel.transformers.fused_linear_jsd import LigerFusedLinearJSD

        kernels["liger"] = lambda s, t, table: LigerFusedLinearJSD(jsd_beta=0)(s, table, t, table, None)
    randn = partial(torch.randn, dtype=getattr(torch, settings.dtype), device=device)
    table = (0.02 * randn(model.vocabulary, model.hidden_size)).requires_grad_(not settings.train.freeze_embeddings)
    found = []
    for tokens in settings.batch_tokens // 4, settings.batch_tokens:
        inputs = randn(tokens, model.hidden_size).requires_grad_(), randn(tokens, model.hidden_size), table
        for name, kernel in kernels.items():
            if device.type == "cuda":
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()
            _, *seconds = (seconds_of(partial(_both_passes, kernel, inputs)) for _ in range(1 + steps))
            figures = {"kernel": name, "tokens": tokens, "tokens_per_second": tokens / statistics.median(seconds)}
            found.append(figures | {"kl": kernel(*inputs).item(), "peak_gib": peak_memory_bytes(device) / 2**30})
    return found


def _both_passes(kernel: Kernel, inputs: tuple[Tensor, Tensor, Tensor]) -> None:
    kernel(*inputs).backward()
