import re

import pytest
import torch

from dsprune.data import Mixture, OwnText
from dsprune.data.sampling import Sampler, draw
from dsprune.data.writing import Writer
from dsprune.errors import UserError
from tests import tiny
from tests.data.helpers import CHAT, TEXT, corpus, texts

MODEL = tiny.model(num_hidden_layers=1)


def written(folder, tokenizer=TEXT, seq_len=32, tokens=1024, seed=0, share=slice(None)):
    own = OwnText(folder, seq_len=seq_len, tokens=tokens, seed=seed)
    writer = Writer(own, tokenizer, can_chat=tokenizer is CHAT, alone=True)
    for _ in writer.write(MODEL, writer.missing_parts()[share]):
        pass
    return own


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_cold_sampler_gives_the_stock_greedy_text(family):
    model = tiny.model(family, tie_word_embeddings=False)
    ids = torch.tensor([[5, 6, 7], [9, 8, 7]])
    sampler, fresh = Sampler(model, 263), ids
    for _ in range(40):
        fresh = torch.tensor(sampler.next_tokens(fresh, torch.rand(2), torch.full([2], 1e-6)))[:, None]
        assert torch.equal(fresh[:, 0], model(ids, use_cache=False).logits[:, -1].argmax(-1))
        ids = torch.cat([ids, fresh], 1)


def test_tokens_are_drawn_at_their_temperature_from_the_real_vocabulary():
    start, count = torch.tensor([[5]]), 2000
    drawn = Sampler(MODEL, 8).next_tokens(start.expand(count, 1), torch.arange(count) / count, torch.full([count], 0.7))
    expected = (MODEL(start).logits[0, 0, :8] / 0.7).softmax(-1)
    torch.testing.assert_close(torch.tensor(drawn).bincount() / count, expected, atol=0.001, rtol=0)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 3e-4), (torch.bfloat16, 2e-3)])
def test_drawing_by_blocks_follows_the_distribution(dtype, tolerance):
    torch.manual_seed(0)
    probabilities = (3 * torch.randn(300)).index_fill(0, torch.arange(64, 130), -torch.inf).softmax(0)
    drawn = draw(probabilities.to(dtype).expand(5000, -1), torch.arange(5000) / 5000).bincount(minlength=300)
    torch.testing.assert_close(drawn / 5000, probabilities, atol=tolerance, rtol=0)
    assert not drawn[64:130].any()


def test_a_part_does_not_depend_on_who_writes_it_or_when(tmp_path):
    written(tmp_path / "one")
    for share in slice(1, None, 2), slice(None):
        written(tmp_path / "two", share=share)
    written(tmp_path / "reseeded", seed=1)
    assert contents(tmp_path / "one") == contents(tmp_path / "two")
    assert len({*contents(tmp_path / "one").values(), *contents(tmp_path / "reseeded").values()}) == 2 * (4 + 2)


@pytest.mark.parametrize("seq_len", [32, 1025])
def test_rows_cover_the_budget_and_hold_nothing_that_is_held_out(tmp_path, seq_len):
    own = written(tmp_path, tiny.tokenizer(adds_bos=True), seq_len, tokens=4000)
    rows, later = (own.read(range(epoch * own.rows, (epoch + 1) * own.rows)) for epoch in (0, 1))
    assert 4000 <= rows.lengths.sum() == rows.loss_mask.sum() < 4000 + seq_len
    assert sorted(rows.input_ids.tolist()) == sorted(later.input_ids.tolist())
    starts = rows.position_ids[:, : own.tokens_per_row] == 0
    assert (rows.input_ids[:, : own.tokens_per_row][starts] == 0).all()
    assert torch.equal(rows.labels[:, : own.length - 1], rows.input_ids[:, 1 : own.length])
    long = Mixture(None, own, 1, seq_len, 0).long_held_out(seq_len + 50)
    assert (long.input_ids[:, 0] == 0).all()
    held_out = own.held_out()
    assert TEXT.decode(held_out["arithmetic"].input_ids[0]) != TEXT.decode(held_out["code"].input_ids[0])
    if seq_len > 32:  # short rows can be all opening
        assert not any(row in rows.input_ids.tolist() for kind in held_out.values() for row in kind.input_ids.tolist())


def test_each_kind_opens_as_its_name_says(tmp_path):
    opened = {kind: TEXT.batch_decode(rows.input_ids) for kind, rows in written(tmp_path).held_out().items()}
    assert any(text.startswith("def ") for text in opened["code"])
    assert not all(text[:12].isascii() for text in opened["languages"])
    sums = [match for text in opened["arithmetic"] if (match := re.match(r"(\d+) \+ (\d+) = (\d+)\n", text))]
    assert sums
    assert all(int(match[1]) + int(match[2]) == int(match[3]) for match in sums)


def test_own_conversations_follow_the_template(tmp_path):
    own = written(tmp_path, CHAT, seq_len=160)
    rows, names = own.held_out()["chat"], {0: "B", 2: "T", 3: "E"}
    shapes = [
        "".join(names.get(token, "x") if scored else names.get(token, ".").lower() for token, scored in pairs)
        for pairs in (
            zip(ids, [False, *mask], strict=False)
            for ids, mask in zip(rows.input_ids.tolist(), rows.loss_mask.tolist(), strict=True)
        )
    ]
    exchange = r"t\.{5,52}e\.t\.{10}x*E\."
    unfinished = r"(t\.*(e(\.(t\.*x*E?)?)?)?)?"
    assert all(re.fullmatch(f"b({exchange})*{unfinished}", shape) for shape in shapes)
    assert any(shape.count("E") > 1 for shape in shapes)


def test_a_row_too_short_for_the_template(tmp_path):
    with pytest.raises(UserError, match="Raise --seq-len"):
        written(tmp_path, CHAT, seq_len=16)


def test_a_damaged_part_is_named(tmp_path):
    own = written(tmp_path)
    (tmp_path / "part-000000.safetensors").write_bytes(b"cut")
    with pytest.raises(UserError, match="part-000000"):
        own.read([0])


def test_a_mixture_has_every_row_of_both_once_in_any_order_of_asking(tmp_path):
    own, data = written(tmp_path / "own"), corpus(tmp_path, {"a.jsonl": texts(tiny.sentences(200))})
    mixture = Mixture(data, own, 0.25, 32, seed=0)
    rows = mixture.read(range(40)).input_ids
    is_own = torch.arange(40) % 4 == 3
    assert torch.equal(rows[is_own], own.read(range(10)).input_ids)
    assert torch.equal(rows[~is_own], data.stream(32, 0).read(range(30)).input_ids)
    assert torch.equal(mixture.read([7, 2, 39, 0]).input_ids, rows[[7, 2, 39, 0]])
    assert [each.read([]).input_ids.shape for each in (mixture, Mixture(None, own, 1, 32, 0))] == [(0, 32)] * 2
