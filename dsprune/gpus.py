"""The cards that `plan` knows, with their makers' figures for memory and dense bfloat16 products."""

from typing import NamedTuple


class Gpu(NamedTuple):
    memory: int
    flops: float


GPUS = {
    "a100-40": Gpu(39 * 2**30, 312e12),
    "a100": Gpu(79 * 2**30, 312e12),
    "l40s": Gpu(44 * 2**30, 362e12),
    "h100": Gpu(79 * 2**30, 989e12),
    "h200": Gpu(139 * 2**30, 989e12),
}
