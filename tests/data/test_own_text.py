import json
import re

import pytest
import torch

from dsprune.data import Corpus, own_text_parts, prepare, write_own_text
from dsprune.data.sampling import Sampler
from dsprune.errors import UserError
from tests import tiny
from tests.data.helpers import CHAT, TEXT

MODEL = tiny.model(num_hidden_layers=1)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_confident_model_gives_the_stock_greedy_text(family):
    model = tiny.model(family, tie_word_embeddings=False)
    model.lm_head.weight.data *= 1e5
    ids = torch.tensor([[5, 6, 7], [9, 8, 7]])
    sampler, fresh = Sampler(model, 263, 16, seed=0), ids
    for _ in range(12):
        fresh = torch.tensor(sampler.next_tokens(fresh))[:, None]
        assert torch.equal(fresh[:, 0], model(ids, use_cache=False).logits[:, -1].argmax(-1))
        ids = torch.cat([ids, fresh], 1)


def test_tokens_are_drawn_at_temperature_one_from_the_real_vocabulary():
    start = torch.tensor([[5]])
    drawn = torch.tensor(Sampler(MODEL, 8, 2, seed=0).next_tokens(start.expand(20_000, 1)))
    expected = MODEL(start).logits[0, 0, :8].softmax(-1)
    torch.testing.assert_close(drawn.bincount() / len(drawn), expected, atol=0.012, rtol=0)


def test_a_part_does_not_depend_on_who_writes_it_or_when(tmp_path):
    write_own_text(MODEL, TEXT, tmp_path / "one", [0, 1], seq_len=8, seed=0)
    for parts in ([1], [0]):
        write_own_text(MODEL, TEXT, tmp_path / "two", parts, seq_len=8, seed=0)
    write_own_text(None, TEXT, tmp_path / "two", [0, 1], seq_len=8, seed=0)  # nothing is left for a model to do
    write_own_text(MODEL, TEXT, tmp_path / "reseeded", [0], seq_len=8, seed=1)
    assert contents(tmp_path / "one") == contents(tmp_path / "two")
    assert len({*contents(tmp_path / "one").values(), *contents(tmp_path / "reseeded").values()}) == 3


@pytest.mark.parametrize("tokenizer", [TEXT, tiny.tokenizer(adds_bos=True), CHAT], ids=["text", "bos", "chat"])
def test_the_parts_cover_the_budget(tmp_path, tokenizer):
    write_own_text(MODEL, tokenizer, tmp_path / "own", range(own_text_parts(4096, 32)), seq_len=32, seed=0)
    prepare([str(tmp_path / "own")], tokenizer, tmp_path / "corpus", field=None, tokens=4096)
    corpus = Corpus(tmp_path / "corpus")
    assert corpus.has_conversations == (tokenizer is CHAT)
    assert 4096 <= corpus.stream(32, 0).tokens_per_epoch <= 2 * 4096 + 256


def test_own_conversations_follow_the_template(tmp_path):
    write_own_text(MODEL, CHAT, tmp_path, [0], seq_len=96, seed=0)
    records = [json.loads(line) for line in (tmp_path / "part-000000.jsonl").read_text().splitlines()]
    names = {0: "B", 2: "T", 3: "E"}
    shapes = [
        "".join(names.get(token, "x") if scored else names.get(token, ".").lower() for token, scored in pairs)
        for pairs in (zip(record["input_ids"], record["loss_mask"], strict=True) for record in records)
    ]
    exchange = r"t\.{5,30}e\.t\.{10}x*E\."
    unfinished = r"(t\.*(e(\.(t\.*x*E?)?)?)?)?"
    assert all(re.fullmatch(f"b({exchange})*{unfinished}", shape) for shape in shapes)
    assert any(shape.count("E") > 1 for shape in shapes)


def test_a_row_too_short_for_the_template(tmp_path):
    with pytest.raises(UserError, match="Raise --seq-len"):
        write_own_text(MODEL, CHAT, tmp_path, [0], seq_len=16, seed=0)
