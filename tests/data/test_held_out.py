import re
import unicodedata

import numpy as np
import pytest

from dsprune.data import copies, holdout, index, pack, packing
from dsprune.data.documents import Tokens
from dsprune.data.likeness import Likeness
from dsprune.errors import UserError
from tests import tiny
from tests.data.helpers import (
    CHAT,
    TEXT,
    chats,
    conversations_in,
    corpus,
    documents,
    in_every_layout,
    notes,
    stored_documents,
    texts,
    use,
    write,
)

LINES = [f"N{number}: {line}" for number, line in enumerate(tiny.sentences(300))]
CHANGES = [
    "{}\n".format,
    "\ufeff  {}".format,
    str.upper,
    lambda line: line.replace(" ", "\u00a0 ").rstrip("."),
    lambda line: unicodedata.normalize("NFD", line),
]
COPIES = [CHANGES[number % len(CHANGES)](line) for number, line in enumerate(LINES)]


def numbers(found):
    return {int(re.search(r"N(\d+)", document)[1]) for document in found}


def assert_apart(data, total=300):
    held_out, training = (numbers(documents(data, split)) for split in ("held-out", "train"))
    assert len(held_out) >= 3
    assert training == set(range(total)) - held_out


@pytest.mark.parametrize("cap", [10**6, 600])
def test_near_copies_are_packed_on_one_side(tmp_path, monkeypatch, cap):
    monkeypatch.setattr(holdout, "MAX_TOKENS", cap)
    corpus(tmp_path, {"a.jsonl": texts(LINES + COPIES)})
    held_out, training = (numbers(stored_documents(tmp_path / "corpus", split)) for split in ("held-out", "train"))
    assert len(held_out) >= 3
    assert training == set(range(300)) - held_out


@pytest.mark.parametrize("layout", ["megatron", "parquet text", "tar ids"])
def test_near_copies_in_place_are_left_out_of_training(tmp_path, monkeypatch, layout):
    monkeypatch.setattr("dsprune.data.layouts.SPAN_BYTES", 70_000)
    write(tmp_path / "in", in_every_layout(LINES + COPIES[::-1][50:] + COPIES[-50:])[layout])
    index([str(tmp_path / "in")], TEXT, tmp_path / "index")
    data = use(tmp_path / "index", run=tmp_path / "run")
    assert_apart(data)
    assert "copies were left out" in notes(data)


@pytest.mark.parametrize("weights", [None, [1, 2, 1]])
def test_near_copies_across_sources(tmp_path, weights):
    pack(write(tmp_path, {"a.jsonl": texts(LINES)}), TEXT, tmp_path / "packed")
    write(tmp_path / "in", in_every_layout([f"{line} " for line in LINES])["megatron"])
    (raw,) = write(tmp_path, {"b.jsonl": texts(COPIES)})
    assert_apart(use(tmp_path / "packed", tmp_path / "in", raw, run=tmp_path / "run", weights=weights))


def test_conversations_that_another_source_holds_out(tmp_path):
    files = {f"{at}.jsonl": chats(line.split(":") for line in lines[:150]) for at, lines in enumerate((LINES, COPIES))}
    data = use(*write(tmp_path, files), run=tmp_path / "run", weights=[1, 1])
    stream = data.stream(400, 0)
    held_out, training = (
        numbers(CHAT.decode(rows.input_ids[row, start:stop]) for row, start, stop in conversations_in(rows))
        for rows in (data.held_out(400, 10**6), stream.read(range(2 * stream.rows_per_epoch)))
    )
    assert held_out
    assert training == set(range(150)) - held_out
    assert len(data.conversation_lengths()) == 2 * len(training)
    assert "dropped" not in notes(data)


def test_a_released_folder_is_searched_for_copies(tmp_path, released):
    tokenizer = tiny.tokenizer(tiny.CHAT_TEMPLATE, adds_bos=True)
    (raw,) = write(tmp_path, {"b.jsonl": texts(f"{line}\n" for line in tiny.sentences(600))})
    data = use(released / "packed", raw, run=tmp_path / "run", tokenizer=tokenizer)
    held_out, training = ({each.strip() for each in documents(data, split)} for split in ("held-out", "train"))
    assert len(held_out) > 16
    assert training == {f"<s>{line}" for line in tiny.sentences(600)} - held_out


def test_boilerplate_leaves_the_held_out_part_instead(tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "MAX_COPIES", 10)
    data = corpus(tmp_path, in_every_layout([each for line in LINES for each in (line, "Sign in")])["megatron"])
    assert "Sign in" not in documents(data, "held-out")
    assert documents(data, "train").count("Sign in") > 280


def test_a_family_stays_on_one_side(monkeypatch):
    monkeypatch.setattr(holdout, "MAX_TOKENS", 700)
    rng = np.random.default_rng(0)
    members = [Tokens(rng.integers(40, 90, 30), np.ones(30, bool), family=at // 3 + 1) for at in range(1500)]
    families = {"train": set(), "held-out": set()}
    for split, known in packing.with_holdout(members, Likeness(TEXT.backend_tokenizer)):
        families[split].add(known.document.family)
    assert len(families["held-out"]) >= 7
    assert families["train"] == set(range(1, 501)) - families["held-out"]


def test_only_short_runs_of_bytes_are_remembered():
    likeness = Likeness(TEXT.backend_tokenizer)
    for text in "ሁ", "ሁሂ" * 75:
        assert likeness.letters(np.array(TEXT.encode(text))) == text
    assert likeness.joined.cache_info().currsize == 1


LONG = [" ".join(tiny.sentences(30, seed)) for seed in range(20)]


@pytest.mark.parametrize("lines", [[*LONG, "TBD"], [*LONG, *["TBD"] * 300], ["TBD", " ".join(LONG)]], ids=len)
def test_enough_is_held_out_beside_a_stub(tmp_path, lines):
    data = corpus(tmp_path, {"a.jsonl": texts(lines)})
    data.check_size()
    assert 0.02 < data.held_out(64, 10**6).loss_mask.sum() / len("".join(LONG)) < 0.06


def test_data_is_too_small_below_the_stated_least(tmp_path):
    lines = [f"{number:015}" for number in range(128)]
    corpus(tmp_path / "enough", {"a.jsonl": texts(lines)}).check_size()
    with pytest.raises(UserError, match=r"a\.jsonl: the data is too small .* at least 2,048 tokens"):
        corpus(tmp_path / "little", {"a.jsonl": texts(lines[1:])}).check_size()
