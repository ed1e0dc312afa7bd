"""The keys that describe the tokenizer and the chat template."""

import re
from typing import Any

import orjson
from gguf import TokenType

from dsprune.errors import UserError, blaming
from dsprune.export.gguf.splitting import recognize
from dsprune.models.source import ModelSource
from dsprune.models.tokenizer import open_tokenizer
from dsprune.models.tokenizer_conversion import SPACE

# llama.cpp stops at these, whatever the file says. For others the file has three keys.
_STOPS_BY_NAME = {"<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>"}
_STOPS_BY_NAME |= {"<|end_of_text|>", "<end_of_utterance>"}
_NEVER_MERGED = -1e9
_IDLE_MERGE = "never applies"  # llama.cpp needs a list of merges, and a list cannot be empty


class Vocabulary:
    """Of the tokenizer that the model was pruned with."""

    def __init__(self, model: ModelSource) -> None:
        self._model, self._owner = model, str(model.folder)
        self.tokenizer = open_tokenizer(self._owner)
        description = orjson.loads(self.tokenizer.backend_tokenizer.to_str())
        self._splitting = recognize(description, self._owner)
        self.differences = list(self._splitting.differences)  # from transformers, as sentences for the user
        self._ids: dict[str, int] = description["model"]["vocab"]
        self._merges: list[list[str]] = description["model"]["merges"]
        self._added = [token for token in description["added_tokens"] if token["id"] < model.architecture.vocabulary]
        self.opening = self._opening()
        self._tokens, types = self._table()
        keys: dict[str, Any] = {"model": self._splitting.model, "pre": self._splitting.pre}
        keys |= {"tokens": self._tokens, "token_type": types}
        if self._splitting.model == "llama":
            keys |= {"scores": self._scores(), "add_space_prefix": self._splitting.space_prefix}
        else:
            keys["merges"] = [" ".join(pair) for pair in self._merges] or [_IDLE_MERGE]
        keys |= {f"{role}_token_id": number for role, number in self._special_ids().items()}
        keys |= {"add_bos_token": bool(self.opening), "add_eos_token": False}
        self.metadata = {"general.name": self._name()}
        self.metadata |= {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | self._templates()

    def encode(self, text: str) -> list[int]:
        """What llama.cpp should make of a prompt."""
        return self.opening + self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _opening(self) -> list[int]:
        """The tokens that begin every text."""
        encoded = self.tokenizer("a", return_special_tokens_mask=True)
        added, ids = encoded["special_tokens_mask"], encoded["input_ids"]
        count = added.index(0) if 0 in added else len(added)
        if count > 1:
            raise UserError(f"The tokenizer of {self._owner} begins a text with {count} tokens, and GGUF allows one.")
        if any(added[count:]):
            self.differences.append(
                "This tokenizer adds a token after every text. llama.cpp will not, since it continues it."
            )
        return ids[:count]

    def _table(self) -> tuple[list[str], list[int]]:
        """Every row of the embeddings has a token of its own."""
        rows, is_sentencepiece = self._model.architecture.vocabulary, self._splitting.model == "llama"
        tokens, types = [""] * rows, [int(TokenType.NORMAL)] * rows
        for token, number in self._ids.items():
            if number >= rows:
                raise UserError(f"The tokenizer of {self._owner} has {token!r} beyond the {rows} rows of vocab_size.")
            tokens[number] = token
        for added in self._added:
            tokens[added["id"]], types[added["id"]] = _added_entry(added, is_sentencepiece)
        if is_sentencepiece:
            for byte in range(256):
                if (token := f"<0x{byte:02X}>") in self._ids:
                    types[self._ids[token]] = int(TokenType.BYTE)
                elif byte > 127 or chr(byte) not in self._ids:
                    raise UserError(f"The tokenizer of {self._owner} lacks {token}, and llama.cpp needs every byte.")
        for number in (number for number, token in enumerate(tokens) if not token):
            tokens[number], types[number] = f"[unused row {number}]", int(TokenType.UNUSED)
        if len(set(tokens)) < rows:
            raise UserError(f"The tokenizer of {self._owner} has two tokens with one text, which llama.cpp rejects.")
        return tokens, types

    def _scores(self) -> list[float]:
        """llama.cpp joins the neighbours that make the token of the highest score: that of the earliest merge."""
        scores = [_NEVER_MERGED] * len(self._tokens)
        for rank in reversed(range(len(self._merges))):
            left, right = self._merges[rank]
            scores[self._ids[left + right]] = -float(rank)
        return scores

    def _special_ids(self) -> dict[str, int]:
        tokenizer, stops = self.tokenizer, self._stops()
        if not stops:
            raise UserError(f"{self._owner} names no end-of-text token (eos_token_id), and llama.cpp needs one.")
        # Left out, the first token would be one of llama.cpp's choosing.
        starts = *self.opening, tokenizer.bos_token_id, self._model.architecture.text.bos_token_id, stops[0]
        ids = {"bos": next(filter(self._has_row, starts)), "eos": stops[0]}
        ids |= {"unknown": tokenizer.unk_token_id, "padding": tokenizer.pad_token_id}
        others = [stop for stop in stops[1:] if self._tokens[stop] not in _STOPS_BY_NAME]
        ids |= dict(zip(("eom", "eot"), others, strict=False))
        if left := [self._tokens[stop] for stop in others[2:]]:
            self.differences.append(f"GGUF has no room for more end tokens, so llama.cpp needs stop strings: {left}.")
        return {role: number for role, number in ids.items() if self._has_row(number)}

    def _stops(self) -> list[int]:
        """The ids at which generation ends, the tokenizer's own first."""
        given, path = self._model.architecture.text.eos_token_id, self._model.folder / "generation_config.json"
        with blaming(f"Cannot read {path}"):
            if path.exists():
                given = orjson.loads(path.read_bytes()).get("eos_token_id", given)
            stops = self.tokenizer.eos_token_id, *(given if isinstance(given, list) else [given])
            return list(dict.fromkeys(filter(self._has_row, stops)))

    def _has_row(self, number: int | None) -> bool:
        return number is not None and 0 <= number < len(self._tokens)

    def _name(self) -> str:
        """llama.cpp lets added tokens swallow the blanks after them only in a model named like Phi-3."""
        stripping = {token["content"] for token in self._added if token["rstrip"]}
        exempt = {"<unk>", "<s>", "<|endoftext|>"}
        every = {token["content"] for token in self._added}
        is_phi = "</s>" in stripping and exempt <= every and stripping == every - exempt
        if any(token["lstrip"] or token["single_word"] or (token["rstrip"] and not is_phi) for token in self._added):
            self.differences.append(
                "llama.cpp ignores lstrip, rstrip and single_word on this tokenizer's added tokens."
            )
        return "Pruned Phi-3" if is_phi else "Pruned model"

    def _templates(self) -> dict[str, Any]:
        given = self.tokenizer.chat_template
        named = given if isinstance(given, dict) else {"default": given}
        others = {re.sub("[^A-Za-z0-9]", "_", name): text for name, text in sorted(named.items()) if name != "default"}
        keys: dict[str, Any] = {"chat_template": named.get("default"), "chat_templates": list(others)}
        keys |= {f"chat_template.{name}": text for name, text in others.items()}
        return {f"tokenizer.{key}": value for key, value in keys.items() if value}


def _added_entry(added: dict[str, Any], is_sentencepiece: bool) -> tuple[str, int]:
    """llama.cpp finds a user-defined token in raw text, and prints it as it is."""
    text = added["content"]
    if added["special"]:
        return text, int(TokenType.CONTROL)
    if not (is_sentencepiece and SPACE in text):
        return text, int(TokenType.USER_DEFINED)
    if added["normalized"]:
        return text.replace(SPACE, " "), int(TokenType.USER_DEFINED)
    return text, int(TokenType.NORMAL)  # Gemma's runs of spaces, which only merges make
