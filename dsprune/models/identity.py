"""Telling whether a model is the one that was seen before, by its content and not by its path."""

import hashlib
from pathlib import Path
from typing import Any

import orjson

from dsprune.errors import blaming
from dsprune.models.architecture import Architecture
from dsprune.models.companions import VOCABULARY_FILES, companions
from dsprune.models.meaning import differences, meaning
from dsprune.models.source import ModelSource
from dsprune.models.tokenizer_files import read_fields

_PREFIX = "v2:"  # release 0.1.0 stored a bare digest, of the start of each tensor
_PARTS = "weights", "config", "tokenizer", "chat template"
_TOKENIZER_SETTINGS = "bos_token", "eos_token", "add_bos_token", "add_eos_token", "add_prefix_space", "legacy"


def fingerprint(model: ModelSource) -> str:
    """Covers every weight, what the config means, the tokenizer and the chat template."""
    with blaming(f"Cannot read the tokenizer's files in {model.folder}"):
        described = meaning(model.architecture), _tokenizer(model.folder), _chat_templates(model.folder)
    return "-".join([weights_fingerprint(model), *(_digest(part)[:16] for part in described)])


def weights_fingerprint(model: ModelSource) -> str:
    """The weights are read only the first time."""
    return _PREFIX + model.weights.digest[:32]


def matches(model: ModelSource, stored: str) -> bool:
    """`stored` is either kind of fingerprint, or one that release 0.1.0 made."""
    return not changed_parts(model, stored)


def changed_parts(model: ModelSource, stored: str) -> list[str]:
    """Which of "weights", "config", "tokenizer" and "chat template" are not what `stored` was made from."""
    if not stored.startswith(_PREFIX):
        now = _sampled_digest(model)
    else:
        now = fingerprint(model) if "-" in stored else weights_fingerprint(model)
    return [part for part, old, new in zip(_PARTS, stored.split("-"), now.split("-"), strict=False) if old != new]


def config_changes(architecture: Architecture, stored_fields: dict[str, Any]) -> list[str]:
    """In words, how the model differs from the one that had the config `stored_fields`."""
    before = meaning(Architecture.from_fields(stored_fields))
    return [f"{name} was {old} and is now {new}" for name, old, new in differences(before, meaning(architecture))]


def _sampled_digest(model: ModelSource) -> str:
    digest, weights = hashlib.sha256(), model.weights
    for name, shape in model.architecture.shapes.items():
        start = weights.flat(name, 0, min(shape.numel(), 4096))
        digest.update(repr(tuple(shape)).encode() + start.float().numpy().tobytes())
    return digest.hexdigest()


def _tokenizer(folder: Path) -> dict[str, Any]:
    """A cache may lack the files that tokenizer.json makes redundant."""
    found: dict[str, Any] = {}
    for path in (companions(folder, ["tokenizer.json"]) or companions(folder, VOCABULARY_FILES)).values():
        if path.suffix == ".json":  # padding and truncation are left by whoever used it last
            found[path.name] = read_fields(path) | {"padding": None, "truncation": None}
        else:
            found[path.name] = hashlib.sha256(path.read_bytes()).hexdigest()
    settings = read_fields(folder / "special_tokens_map.json") | read_fields(folder / "tokenizer_config.json")
    for name in _TOKENIZER_SETTINGS:
        value = settings.get(name)
        found[name] = value.get("content") if isinstance(value, dict) else value
    return found


def _chat_templates(folder: Path) -> list[Any]:
    """The processor's and the tokenizer's, wherever these keep them."""
    paths = [*folder.glob("chat_template.jinja"), *sorted(folder.glob("additional_chat_templates/*.jinja"))]
    processor, tokenizer = (read_fields(folder / name) for name in ("chat_template.json", "tokenizer_config.json"))
    in_files: list[Any] = [path.read_text("utf-8") for path in paths]
    return [processor.get("chat_template"), *(in_files or [tokenizer.get("chat_template")])]


def _digest(value: Any) -> str:
    return hashlib.sha256(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)).hexdigest()
