"""A run's measurements, kept so that it resumes and so that a run to another sparsity or shape need not repeat them."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from dsprune import tensor_files
from dsprune.parallel.world import World

FORMAT_VERSION = 2
# The settings on which every measurement depends. The model and the data count too, by their fingerprints.
_BASIS = ("seq_len", "seed", "dtype", "own_text", "images.max_pixels", "cocurve.protocol", "cocurve.curvature_tokens")
_PUBLISHED_BASIS = ("published.route", "published.ffn_groups", "published.protected_layers")


def basis(settings: Mapping[str, Any]) -> dict[str, Any]:
    """From a run's flat settings, those that another run must share to use its curvature."""
    return {key: settings.get(key) for key in _BASIS + _PUBLISHED_BASIS}


class SavedCurvature:
    """One measurement, named by what was done to the model before it. All ranks call each method."""

    def __init__(self, folder: Path, world: World, history: object) -> None:
        self._world = world
        self._path = folder / f"{hashlib.sha256(json.dumps(history).encode()).hexdigest()[:16]}.safetensors"

    def read(self) -> dict[str, Tensor] | None:
        path = self._path
        return self._world.on_main(lambda: tensor_files.read(path, FORMAT_VERSION) if path.exists() else None)

    def write(self, tensors: Mapping[str, Tensor]) -> None:
        self._world.on_main(lambda: tensor_files.write(self._path, tensors, FORMAT_VERSION))
