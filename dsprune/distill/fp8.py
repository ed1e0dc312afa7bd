"""A teacher whose blocks multiply in FP8, with a scale for each token and each output."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from dsprune.config import Settings
from dsprune.errors import UserError

_FP8 = torch.float8_e4m3fn
_MULTIPLE = 16  # of both sizes of a matrix, for the kernels


def check(settings: Settings, device: torch.device) -> None:
    if not settings.train.fp8_teacher:
        return
    if settings.tp > 1 or settings.dtype != "bfloat16":
        raise UserError("train.fp8_teacher needs --dtype bfloat16, and cannot go with --tp.")
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (9, 0):
        raise UserError(
            f"train.fp8_teacher needs a Hopper GPU or a later one, not {torch.cuda.get_device_name(device)}."
        )


class Switch:
    """The weights stay as they are under ZeRO-3, and are rounded at each use. Beside the product, that costs little."""

    def __init__(self, blocks: nn.Module, on: bool) -> None:
        self.is_on = on
        for layer in blocks.modules():
            if (
                on
                and isinstance(layer, nn.Linear)
                and layer.in_features % _MULTIPLE == layer.out_features % _MULTIPLE == 0
            ):
                layer.forward = partial(_forward, self, layer)  # type: ignore[method-assign]

    @contextmanager
    def off(self) -> Iterator[None]:
        """Quality is always measured against the exact teacher."""
        before, self.is_on = self.is_on, False
        try:
            yield
        finally:
            self.is_on = before


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    (rows, row_scales), (columns, column_scales) = _rounded(inputs.flatten(0, -2)), _rounded(weight)
    if inputs.is_cuda:
        product = torch._scaled_mm(rows, columns.T, row_scales, column_scales.T, out_dtype=inputs.dtype)
    else:  # the same numbers and no faster, for measuring what they cost
        product = (rows.to(inputs.dtype) @ columns.to(inputs.dtype).T * row_scales * column_scales.T).to(inputs.dtype)
    product = product.unflatten(0, inputs.shape[:-1])
    return product if bias is None else product + bias


def _forward(switch: Switch, layer: nn.Linear, inputs: Tensor) -> Tensor:
    return (linear if switch.is_on else nn.functional.linear)(inputs, layer.weight, layer.bias)


def _rounded(matrix: Tensor) -> tuple[Tensor, Tensor]:
    scales = matrix.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / torch.finfo(_FP8).max
    return (matrix / scales).to(_FP8), scales
