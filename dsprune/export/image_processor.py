"""What a model's folder states about its image processor."""

from pathlib import Path
from typing import Any

from dsprune.models.tokenizer_files import read_fields


def image_settings(folder: Path) -> dict[str, Any]:
    """transformers 5 nests them in the processor's config."""
    nested = read_fields(folder / "processor_config.json").get("image_processor")
    return nested or read_fields(folder / "preprocessor_config.json")
