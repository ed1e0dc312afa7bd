"""SentencePiece's and Mistral's own tokenizer files, in the form of tokenizer.json.

Each function adds to `config`, the folder's tokenizer_config.json, what the file knows and the config does not.
"""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

SPACE = "▁"
EXTRA_SPACES = r"\A +| +\z|(?<= ) +"
_Model: Any = sentencepiece_model_pb2.ModelProto  # type: ignore[attr-defined]
_Piece = _Model.SentencePiece


def from_tekken(path: Path, config: dict[str, Any]) -> Tokenizer:
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer  # imports mistral-common

    if not (find_spec("mistral_common") or config.get("chat_template") or any(path.parent.glob("chat_template.*"))):
        raise ValueError("its chat template comes from a package that is missing: pip install mistral-common")
    converted = convert_tekken_tokenizer(str(path))
    for key, value in (converted.special_tokens_map | {"chat_template": converted.chat_template}).items():
        config[key] = config.get(key) or value
    return _framed(converted.backend_tokenizer, config)


def from_sentencepiece(path: Path, config: dict[str, Any]) -> Tokenizer:
    """transformers' own conversions differ from SentencePiece at blanks, and from one version to the next."""
    processor = SentencePieceProcessor(model_file=str(path))
    proto = _Model.FromString(processor.serialized_model_proto())
    pieces = [piece.piece for piece in proto.pieces]
    for role, number in ("bos", processor.bos_id()), ("eos", processor.eos_id()), ("unk", processor.unk_id()):
        if number >= 0:
            config.setdefault(f"{role}_token", pieces[number])
    for number, added in config.get("added_tokens_decoder", {}).items():
        added["normalized"] = False  # or it would be found only after a space
        if int(number) < len(pieces) and added["content"] not in pieces:  # a spare piece that was given a use
            pieces[int(number)] = added["content"]

    def of_kind(*kinds: int) -> list[str]:
        return [text for text, piece in zip(pieces, proto.pieces, strict=True) if piece.type in kinds]

    # `legacy: false` asks for no space after a special token. Otherwise each stretch of text is encoded on its own.
    prefix = proto.normalizer_spec.add_dummy_prefix and config.get("add_prefix_space") is not False
    first_only, whole = prefix and config.get("legacy") is False, of_kind(_Piece.USER_DEFINED)
    splits_whole = bool(whole) and prefix and not first_only  # as added tokens, each would be followed by a space
    tokenizer = Tokenizer(_model(proto, pieces, of_kind(_Piece.NORMAL), processor.unk_id(), splits_whole))
    tokenizer.normalizer = _normalizer(proto.normalizer_spec, prefix and not first_only)
    if first_only:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "first", split=False)
    if splits_whole:
        longest_first = sorted(whole, key=len, reverse=True)
        tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(map(re.escape, longest_first))), "isolated")
    else:
        tokenizer.add_tokens([AddedToken(text, normalized=False) for text in whole])
    tokenizer.add_special_tokens(of_kind(_Piece.CONTROL, _Piece.UNKNOWN))
    joining = decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*joining, *[decoders.Strip(" ", left=1)] * prefix])
    return _framed(tokenizer, config)


def _model(proto: Any, pieces: list[str], normal: list[str], unknown: int, ignore_merges: bool) -> models.Model:
    trained, scores = proto.trainer_spec, dict(zip(pieces, (piece.score for piece in proto.pieces), strict=True))
    if trained.model_type == trained.UNIGRAM:
        return models.Unigram(list(scores.items()), unknown, trained.byte_fallback)
    if trained.model_type != trained.BPE:
        raise ValueError("only SentencePiece's BPE and unigram models are read")
    known = set(normal)
    merges = [
        (text[:at], text[at:])
        for text in sorted(normal, key=lambda text: -scores[text])
        for at in range(len(text) - 1, 0, -1)
        if text[:at] in known and text[at:] in known
    ]
    options = {"fuse_unk": True, "byte_fallback": trained.byte_fallback, "ignore_merges": ignore_merges}
    return models.BPE({text: at for at, text in enumerate(pieces)}, merges, unk_token=pieces[unknown], **options)


def _normalizer(spec: Any, prepend: bool) -> normalizers.Normalizer:
    steps: list[Any] = [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(EXTRA_SPACES), ""))
    return normalizers.Sequence([*steps, *[normalizers.Prepend(SPACE)] * prepend, normalizers.Replace(" ", SPACE)])


def _framed(tokenizer: Tokenizer, config: dict[str, Any]) -> Tokenizer:
    """With the tokens around each text. Models with such files begin it with BOS, unless the config says otherwise."""

    def token(role: str, by_default: bool) -> list[str]:
        given = config.get(f"{role}_token")
        text: str = given["content"] if isinstance(given, dict) else given or ""
        is_known = text and tokenizer.token_to_id(text) is not None
        return [text] if is_known and config.get(f"add_{role}_token", by_default) else []

    before, after = token("bos", True), token("eos", False)
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", *after, *before, "$B", *after],
        special_tokens=[(text, tokenizer.token_to_id(text)) for text in before + after],
    )
    return tokenizer
