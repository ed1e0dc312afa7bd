"""What a model folder holds besides its config and weights, and how that is passed on."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dsprune.models.privacy import without_paths
from dsprune.models.tokenizer_files import read_fields, standardize_tokenizer

VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.[0-9]*.json",
    "tokenizer.model",
    "tokenizer.model.v[0-9]*",
    "tekken.json",
    "spiece.model",
    "sentencepiece.bpe.model",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
)
TEMPLATE_FILES = "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"
TOKENIZER_FILES = *VOCABULARY_FILES, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
PROCESSOR_FILES = "preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"
COMPANION_FILES = *TOKENIZER_FILES, *TEMPLATE_FILES, *PROCESSOR_FILES, "generation_config.json", "LICENSE*"
_SETTINGS_FILES = "tokenizer_config.json", *PROCESSOR_FILES, "generation_config.json"
# They tell how the files were once loaded or used, or name code that is not copied.
_LEFTOVERS = "auto_map", "is_local", "local_files_only", "trust_remote_code", "use_cache"


def companions(folder: Path, patterns: Iterable[str] = COMPANION_FILES) -> dict[str, Path]:
    """By their names inside the folder."""
    found = (path for pattern in patterns for path in folder.glob(pattern) if path.is_file())
    return {str(path.relative_to(folder)): path for path in found}


def copy_companions(source: Path, target: Path) -> None:
    """`target` has its config.json already."""
    edited = edited_settings(source)
    for name, path in companions(source).items():
        (target / name).parent.mkdir(exist_ok=True)
        if name in edited:
            (target / name).write_text(json.dumps(edited[name], indent=2))
        else:
            shutil.copyfile(path, target / name)
    standardize_tokenizer(target)


def edited_settings(folder: Path) -> dict[str, dict[str, Any]]:
    """The new content of each file that cannot be published as it is."""
    edited = {}
    for name, path in companions(folder, _SETTINGS_FILES).items():
        fields = read_fields(path)
        kept = without_paths({key: value for key, value in fields.items() if key not in _LEFTOVERS})
        if kept != fields:
            edited[name] = kept
    return edited
