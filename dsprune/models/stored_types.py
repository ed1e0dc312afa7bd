"""The type in which each tensor of a model is stored, whatever it is computed or trained in."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from dsprune import files
from dsprune.models.families import Family

FILE = "stored_types.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class StoredTypes:
    usual: torch.dtype | None = None  # of the blocks. None: the one that the config states
    exceptions: Mapping[str, torch.dtype] = field(default_factory=dict)

    @classmethod
    def of(cls, types: Mapping[str, torch.dtype], shapes: Mapping[str, torch.Size], family: Family) -> "StoredTypes":
        counts: Counter[torch.dtype] = Counter()
        for name, dtype in types.items():
            counts[dtype] += shapes[name].numel() * name.startswith(family.layers)
        usual = max(counts, key=counts.__getitem__)
        return cls(usual, {name: dtype for name, dtype in types.items() if dtype != usual})

    @classmethod
    def read(cls, folder: Path) -> "StoredTypes":
        if not (folder / FILE).exists():
            return cls()
        found = files.read_json(folder / FILE, FORMAT_VERSION, "Remove it to store all tensors in the config's dtype")
        exceptions = {name: getattr(torch, dtype) for name, dtype in found["exceptions"].items()}
        return cls(found["usual"] and getattr(torch, found["usual"]), exceptions)

    def write(self, folder: Path) -> None:
        """For a folder whose weights cannot tell, if its config cannot either."""
        if self != StoredTypes():
            exceptions = {name: _name(dtype) for name, dtype in self.exceptions.items()}
            fields = {"usual": self.usual and _name(self.usual), "exceptions": exceptions}
            files.write_json(folder / FILE, {"format_version": FORMAT_VERSION} | fields)

    def of_layers(self, kept: Sequence[int], family: Family) -> "StoredTypes":
        places, exceptions = {old: new for new, old in enumerate(kept)}, {}
        for name, dtype in self.exceptions.items():
            layer, module, kind = family.parse(name)
            if not module:
                exceptions[name] = dtype
            elif layer in places:
                exceptions[f"{family.layers}.{places[layer]}.{module}.{kind}"] = dtype
        return StoredTypes(self.usual, exceptions)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
