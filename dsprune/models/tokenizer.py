"""Opening a model's tokenizer, and what it tells about the model."""

import json
import tempfile
from pathlib import Path
from typing import Any

import orjson
from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from dsprune.errors import UserError, blaming
from dsprune.models.folder import fetch_description
from dsprune.models.source import ModelSource
from dsprune.models.tokenizer_files import CONFIG, DESCRIPTION, converted_description, generic_config, read_fields

_PROBE = "In 1905, the café sold a cake\n\n  12 times; def area(r):\treturn r Привет 今天"


def open_tokenizer(name: str) -> Any:
    """By its tokenizer.json, whatever class the folder names. Other kinds of file are converted to one."""
    folder = fetch_description(name)
    with blaming(f"Cannot read the tokenizer of {name}"):
        config = read_fields(folder / CONFIG)
        if description := converted_description(folder, config) or read_fields(folder / DESCRIPTION):
            tokenizer = _as_described(folder, generic_config(folder, config, description), description)
        elif (folder / "vocab.json").exists():
            tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        else:
            raise UserError(
                f"{name} has no tokenizer files: tokenizer.json, tokenizer.model, tekken.json or vocab.json."
            )
        if (path := folder / "chat_template.json").exists():  # a processor's, which is the one that knows images
            tokenizer.chat_template = json.loads(path.read_bytes())["chat_template"]
        _forget_tokens_beyond(tokenizer, read_fields(folder / "config.json").get("vocab_size"))
        _check_round_trip(tokenizer.backend_tokenizer)
        return tokenizer


def check_same_tokenizer(name: str, other: str) -> None:
    """`other` may have further tokens."""
    if not open_tokenizer(name).get_vocab().items() <= open_tokenizer(other).get_vocab().items():
        raise UserError(f"{other} has a different tokenizer from {name}, so their predictions cannot be compared.")


def is_instruct(model: ModelSource, tokenizer: Any) -> bool:
    """Whether the model stops where its template ends a turn. Some base models, such as Qwen's, ship a template too."""
    if not tokenizer.chat_template:
        return False
    stops = [tokenizer.eos_token_id, model.architecture.text.eos_token_id]
    with blaming(f"Cannot read the chat template or generation config in {model.folder}"):
        if (path := model.folder / "generation_config.json").exists():
            stops.append(json.loads(path.read_bytes()).get("eos_token_id"))
        turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "RESPONSE"}]
        closing = tokenizer.apply_chat_template(turns, tokenize=False).rpartition("RESPONSE")[2]
    ids = {stop for given in stops for stop in (given if isinstance(given, list) else [given])}
    return not ids.isdisjoint(tokenizer.encode(closing, add_special_tokens=False))


def _as_described(folder: Path, config: dict[str, Any], description: dict[str, Any]) -> Any:
    """transformers reads a copy of the folder, in which these two take the place of their files."""
    with tempfile.TemporaryDirectory() as scratch:
        for path in folder.iterdir():
            if path.name not in (CONFIG, DESCRIPTION, "config.json"):
                Path(scratch, path.name).symlink_to(path.absolute())
        Path(scratch, CONFIG).write_text(json.dumps(config))
        Path(scratch, DESCRIPTION).write_bytes(described := orjson.dumps(description))
        tokenizer = PreTrainedTokenizerFast.from_pretrained(scratch)
    tokenizer.name_or_path = tokenizer.init_kwargs["name_or_path"] = str(folder)
    stated = Tokenizer.from_buffer(described)
    stated.add_tokens(list(tokenizer.added_tokens_decoder.values()))  # the config may name more
    if _ids(tokenizer.backend_tokenizer, _PROBE) != _ids(stated, _PROBE) and not config.get("fix_mistral_regex"):
        raise ValueError(f"with its {CONFIG}, transformers splits text otherwise than its {DESCRIPTION} does")
    return tokenizer


def _ids(backend: Tokenizer, text: str) -> list[int]:
    backend.no_truncation()  # a tokenizer.json may come with these switched on
    backend.no_padding()
    return backend.encode(text, add_special_tokens=False).ids


def _check_round_trip(backend: Tokenizer) -> None:
    """Words that come back on their own must come back in a sentence. The others are the normalizer's business."""

    def back(text: str) -> str:
        return backend.decode(_ids(backend, text))

    words = [word for word in _PROBE.split() if back(word).strip() == word]
    if backend.decoder and (found := back(sentence := " ".join(words))).split() != words:
        raise ValueError(
            f"it turns {sentence!r} into {found!r}, so its rules do not fit its vocabulary. Copy the tokenizer files "
            "from the model's original folder"
        )


def _forget_tokens_beyond(tokenizer: Any, rows: int | None) -> None:
    """Gemma 3's text models share a tokenizer with an image token that they have no row for. It is then plain text."""
    if rows and max(tokenizer.added_tokens_decoder, default=0) >= rows:
        state = json.loads(tokenizer.backend_tokenizer.to_str())
        state["added_tokens"] = [token for token in state["added_tokens"] if token["id"] < rows]
        tokenizer._tokenizer = Tokenizer.from_str(json.dumps(state))
