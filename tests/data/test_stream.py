import dataclasses
import random
from collections import Counter

import numpy as np
import pytest
import torch

from dsprune.data import Corpus, Mixture, holdout, index, packing
from dsprune.data.shuffle import keyed, shuffled
from dsprune.data.stream import Stream
from tests import tiny
from tests.data.helpers import (
    TEXT,
    corpus,
    in_every_layout,
    jsonl,
    stored,
    stored_documents,
    stored_text,
    text_in,
    texts,
    use,
    write,
)

LINES = tiny.sentences(400)


@pytest.mark.parametrize("seq_len", [50, 5000])
def test_an_epoch_is_the_text_cut_into_windows(tmp_path, monkeypatch, seq_len):
    monkeypatch.setattr(packing, "SHARD_TOKENS", 8192)
    stream = corpus(tmp_path, {"a.jsonl": texts(LINES)}).stream(seq_len, 0)
    text = [token for sample in stored(tmp_path / "corpus", "train") for token in sample]
    rows = len(text) // seq_len
    assert (stream.rows_per_epoch, stream.tokens_per_epoch) == (rows, rows * seq_len)
    batch = stream.read(range(rows))
    found = torch.cat([batch.input_ids, batch.labels[:, -1:]], 1).tolist()
    assert sorted(found) == sorted((text + text)[row * seq_len : (row + 1) * seq_len + 1] for row in range(rows))
    assert torch.equal(batch.labels[:, :-1], batch.input_ids[:, 1:])
    assert (batch.position_ids == torch.arange(seq_len)).all()
    assert batch.loss_mask.all()
    later = stream.read(range(7 * rows, 8 * rows)).input_ids
    assert not Counter(later.flatten().tolist()) - Counter(text)
    assert sorted(later.tolist()) != sorted(batch.input_ids.tolist())


def test_a_row_depends_on_its_number_and_the_seed_alone(tmp_path):
    rows = [10**15, 3, 4000, 0, 3]
    together = corpus(tmp_path, {"a.jsonl": texts(LINES)}).stream(32, 1).read(rows).input_ids
    apart = [Corpus(tmp_path / "corpus").stream(32, 1).read([row]).input_ids for row in rows]
    assert torch.equal(together, torch.cat(apart))
    other = Corpus(tmp_path / "corpus").stream(32, 2)
    assert not torch.equal(together, other.read(rows).input_ids)
    assert other.read([]).input_ids.shape == (0, 32)


def test_a_hundred_billion_tokens_open_without_reading_a_shard(tmp_path):
    shard = corpus(tmp_path, {"a.jsonl": texts(LINES)}).shards[0]
    absent = dataclasses.replace(shard, name="absent.tar", tokens=10**6)
    assert Stream([absent] * 100_000, 1000, 0).rows_per_epoch == 10**8


@pytest.mark.parametrize("size", [1, 2, 5, 16, 17, 1000])
def test_the_shuffle_is_a_permutation(size):
    assert sorted(shuffled(place, size, keyed(size)) for place in range(size)) == list(range(size))


def test_the_shuffle_mixes():
    size = 5000
    first, second = (np.array([shuffled(place, size, keyed(epoch)) for place in range(size)]) for epoch in (0, 1))
    for a, b in ((first, np.arange(size)), (first[1:], first[:-1]), (first, second)):
        assert abs(np.corrcoef(a, b)[0, 1]) < 0.05
    assert len(set(np.diff(first) % size)) > 0.6 * size  # 1 − 1/e for a random order


def test_documents_start_with_bos_if_the_tokenizer_adds_one(tmp_path):
    tokenizer = tiny.tokenizer(adds_bos=True)
    tokenizer.backend_tokenizer.enable_truncation(4)
    corpus(tmp_path, {"a.jsonl": texts(["One.", "<s>Twenty.</s>", "Thirty."])}, tokenizer)
    assert stored_text(tmp_path / "corpus") == "<s>One.</s><s>Twenty.</s><s>Thirty.</s>"


@pytest.mark.parametrize("form", ["packed", "in place", "ids without BOS"])
def test_every_window_begins_with_one_bos_and_no_target_is_lost(tmp_path, form):
    tokenizer, lines = tiny.tokenizer(adds_bos=True), [line[:45] for line in LINES[: 25 if form == "in place" else 200]]
    if form == "in place":
        index(write(tmp_path, in_every_layout(lines)["parquet text"]), tokenizer, tmp_path / "index")
        data = use(tmp_path / "index", run=tmp_path / "run", tokenizer=tokenizer)
    else:
        files = {"a.jsonl": texts(lines)} if form == "packed" else in_every_layout(lines)["megatron"]
        data = corpus(tmp_path, files, tokenizer)
    stream, text = data.stream(16, 0), text_in(data, "train") * 2
    rows = stream.read(range(stream.rows_per_epoch))
    starts = [start + (text[start + 1] == 0) for start in range(0, 16 * len(rows), 16)]
    assert sorted(rows.labels.tolist()) == sorted(text[start + 1 : start + 17] for start in starts)
    assert torch.equal(rows.labels[:, :-1], rows.input_ids[:, 1:])
    long = Mixture(data, None, 0, 16, 0).long_held_out(40)
    for batch in rows, stream.read(range(10**6, 10**6 + 50)), data.held_out(16, 999), data.sample(16, 999), long:
        assert (batch.input_ids[:, 0] == tokenizer("a").input_ids[0]).all()
        assert (batch.input_ids[:, 1] != tokenizer.bos_token_id).all()


def test_a_conversation_of_token_ids_begins_with_one_bos(tmp_path):
    records = [{"input_ids": ids, "labels": [-100] * (len(ids) - 1) + ids[-1:]} for ids in ([5, 6], [0, 7, 8])]
    rows = corpus(tmp_path, {"a.jsonl": jsonl(records)}, tiny.tokenizer(adds_bos=True)).sample(3, 99)
    assert sorted(zip(rows.input_ids.tolist(), rows.labels[:, 1].tolist(), strict=True)) == [
        ([0, 5, 6], 6),
        ([0, 7, 8], 8),
    ]


@pytest.mark.parametrize(("cap", "least", "most"), [(10**6, 0.02, 0.03), (1000, 0.001, 0.006)])
def test_nothing_held_out_is_trained_on_even_as_a_copy(tmp_path, monkeypatch, cap, least, most):
    monkeypatch.setattr(holdout, "MAX_TOKENS", cap)
    lines = random.Random(0).choices(tiny.sentences(3000), k=4000)
    corpus(tmp_path, {"a.jsonl": texts(lines)})
    training, held_out = (stored_documents(tmp_path / "corpus", split) for split in ("train", "held-out"))
    assert Counter(training) == Counter(line for line in lines if line not in held_out)
    assert least < 1 - len("".join(training)) / len("".join(lines)) < most
    assert len(held_out) == len(set(held_out))


def test_the_held_out_part_ignores_the_order_of_documents(tmp_path):
    forward = corpus(tmp_path / "a", {"a.jsonl": texts(LINES)})
    backward = corpus(tmp_path / "b", {"a.jsonl": texts(LINES[::-1])})
    assert torch.equal(forward.held_out(32, 200).input_ids, backward.held_out(32, 200).input_ids)
    assert [len(forward.held_out(32, tokens).lengths) for tokens in (1, 200)] == [1, 6]
    everything = forward.held_out(32, 10**9).input_ids
    assert len(everything) == sum(map(len, stored(tmp_path / "a", "held-out"))) // 32


def test_a_single_short_document_spares_its_end(tmp_path):
    data = corpus(tmp_path, {"a.txt": b"x" * 195 + b"tail"})
    held_out, training = data.held_out(256, 1000), data.stream(256, 0).read([0])
    assert TEXT.decode(held_out.input_ids[held_out.loss_mask]) == "tail</s>"
    assert TEXT.decode(training.input_ids[training.loss_mask]) == "x" * 195
    assert training.lengths.tolist() == [195]
