"""Which of llama.cpp's tokenizers splits text as a tokenizer's own description says. Others are refused."""

from dataclasses import dataclass, field
from typing import Any

from dsprune.errors import UserError
from dsprune.models.tokenizer_conversion import EXTRA_SPACES, SPACE
from dsprune.models.tokenizer_files import steps

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"


def _by_words(digits: str) -> str:
    return "|".join([_CONTRACTION, _LEAD + r"\p{L}+", digits, r" ?[^\s\p{L}\p{N}]+[\r\n]*", _BLANKS])


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _BLANKS])


# The splits, and whether a word in the vocabulary skips the merges. Each gives `tokenizer.ggml.pre`.
_BYTE_LEVEL = {
    (("gpt2",), False): "gpt-2",
    (("digits", "gpt2"), False): "smollm",
    ((_by_words(_DIGIT),), False): "qwen2",
    ((_by_words(_THREE_DIGITS),), False): "dbrx",
    ((_by_words(_THREE_DIGITS),), True): "llama-bpe",
    ((_by_case(_DIGIT),), True): "tekken",
    ((_by_case(_THREE_DIGITS, f"{_CONTRACTION}?"),), False): "gpt-4o",
}
_ESCAPE = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
_SQUEEZE = {"type": "Replace", "pattern": {"Regex": EXTRA_SPACES}, "content": ""}
_PREPEND = {"type": "Prepend", "prepend": SPACE}


@dataclass(frozen=True)
class Splitting:
    model: str  # "gpt2" is byte-level BPE, and "llama" is SentencePiece's
    pre: str = "default"
    space_prefix: bool = False
    differences: list[str] = field(default_factory=list)


def recognize(description: dict[str, Any], owner: str) -> Splitting:
    """`description` is laid out as tokenizer.json is."""
    model = description["model"]
    normalizers, splits = steps(description["normalizer"]), steps(description["pre_tokenizer"])
    if model["type"] != "BPE" or any(map(model.get, ("dropout", "continuing_subword_prefix", "end_of_word_suffix"))):
        raise UserError(
            f"The tokenizer of {owner} cannot be written as GGUF: its {model['type']} model is not plain BPE."
        )
    kind = _sentencepiece if model["byte_fallback"] else _byte_level
    if found := kind(normalizers, splits, model["ignore_merges"]):
        return found
    raise UserError(
        f"The tokenizer of {owner} cannot be written as GGUF: none of llama.cpp's is known to split text as it does "
        f"(normalizer {normalizers}, pre_tokenizer {splits}, byte_fallback {model['byte_fallback']}, "
        f"ignore_merges {model['ignore_merges']})."
    )


def _byte_level(normalizers: list[Any], splits: list[Any], ignore_merges: bool) -> Splitting | None:
    if normalizers not in ([], [{"type": "NFC"}]) or not splits:
        return None
    *first, last = splits
    if last["type"] != "ByteLevel" or last["add_prefix_space"]:
        return None
    rules = *map(_rule, first), *["gpt2"] * last["use_regex"]
    if not (pre := _BYTE_LEVEL.get((rules, ignore_merges))):
        return None
    found = ["llama.cpp does not normalize text to NFC, as this tokenizer does."] if normalizers else []
    if pre in ("tekken", "gpt-4o"):
        found.append("llama.cpp splits combining marks and non-ASCII capitals otherwise than this tokenizer does.")
    return Splitting("gpt2", pre, differences=found)


def _rule(split: dict[str, Any]) -> str:
    if split == {"type": "Digits", "individual_digits": True}:
        return "digits"
    # The known patterns match every character, so keeping only their matches loses nothing.
    if split["type"] == "Split" and (split["behavior"], split["invert"]) in (("Isolated", False), ("Removed", True)):
        return split["pattern"].get("Regex", "")
    return ""


def _sentencepiece(normalizers: list[Any], splits: list[Any], ignore_merges: bool) -> Splitting | None:
    if _ESCAPE in normalizers:  # no space is then left to split at
        splits = [split for split in splits if split.get("pattern") != {"String": " "} or split["invert"]]
    if ignore_merges:
        return None
    others = [step for step in normalizers if step != _SQUEEZE and step["type"] != "Precompiled"]
    found = ["llama.cpp does not normalize text or drop extra spaces, as this tokenizer does."] * (
        others != normalizers
    )
    if not splits and others in ([_ESCAPE], [_PREPEND, _ESCAPE]):
        return Splitting("llama", space_prefix=_PREPEND in others, differences=found)
    match splits:
        case [{"type": "Metaspace", "replacement": "▁", "split": False} as step] if others in ([], [_ESCAPE]):
            scheme = step["prepend_scheme"]
            where = "that begins with one" + " or follows a special token" * (scheme == "first")
            found += [f"llama.cpp puts a space before text {where}, and this tokenizer does not."] * (scheme != "never")
            return Splitting("llama", space_prefix=scheme != "never", differences=found)
    return None
