import subprocess
import sys
import threading
from collections import Counter

import pytest
import torch

from dsprune.data import Corpus, Mixture, Prefetcher, pack
from dsprune.errors import UserError
from tests.data.helpers import TEXT, epoch, in_every_layout, texts, use, write

SIZES = {"a": 100, "b": 300, "c": 900}


@pytest.fixture
def sources(tmp_path):
    """Packed, Parquet and Megatron data, each known by its letter."""
    lines = {letter: [letter.join(f"{letter}{at:04}{letter}") for at in range(size)] for letter, size in SIZES.items()}
    pack(write(tmp_path, {"raw.jsonl": texts(lines["a"])}), TEXT, tmp_path / "a")
    write(tmp_path / "b", in_every_layout(lines["b"])["parquet ids"])
    write(tmp_path / "c", in_every_layout(lines["c"])["megatron"])
    return [tmp_path / letter for letter in SIZES]


def letters(rows):
    return [next(character for character in TEXT.decode(row) if character in SIZES) for row in rows]


def test_each_source_has_its_share_and_its_own_epochs(tmp_path, sources):
    stream = use(*sources, run=tmp_path / "run", weights=[5, 3, 2], tokens=24_000).stream(24, 0)
    rows = stream.read(range(1000)).input_ids.tolist()
    whose = letters(rows)
    for first in range(0, 1000, 10):
        assert Counter(whose[first : first + 10]) == {"a": 5, "b": 3, "c": 2}
    for letter, source in zip(SIZES, sources, strict=True):
        alone = epoch(use(source, run=tmp_path / f"alone-{letter}"), 24)
        taken = [tuple(row) for row, its in zip(rows, whose, strict=True) if its == letter][: len(alone)]
        assert len(set(taken)) == len(taken)
        assert set(taken) <= set(map(tuple, alone))
        share = whose.count(letter)
        assert any(
            note.startswith(f"{source}: {share // 10}% ") and note.endswith(f"{share / len(alone):.2f} epochs")
            for note in stream.notes
        )


def test_without_weights_an_epoch_has_every_row_once(tmp_path, sources):
    rows = epoch(use(*sources, run=tmp_path / "run"), 24)
    assert len(set(map(tuple, rows))) == len(rows)
    assert Counter(letters(rows)) == pytest.approx({letter: size * 0.975 / 2 for letter, size in SIZES.items()}, abs=5)
    assert set(letters(rows[: len(rows) // 5])) == set(SIZES)


def test_even_a_rare_source_is_in_the_held_out_rows_and_none_is_trained_on(tmp_path, sources):
    data = use(*sources, run=tmp_path / "run", weights=[1e-3, 1, 3])
    assert Counter(letters(data.held_out(12, 12 * 9).input_ids)) == {"a": 1, "b": 2, "c": 6}
    held_out = [TEXT.decode(row) for row in data.held_out(12, 10**6).input_ids]
    assert len(set(held_out)) == len(held_out) > 30
    rows = use(*sources, run=tmp_path / "even", weights=[1, 1, 1]).stream(120, 0).read(range(600)).input_ids
    training = "".join(map(TEXT.decode, rows))
    assert not [document for document in held_out if document in training]


def test_any_layout_and_any_restart_give_the_same_rows(tmp_path, sources):
    use(*sources, run=tmp_path / "run", weights=[0.1, 0.2, 0.7])

    def opened():
        return Mixture(Corpus(tmp_path / "run"), None, 0, 24, seed=3)

    first, batch = 10**9, 6
    expected = opened().read(range(first, first + 4 * batch)).input_ids
    for step, ranks in enumerate([2, 3, 1, 8]):
        for rank in range(ranks):
            rows = range(step * batch + rank, (step + 1) * batch, ranks)
            assert torch.equal(opened().read([first + row for row in rows]).input_ids, expected[list(rows)])


def test_weights_are_part_of_the_data(tmp_path, sources):
    choices = [1, 1, 2], [0.25, 0.25, 0.5], [1, 2, 1], None
    prints = [use(*sources, run=tmp_path / str(at), weights=each).fingerprint for at, each in enumerate(choices)]
    assert [prints.index(each) for each in prints] == [0, 0, 2, 3]
    with pytest.raises(UserError, match="prepared with other --data-weights"):
        use(*sources, run=tmp_path / "0", weights=[1, 2, 1], begun=True)
    with pytest.raises(UserError, match=r"a\.bin is in the data twice"):
        use(sources[2], sources[2] / "a.bin", run=tmp_path / "twice", weights=[1, 1])


@pytest.mark.parametrize("weights", [[1], [1, 0], [1, -1], [1, float("nan")], [1, float("inf")]])
def test_bad_weights(tmp_path, weights):
    with pytest.raises(UserError, match="--data-weights"):
        use("a.txt", "b.txt", run=tmp_path / "run", weights=weights)


def test_rows_are_read_ahead_once_and_fail_only_when_asked_for():
    reads, reached_the_last = [], threading.Event()

    def read(rows):
        reads.append((rows[0], threading.current_thread() is threading.main_thread()))
        if rows[0] == 2:
            raise UserError("a bad shard")
        if rows[0] == 3:
            reached_the_last.set()
        return list(rows)

    steps, prefetcher = [range(step, step + 1) for step in range(4)], Prefetcher(read)
    assert prefetcher.read(steps[0], steps[1:]) == [0]
    assert reached_the_last.wait(30)
    assert prefetcher.read(steps[1], steps[2:]) == [1]
    with pytest.raises(UserError, match="a bad shard"):
        prefetcher.read(steps[2], steps[3:])
    assert prefetcher.read(range(9, 12), []) == [9, 10, 11]
    prefetcher.close()
    assert sorted(reads) == [(0, True), (1, False), (2, False), (3, False), (9, True)]


STUCK = """
import threading
from dsprune.data import Prefetcher, background

background.CLOSING_SECONDS = 0
stuck = threading.Event()

def read(rows):
    if rows[0] == 1:
        background.each(lambda _: (stuck.set(), threading.Event().wait()), [0, 1], remote=True)
    return rows[0]

prefetcher = Prefetcher(read)
prefetcher.read(range(1), [range(1, 2), range(2, 3)])
stuck.wait()
print(prefetcher.read(range(2, 3), []))
prefetcher.close()
"""


def test_a_stuck_read_blocks_neither_other_rows_nor_the_exit():
    assert subprocess.check_output([sys.executable, "-c", STUCK], timeout=120) == b"2\n"
