from pydoc_data.topics import topics

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from dsprune.data import index, pack
from dsprune.errors import UserError
from tests import tiny
from tests.data.helpers import TEXT, corpus, jsonl, megatron, npy, parquet, tar, write

PROSE = [
    " ".join(part.split())
    for name in ("execmodel", "objects", "naming", "import", "assignment")
    for part in topics[name].split("\n\n")
]


def trained(texts, marks_spaces):
    """Byte-level, as in GPT-2 and Qwen, or with SentencePiece's mark for a space, as in Mistral."""
    core = Tokenizer(models.BPE(unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Metaspace() if marks_spaces else pre_tokenizers.ByteLevel(False)
    core.decoder = decoders.Metaspace() if marks_spaces else decoders.ByteLevel()
    alphabet = [] if marks_spaces else pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=700, special_tokens=["</s>", "<unk>"], initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


PAIR = [trained(PROSE, marks_spaces) for marks_spaces in (False, True)]
FORMS = {
    "a.bin": lambda ids: megatron("a", ids),
    "a.parquet": lambda ids: {"a.parquet": parquet(input_ids=ids)},
    "a.tar": lambda ids: {"a.tar": tar({f"{at}.npy": npy(each) for at, each in enumerate(ids)})},
    "a.jsonl": lambda ids: {"a.jsonl": jsonl({"input_ids": each} for each in ids)},
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(("maker", "other"), [PAIR, PAIR[::-1]], ids=["bytes", "marks"])
def test_ids_in_range_from_another_tokenizer(tmp_path, name, maker, other):
    files = FORMS[name]([[*maker.encode(text), 0] for text in PROSE])
    corpus(tmp_path / "right", files, maker)
    with pytest.raises(UserError, match=f"{name}: the token ids look like another tokenizer's: .* pairs change"):
        corpus(tmp_path / "wrong", files, other)
    (pack if name == "a.jsonl" else index)(write(tmp_path, files), other, tmp_path / "out", trust_ids=True)


@pytest.mark.parametrize("tokenizer", PAIR)
def test_right_ids_that_were_made_in_unusual_ways(tmp_path, tokenizer):
    flat = tokenizer.encode(" ".join(PROSE))
    ways = {
        "cut anywhere": [flat[at : at + 23] for at in range(0, len(flat), 23)],
        "joined": [tokenizer.encode("Answer: ") + tokenizer.encode(text[:40]) for text in PROSE],
        "unknown letters": [tokenizer.encode(f"{text[:20]} 数据 😀{text[20:60]}") for text in PROSE],
        "one ending": [tokenizer.encode(text.replace(".", "") + ".") for text in PROSE],
    }
    for way, ids in ways.items():
        corpus(tmp_path / way, megatron("a", ids), tokenizer)


@pytest.mark.parametrize("name", FORMS)
def test_another_end_of_document_id(tmp_path, name):
    ids = [TEXT.encode(f"{line}Z") for line in tiny.sentences(40)]
    with pytest.raises(UserError, match=f"{name}: .* ends in id {ids[0][-1]}, which is 'Z' here"):
        corpus(tmp_path, FORMS[name](ids))


def test_foreign_ids_late_in_a_merged_file(tmp_path, monkeypatch):
    monkeypatch.setattr("dsprune.data.layouts.SPAN_BYTES", 2**15)
    monkeypatch.setattr("dsprune.data.tokenizer_check.MAX_DOCUMENTS", 2)
    ids = [tokenizer.encode(text) for tokenizer in PAIR for text in PROSE]
    with pytest.raises(UserError, match="another tokenizer's"):
        corpus(tmp_path, megatron("a", ids[: len(PROSE)] * 8 + ids[len(PROSE) :] * 8), PAIR[0])
