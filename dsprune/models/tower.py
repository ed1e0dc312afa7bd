"""Running a model's image encoder and projector. They are frozen, and every rank that needs them has its own copy."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from dsprune.models.source import ModelSource

_TOKENS_AT_ONCE = {"cpu": 128, "cuda": 8192}


class Picture(Protocol):
    @property
    def tokens(self) -> int: ...

    @property
    def grid(self) -> tuple[int, int]: ...

    def inputs(self) -> dict[str, Tensor]: ...


@dataclass(frozen=True)
class Images:
    """Those of a micro-batch."""

    pictures: Sequence[Picture]
    places: Tensor  # flat indices of their tokens
    seen: dict[tuple[str, str], Tensor] = field(default_factory=dict)  # their features, by tower

    def spatial_positions(self, positions: Tensor) -> Tensor:
        """Time, row and column for each token. The text after an image goes on from the end of its longer side."""
        offsets, steps = [], []
        for picture in self.pictures:
            numbers, columns = torch.arange(picture.tokens), picture.grid[1]
            offsets.append(torch.stack([0 * numbers, numbers // columns, numbers % columns]))
            steps.append((numbers == picture.tokens - 1) * max(picture.grid))
        flat = positions.flatten()
        step = torch.ones_like(flat).index_copy(0, self.places, torch.cat(steps).to(flat))
        passed = step.cumsum(0) - step
        since_start = passed - passed[torch.arange(len(flat), device=flat.device) - flat]
        spatial = since_start.repeat(3, 1).index_add(1, self.places, torch.cat(offsets, 1).to(flat))
        return spatial.view(3, *positions.shape)


class Tower:
    """The last projection is kept apart, since a narrower model differs from its teacher only there."""

    def __init__(self, source: ModelSource, dtype: torch.dtype, device: torch.device) -> None:
        assert source.architecture.family.vision
        self._source, self._dtype, self._device = source, dtype, device
        self._vision = source.architecture.family.vision
        self._exit = next(iter(self._vision.exits)).rpartition(".")[0]
        self.is_gated = False

    @classmethod
    def of(cls, source: ModelSource, dtype: torch.dtype, device: torch.device) -> "Tower | None":
        return cls(source, dtype, device) if source.architecture.vision_ffn else None

    @cached_property
    def key(self) -> tuple[str, str]:
        """Digests of the trunk and of the last projection, as they are computed with."""
        names, exits = self._source.architecture.tower_names, self._vision.exits
        weights = self._source.weights.changed(dict.fromkeys(names, lambda part: part.to(self._dtype)))
        return weights.only(name for name in names if name not in exits).digest, weights.only(exits).digest

    @property
    def blocks(self) -> nn.ModuleList:
        return self._model.get_submodule(self._vision.layers)

    @property
    def outputs(self) -> list[Any]:
        """Each FFN's output projection."""
        return [block.get_submodule(self._vision.output) for block in self.blocks]

    def load(self) -> None:
        """Now, and not at the first image."""
        _ = self._model, self._projection

    def trunk(self, pictures: Sequence[Picture]) -> Tensor:
        given = [picture.inputs() for picture in pictures]
        joined = {key: torch.cat([each[key] for each in given], self._vision.picture_axis) for key in given[0]}
        inputs = {key: tensor.to(self._device) for key, tensor in joined.items()}
        output = self._model.base_model.get_image_features(**inputs, return_dict=True).pooler_output
        return torch.cat([each.flatten(0, -2) for each in output])

    def project(self, trunk: Tensor) -> Tensor:
        return nn.functional.linear(trunk, *self._projection)

    @cached_property
    def _model(self) -> Any:
        source = self._source
        model = source.assemble(
            lambda name: source.parameter(name, self._dtype, self._device, self._vision.owns(name)),
            self._device,
            source.architecture.skeleton(),
        )
        model.set_submodule(self._exit, nn.Identity())
        model.base_model.set_submodule(source.architecture.family.decoder.partition(".")[2], nn.Identity())
        return model

    @cached_property
    def _projection(self) -> list[Tensor]:
        return [self._source.parameter(name, self._dtype, self._device) for name in self._vision.exits]


def see(images: Images | None, *towers: Tower | None) -> list[Tensor | None]:
    """Each tower's features, a row for each image token. What towers have in common is computed once."""
    if not images:
        return [None] * len(towers)
    keys = [(f"gated {id(tower)}", "") if tower.is_gated else tower.key for tower in towers if tower]
    assert len(keys) == len(towers), "a model without a tower was given images"
    missing = {key: tower for key, tower in zip(keys, towers, strict=True) if tower and key not in images.seen}
    found: dict[tuple[str, str], list[Tensor]] = {key: [] for key in missing}
    for pictures in _in_chunks(images.pictures, _TOKENS_AT_ONCE[images.places.device.type]):
        trunks: dict[str, Tensor] = {}
        for key, tower in missing.items():
            if key[0] not in trunks:
                trunks[key[0]] = tower.trunk(pictures)
            found[key].append(tower.project(trunks[key[0]]))
    features = images.seen | {key: torch.cat(parts) for key, parts in found.items()}
    images.seen.update({key: features[key] for key, tower in missing.items() if not tower.is_gated})
    return [features[key] for key in keys]


def _in_chunks(pictures: Sequence[Picture], tokens: int) -> list[Sequence[Picture]]:
    size = max(1, tokens // max(picture.tokens for picture in pictures))
    return [pictures[first : first + size] for first in range(0, len(pictures), size)]
