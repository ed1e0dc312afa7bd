"""Tokenizer files of every kind, beside the libraries that they come from."""

import io
import json
import shutil
from importlib.resources import files
from unittest.mock import ANY

import pytest
import sentencepiece
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from tokenizers import Tokenizer, decoders, pre_tokenizers
from transformers import AutoTokenizer, LlamaTokenizer

from dsprune.data.packed import identity
from dsprune.errors import UserError
from dsprune.models.tokenizer import open_tokenizer
from dsprune.models.tokenizer_files import corrected_tokenizer_config, standardize_tokenizer
from tests import tiny
from tests.export.gguf_models import PATTERNS, TEXT, byte_level, pieces, prepending

TEXTS = TEXT, " so  we walked ", "Ada<sep>sees <sep> 12", "\n\n1905\t camelCase"
MISTRAL = files("mistral_common") / "data"


def edit(path, **fields):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | fields))


def assert_reads_as(folder, encode, texts=TEXTS):
    """Both by dsprune and, as dsprune writes the folder, by stock transformers."""
    ours = open_tokenizer(str(folder))
    standardize_tokenizer(written := shutil.copytree(folder, folder.with_name(f"{folder.name}-written")))
    for tokenizer in ours, AutoTokenizer.from_pretrained(written):
        assert [tokenizer.encode(text) for text in texts] == list(map(encode, texts))
    assert identity(open_tokenizer(str(written)), True) == identity(ours, True) | {"name": ANY}
    return ours


def train_sentencepiece(folder, **options):
    lines, trained = iter([*tiny.sentences(200), TEXT[:250]]), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=trained, num_threads=1, minloglevel=2, hard_vocab_limit=False, **options
    )
    (folder / "tokenizer.model").write_bytes(trained.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())


AS_LLAMA = {"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False}


@pytest.mark.parametrize(
    "options",
    [
        AS_LLAMA | {"byte_fallback": True},
        AS_LLAMA | {"byte_fallback": True, "user_defined_symbols": ["<sep>"]},
        AS_LLAMA | {"byte_fallback": True, "user_defined_symbols": ["<sep>"], "add_dummy_prefix": False},
        {"model_type": "bpe"},
        {"model_type": "unigram", "byte_fallback": True},
    ],
)
def test_a_tokenizer_model_alone_gives_the_ids_of_sentencepiece(options, tmp_path):
    reference = train_sentencepiece(tmp_path, vocab_size=450, **options)
    ours = assert_reads_as(tmp_path, lambda text: reference.encode(text, add_bos=True))
    assert ours.eos_token_id == reference.eos_id()


def test_mistrals_first_tokenizer_model_with_the_config_of_its_time(tmp_path):
    shutil.copyfile(MISTRAL / "tokenizer.model.v1", tmp_path / "tokenizer.model")
    added = {"32000": {"content": "<|im_end|>", "special": True, "normalized": True}}
    edit(tmp_path / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", added_tokens_decoder=added)
    reference = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    texts = *TEXTS, *(f"a\n{' ' * count}b {'=' * count}" for count in range(40))
    ours = assert_reads_as(tmp_path, lambda text: reference.encode(text, add_bos=True), texts)
    assert ours.encode("Hi<|im_end|>") == [*reference.encode("Hi", add_bos=True), 32000]


@pytest.fixture
def tekken(tmp_path):
    """The start of Mistral's own vocabulary."""
    fields = json.loads((MISTRAL / "tekken_240718.json").read_bytes())
    fields["vocab"] = fields["vocab"][:3000]
    fields["config"] |= {"num_vocab_tokens": 3000, "default_vocab_size": 3100, "default_num_special_tokens": 100}
    edit(tmp_path / "tekken.json", **fields)
    edit(tmp_path / "config.json", model_type="mistral")
    return MistralTokenizer.from_file(tmp_path / "tekken.json")


def test_tekken_gives_the_ids_of_mistral_common(tekken, tmp_path):
    ours = assert_reads_as(tmp_path, lambda text: tekken.instruct_tokenizer.tokenizer.encode(text, bos=True, eos=False))
    turns = [{"role": "user", "content": "Who sees the boats?"}]
    expected = tekken.encode_chat_completion(ChatCompletionRequest(messages=turns)).tokens
    assert ours.apply_chat_template(turns, add_generation_prompt=True, return_dict=False) == expected


def test_tekken_corrects_the_pattern_of_a_tokenizer_json_beside_it(tekken, tmp_path):
    standardize_tokenizer(tmp_path)
    wrong = json.loads((tmp_path / "tokenizer.json").read_bytes())
    wrong["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = PATTERNS["llama-bpe"]
    edit(tmp_path / "tokenizer.json", **wrong)
    text, reference = "'The 'then 'still", tekken.instruct_tokenizer.tokenizer
    expected = reference.encode(text, bos=True, eos=False)
    assert Tokenizer.from_str(json.dumps(wrong)).encode(text).ids != expected
    assert open_tokenizer(str(tmp_path)).encode(text) == expected


@pytest.mark.parametrize(
    ("made", "label"),
    [
        (lambda: byte_level("llama-bpe"), "LlamaTokenizerFast"),
        (lambda: byte_level("qwen2"), "GemmaTokenizer"),
        (lambda: byte_level("smollm"), "GPT2Tokenizer"),
        (lambda: byte_level("tekken"), "ClassOfItsOwn"),
        (prepending, "Qwen2Tokenizer"),
        (prepending, "LlamaTokenizer"),
    ],
)
def test_tokenizer_json_rules_whatever_the_label(made, label, tmp_path):
    made().save_pretrained(tmp_path)
    edit(tmp_path / "tokenizer_config.json", tokenizer_class=label)
    reference = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    ours = assert_reads_as(tmp_path, lambda text: reference.encode(text).ids, (*TEXTS, "a</s>so <unk>"))
    assert ours.get_vocab() == reference.get_vocab()


def test_a_true_label_stays_and_a_false_one_leaves_its_defaults(tmp_path):
    LlamaTokenizer(*pieces()).save_pretrained(tmp_path)
    config = {"tokenizer_class": "LlamaTokenizerFast"}
    assert corrected_tokenizer_config(tmp_path, config) == config
    prepending().save_pretrained(tmp_path)
    corrected = corrected_tokenizer_config(tmp_path, config | {"extra_special_tokens": ["<unk>"]})
    assert corrected == {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "padding_side": "left",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "unk_token": "<unk>",
        "additional_special_tokens": ["<unk>"],
    }


def test_a_tokenizer_that_was_saved_with_the_wrong_rules_is_refused(tmp_path):
    spoilt = byte_level("gpt-2")
    spoilt.backend_tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(split=False)
    spoilt.backend_tokenizer.decoder = decoders.Metaspace()
    spoilt.save_pretrained(tmp_path)
    with pytest.raises(UserError, match="into 'In1905,the"):
        open_tokenizer(str(tmp_path))


@pytest.mark.parametrize("name", ["tokenizer.model", "tekken.json", "tokenizer.json", "tokenizer_notes.txt"])
def test_a_file_that_is_no_tokenizer_is_named(name, tmp_path):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(UserError, match="has no tokenizer files" if name.endswith("txt") else f"Cannot read .*{name}"):
        open_tokenizer(str(tmp_path))


def test_released_packed_data_is_still_this_tokenizers(released):
    stated = json.loads((released / "packed" / "dsprune-index.json").read_bytes())["tokenizer"]
    assert identity(open_tokenizer(str(released / "dense")), True) | {"name": stated["name"]} == stated
