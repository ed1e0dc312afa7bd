"""Opening a model's tokenizer, and what it tells about the model."""

import json
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer

from dsprune.errors import UserError, blaming
from dsprune.models.folder import fetch_description
from dsprune.models.source import ModelSource


def open_tokenizer(name: str) -> Any:
    folder = fetch_description(name)
    if not any(folder.glob("tokenizer*")) and not (folder / "vocab.json").exists():
        raise UserError(f"{name} has no tokenizer files.")
    with blaming(f"Cannot read the tokenizer of {name}"):
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        if (path := folder / "chat_template.json").exists():  # a processor's, which is the one that knows images
            tokenizer.chat_template = json.loads(path.read_bytes())["chat_template"]
        if (path := folder / "config.json").exists():
            _forget_tokens_beyond(tokenizer, json.loads(path.read_bytes()).get("vocab_size"))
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


def _forget_tokens_beyond(tokenizer: Any, rows: int | None) -> None:
    """Gemma 3's text models share a tokenizer with an image token that they have no row for. It is then plain text."""
    if rows and max(tokenizer.added_tokens_decoder, default=0) >= rows:
        state = json.loads(tokenizer.backend_tokenizer.to_str())
        state["added_tokens"] = [token for token in state["added_tokens"] if token["id"] < rows]
        tokenizer._tokenizer = Tokenizer.from_str(json.dumps(state))
