"""Timing steps, and setting them against what the device can multiply."""

import statistics
import time
from collections.abc import Callable
from typing import Any

from dsprune.config import Settings
from dsprune.models.architecture import Architecture
from dsprune.parallel.hardware import matrix_flops, peak_memory_bytes, synchronize
from dsprune.parallel.world import join_world

Values = dict[str, Any]


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    synchronize(join_world().device)
    return time.perf_counter() - started


def timed(step: Callable[[], object], steps: int, settings: Settings, flops: float) -> Values:
    first, *rest = (seconds_of(step) for _ in range(1 + steps))
    return {"first_step_seconds": first} | rates(settings.batch_tokens / statistics.median(rest), settings, flops)


def rates(speed: float, settings: Settings, flops: float) -> Values:
    """`flops` are those of a token. All ranks measure their peak at the same time."""
    world = join_world()
    memory = max(world.gather(peak_memory_bytes(world.device)))
    (peak,) = world.total(matrix_flops(world.device, settings.dtype))
    figures = {"tokens_per_second": speed, "tflops": speed * flops / 1e12, "peak_tflops": peak / 1e12}
    return figures | {"share_of_peak": speed * flops / peak, "peak_gib": memory / 2**30}


def step_flops(student: Architecture, teacher: Architecture, settings: Settings, kept: float = 1) -> float:
    """For a token: the teacher's forward pass and the student's two, with causal attention and no recomputation."""

    def forward(model: Architecture) -> tuple[int, int]:
        attention = sum(layer.heads for layer in model.layers) * model.head_dim * settings.seq_len
        return 2 * (model.block_parameters + attention), 2 * model.vocabulary * model.hidden_size

    blocks, head = forward(student)
    return sum(forward(teacher)) + 3 * kept * blocks + (3 - settings.train.freeze_embeddings) * head
