"""An image in a row, which is decoded only when its pixels are wanted."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch

Inputs = dict[str, torch.Tensor]


@dataclass(frozen=True, eq=False)
class Picture:
    tokens: int  # that the vision tower's features replace
    grid: tuple[int, int]  # those tokens as rows and columns. Tiles count as lying one below the other
    load: Callable[[], Inputs] = field(repr=False)

    def inputs(self) -> Inputs:
        """The arguments of the model's `get_image_features` for this image."""
        return self.load()

    def decoded(self) -> "Picture":
        return replace(self, load=partial(dict, self.inputs()))
