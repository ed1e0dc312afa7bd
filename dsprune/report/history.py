"""Where a pruned model came from. It travels in the model's folder, and holds only for the weights that it names."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from dsprune.errors import UserError, blaming
from dsprune.files import atomic
from dsprune.models.identity import matches, weights_fingerprint
from dsprune.models.privacy import without_paths
from dsprune.models.source import ModelSource

FILE = "pruning.json"
FORMAT_VERSION = 2  # the fingerprint of version 1 covered only the start of each tensor


@dataclass(frozen=True)
class History:
    base_model: str
    is_on_hub: bool
    method: str
    figures: dict[str, Any]  # named as in a run's summary

    @classmethod
    def of(cls, base_model: str, method: str, figures: Mapping[str, Any]) -> "History":
        """Folders get published, so no path on the user's machine is kept."""
        kept = without_paths({key: value for key, value in figures.items() if not isinstance(value, str)})
        teacher = _public(figures.get("teacher", base_model))
        return cls(_public(base_model), _is_on_hub(base_model), method, kept | {"teacher": teacher})

    @classmethod
    def read(cls, folder: Path, model: ModelSource) -> "History | None":
        """None also if the model has been trained since."""
        if not (path := folder / FILE).is_file():
            return None
        with blaming(f"Cannot read {path}. Remove it to export without the model's history"):
            fields = json.loads(path.read_bytes())
            if fields.pop("format_version") > FORMAT_VERSION:
                raise UserError(f"{path} was written by a newer dsprune. Upgrade to use it.")
            return cls(**fields) if matches(model, fields.pop("fingerprint")) else None

    def write(self, folder: Path, model: ModelSource) -> None:
        with atomic(folder / FILE) as path:
            stamp = {"format_version": FORMAT_VERSION, "fingerprint": weights_fingerprint(model.rounded())}
            path.write_text(json.dumps(stamp | asdict(self), indent=1))


def _is_on_hub(name: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name)) and not Path(name).exists()


def _public(name: str) -> str:
    return name if _is_on_hub(name) else Path(name).resolve().name
