"""A tokenizer's files, put so that every version of transformers reads the same tokenizer from them.

transformers 4 follows tokenizer.json. Version 5 takes only the vocabulary from it, and splits text by the rules of the
class that tokenizer_config.json names, unless that is the generic one.
"""

import json
from pathlib import Path
from typing import Any

import orjson
from transformers import PreTrainedTokenizerFast
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES, tokenizer_class_from_name

from dsprune.errors import blaming
from dsprune.models.tokenizer_conversion import from_sentencepiece, from_tekken

DESCRIPTION, CONFIG, TEKKEN = "tokenizer.json", "tokenizer_config.json", "tekken.json"
_GENERIC = "PreTrainedTokenizerFast"  # the name that both versions know
_ROLES = "bos_token", "eos_token", "unk_token", "pad_token"

Fields = dict[str, Any]


def standardize_tokenizer(folder: Path) -> None:
    """In a folder that is being written, once the source's tokenizer files have been copied to it."""
    if (description := converted_description(folder, config := read_fields(folder / CONFIG))) is not None:
        (folder / DESCRIPTION).write_bytes(orjson.dumps(description))
    if (corrected := corrected_tokenizer_config(folder, config)) != read_fields(folder / CONFIG):
        (folder / CONFIG).write_text(json.dumps(corrected, indent=2))


def converted_description(folder: Path, config: Fields) -> Fields | None:
    """The tokenizer.json that the folder should have, unless it does. `config` gains what goes with it."""
    if (folder / DESCRIPTION).exists():
        return _with_tekkens_pattern(folder) if (folder / TEKKEN).exists() else None
    for pattern, convert in (TEKKEN, from_tekken), ("tokenizer.model*", from_sentencepiece):
        if path := min(folder.glob(pattern), default=None):
            with blaming(f"Cannot read the tokenizer in {path}"):
                return orjson.loads(convert(path, config).to_str())
    return None


def corrected_tokenizer_config(folder: Path, config: Fields) -> Fields:
    """`config` is the folder's tokenizer_config.json. It keeps its class if that splits text as tokenizer.json does."""
    if not (folder / DESCRIPTION).exists():
        return config
    description, blank = read_fields(folder / DESCRIPTION), _blank_of_class(folder, config)
    if blank is None or _rules(orjson.loads(blank.backend_tokenizer.to_str())) != _rules(description):
        config = _as_generic(config, description, blank)
    if isinstance(extra := config.get("extra_special_tokens"), list):  # version 4 takes only a mapping here
        config = {key: config[key] for key in config if key != "extra_special_tokens"}
        config |= {"additional_special_tokens": extra} if extra else {}
    return {key: config[key] for key in config if key != "auto_map"}  # the code that it names is not passed on


def generic_config(folder: Path, config: Fields, description: Fields) -> Fields:
    """For the generic class, which follows tokenizer.json."""
    return _as_generic(config, description, _blank_of_class(folder, config))


def read_fields(path: Path) -> Fields:
    """Empty if there is no such file."""
    with blaming(f"Cannot read {path}"):
        return dict(json.loads(path.read_bytes())) if path.exists() else {}


def steps(part: Fields | None) -> list[Fields]:
    """Of a normalizer or a pre-tokenizer in tokenizer.json, in order."""
    if part and part["type"] == "Sequence":
        return [step for inner in part.get("normalizers") or part.get("pretokenizers") or () for step in steps(inner)]
    return [part] if part else []


def _blank_of_class(folder: Path, config: Fields) -> Any:
    """With no vocabulary, but with its class's rules and defaults. None if the class has no rules that we can see."""
    model = read_fields(folder / "config.json")
    label = config.get("tokenizer_class") or model.get("tokenizer_class")
    label = label or TOKENIZER_MAPPING_NAMES.get(model.get("model_type", "")) or _GENERIC
    kind = (
        None if label in (_GENERIC, "MistralCommonBackend") else tokenizer_class_from_name(label.removesuffix("Fast"))
    )
    if not isinstance(kind, type) or not issubclass(kind, PreTrainedTokenizerFast) or "__init__" not in vars(kind):
        return None
    options = {key: config[key] for key in ("legacy", "add_prefix_space") if key in config}
    return None if kind is PreTrainedTokenizerFast else kind(**options)


def _as_generic(config: Fields, description: Fields, blank: Any) -> Fields:
    """It states what the former class left unsaid."""
    defaults: Fields = {"model_input_names": ["input_ids", "attention_mask"]}  # version 4 would add token types
    if blank is not None:
        vocabulary = description["model"]["vocab"]
        tokens = {*dict(vocabulary), *(added["content"] for added in description["added_tokens"])}
        defaults |= {role: getattr(blank, role) for role in _ROLES if getattr(blank, role) in tokens}
        defaults["padding_side"] = blank.padding_side
    generic = defaults | config | {"tokenizer_class": _GENERIC}
    if (prefix := (description["pre_tokenizer"] or {}).get("add_prefix_space")) is not None:
        generic["add_prefix_space"] = prefix  # version 4 imposes this on the file's
    return generic


def _rules(description: Fields) -> tuple[Any, ...]:
    """All that decides the ids but the vocabulary, and how they are decoded."""
    splitting = [
        {key: value for key, value in ({"use_regex": True} | step).items() if key != "trim_offsets"}
        for step in steps(description["normalizer"]) + steps(description["pre_tokenizer"])
    ]
    model, decoder = description["model"], description["decoder"] or {}
    options = "byte_fallback", "ignore_merges", "continuing_subword_prefix", "end_of_word_suffix"
    return splitting, model.get("type", "BPE"), [model.get(key) or None for key in options], decoder.get("type")


def _with_tekkens_pattern(folder: Path) -> Fields | None:
    """Some of Mistral's tokenizer.json files were converted with another pattern than the model was trained with."""
    description = read_fields(folder / DESCRIPTION)
    with blaming(f"Cannot read the tokenizer in {folder / TEKKEN}"):
        pattern = {"Regex": orjson.loads((folder / TEKKEN).read_bytes())["config"]["pattern"]}
    splits = [step for step in steps(description["pre_tokenizer"]) if step["type"] == "Split"]
    if len(splits) != 1 or splits[0]["pattern"] == pattern:
        return None
    splits[0]["pattern"] = pattern
    return description
