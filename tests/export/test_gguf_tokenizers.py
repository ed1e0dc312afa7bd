"""Token ids in the real llama.cpp beside those of transformers, and the keys that go with them."""

import json

import gguf
import pytest
import transformers
from tokenizers import AddedToken, Regex, models, normalizers, pre_tokenizers

from dsprune.errors import UserError
from dsprune.export.gguf import check, differences, llama_cpp, splitting, write
from dsprune.models.folder import open_model
from tests import tiny
from tests.export.gguf_models import PATTERNS, TEXT, byte_level, needs_llama_cpp, opened, pieces, prepending, saved
from tests.test_tokenizers import AS_LLAMA, train_sentencepiece


def exported(folder, tokenizer):
    model = opened(folder, tokenizer=tokenizer, vocab_size=len(tokenizer) + 5, num_hidden_layers=1)
    return model, write(model, folder / "model.gguf")


def assert_same_ids(folder, text):
    expected = transformers.AutoTokenizer.from_pretrained(folder).encode(text)
    assert llama_cpp.token_ids(folder / "model.gguf", text) == expected


def keys(folder):
    fields = gguf.GGUFReader(folder / "model.gguf").fields
    return {name.removeprefix("tokenizer.").removeprefix("ggml."): field.contents() for name, field in fields.items()}


@needs_llama_cpp
@pytest.mark.parametrize("pre", ["gpt-2", "smollm", *PATTERNS])
def test_byte_level_tokenizers(pre, tmp_path):
    tokenizer = byte_level(pre)
    tokenizer.add_tokens(["<think>", "é x"])
    exported(tmp_path, tokenizer)
    assert_same_ids(tmp_path, f"{TEXT}</s> a<think>\ncafé x")
    assert keys(tmp_path)["pre"] == pre


@needs_llama_cpp
def test_sentencepiece_as_llama_2_first_had_it(tmp_path):
    model, notes = exported(tmp_path, prepending())
    assert_same_ids(tmp_path, f" {TEXT}</s>so      we")
    assert not any("space" in note for note in notes)
    assert "same" in check(model, tmp_path / "model.gguf")


@needs_llama_cpp
def test_sentencepiece_as_gemma_has_it(tmp_path):
    vocabulary, merges = pieces()
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>", "mask_token": "<unk>"}
    tokenizer = transformers.GemmaTokenizer(vocabulary, merges, add_bos_token=True, **names)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("\n\n", "▁▁", "▁▁▁")])
    exported(tmp_path, tokenizer)
    assert_same_ids(tmp_path, f" {TEXT}</s>so      we")
    assert keys(tmp_path)["token_type"][vocabulary["▁▁"]] == gguf.TokenType.NORMAL  # or it is printed as it is


@needs_llama_cpp
def test_phi_3s_added_tokens_swallow_the_blanks_after_them(tmp_path):
    tokenizer = prepending()
    stripping = [AddedToken(text, rstrip=True, normalized=False, special=True) for text in ("</s>", "<|user|>")]
    tokenizer.add_tokens([*stripping, AddedToken("<|endoftext|>", normalized=False, special=True)])
    _, notes = exported(tmp_path, tokenizer)
    assert not any("rstrip" in note for note in notes)
    assert_same_ids(tmp_path, "<|user|>\nso we</s> \n walked<|endoftext|>\n")


@needs_llama_cpp
def test_a_tokenizer_model_alone(tmp_path):
    folder = saved(tmp_path, vocab_size=512)
    for path in folder.glob("tokenizer*"):
        path.unlink()
    reference = train_sentencepiece(folder, vocab_size=500, byte_fallback=True, **AS_LLAMA)
    model = open_model(str(folder))
    assert differences(model) == []
    write(model, folder / "model.gguf")
    text = f" {TEXT}{tiny.sentences(1)[0]}"
    assert llama_cpp.token_ids(folder / "model.gguf", text) == reference.encode(text, add_bos=True)
    (folder / "tokenizer_config.json").write_text('{"legacy": false}')
    train_sentencepiece(folder, vocab_size=500, byte_fallback=True, model_type="bpe")
    normalizing, spacing = differences(model)
    assert "drop extra spaces" in normalizing
    assert "follows a special token" in spacing


@needs_llama_cpp
def test_the_check_catches_a_wrong_pre_tokenizer(tmp_path, monkeypatch):
    monkeypatch.setitem(splitting._BYTE_LEVEL, ((PATTERNS["qwen2"],), False), "dbrx")
    model, _ = exported(tmp_path, byte_level("qwen2"))
    with pytest.raises(UserError, match="tokenizes otherwise"):
        check(model, tmp_path / "model.gguf")


def test_templates_end_tokens_and_spare_rows(tmp_path):
    tokenizer = tiny.tokenizer({"default": tiny.CHAT_TEMPLATE, "tool_use": "{{ tools }}"}, adds_bos=True)
    model = opened(tmp_path, tokenizer=tokenizer)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [3, 2, 1, 4, 5]}))
    assert """stop strings: ['"']""" in " ".join(write(model, tmp_path / "model.gguf"))
    found = keys(tmp_path)
    assert [found[f"{role}_token_id"] for role in ("bos", "eos", "eom", "eot")] == [0, 1, 2, 4]
    assert (found["chat_template"], found["chat_template.tool_use"]) == (tiny.CHAT_TEMPLATE, "{{ tools }}")
    assert found["add_bos_token"]
    assert found["token_type"][259:] == [gguf.TokenType.NORMAL] + [gguf.TokenType.UNUSED] * 3


@pytest.mark.parametrize(
    ("part", "value", "words"),
    [
        ("normalizer", normalizers.Lowercase(), "Lowercase"),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True), "'add_prefix_space': True"),
        (
            "pre_tokenizer",
            pre_tokenizers.Sequence(
                [pre_tokenizers.Split(Regex("[a-z]+"), "isolated"), pre_tokenizers.ByteLevel(add_prefix_space=False)]
            ),
            "a-z",
        ),
        ("model", models.WordLevel({"<s>": 0, "</s>": 1}, unk_token="<s>"), "WordLevel"),
    ],
)
def test_an_unknown_tokenizer_is_refused(part, value, words, tmp_path):
    tokenizer = tiny.tokenizer()
    setattr(tokenizer.backend_tokenizer, part, value)
    with pytest.raises(UserError, match=words):
        exported(tmp_path, tokenizer)
    assert not (tmp_path / "model.gguf").exists()


def test_a_token_without_a_row_is_refused(tmp_path):
    with pytest.raises(UserError, match="beyond the 200 rows"):
        write(opened(tmp_path, vocab_size=200), tmp_path / "model.gguf")
