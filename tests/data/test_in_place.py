import fcntl
import json
import os
import signal
import time
import warnings
from multiprocessing import get_context

import numpy as np
import pytest
import torch

from dsprune.data import check_sources, index, indexing, inspect, layouts, preparing, readers, stretches
from dsprune.data.shuffle import keyed, shuffled_nearby
from dsprune.data.sources import find
from dsprune.data.stream import Stream
from dsprune.errors import UserError
from tests import tiny
from tests.data.helpers import (
    TEXT,
    corpus,
    documents,
    epoch,
    in_every_layout,
    megatron,
    npy,
    parquet,
    tar,
    turns,
    use,
    write,
)

LINES = [f"{number}: {line}" for number, line in enumerate(tiny.sentences(400))]
LINES[100] = "".join(tiny.sentences(200, seed=1))  # spans several samples
LAYOUTS = in_every_layout(LINES)
ENDED = [[*TEXT.encode(line), 1] for line in LINES]


def indexed(tmp_path, files, **options):
    write(tmp_path / "in", files)
    index([str(tmp_path / "in")], TEXT, tmp_path / "index", **options)
    return use(tmp_path / "index", run=tmp_path / "run")


def joined(shards):
    """A single row that is as long as the shards has all their tokens in order."""
    return Stream(shards, max(2, sum(shard.tokens for shard in shards)), 0).read([0]).input_ids[0].tolist()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_document_is_trained_on_or_held_out(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(layouts, "SPAN_BYTES", 20_000)
    monkeypatch.setattr("dsprune.data.in_place.LARGE_TOKENS", 8192)
    monkeypatch.setattr(stretches, "MIN_STRETCH_TOKENS", 500)
    data = indexed(tmp_path, LAYOUTS[layout])
    assert joined(data.shards) == [token for ids in ENDED for token in ids]
    ids = joined([shard for shard in data.shards if shard.split == "train"])
    assert 0.02 < 1 - len(ids) / sum(map(len, ENDED)) < 0.06
    assert sorted(epoch(data, 500)) == sorted(ids[at : at + 500] for at in range(0, len(ids) - 499, 500))
    assert (tmp_path / "index/samples.idx").stat().st_size < 1000  # no copy of the tokens


@pytest.mark.parametrize("layout", LAYOUTS)
def test_held_out_documents_are_whole_and_spread_over_the_files(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(stretches, "MIN_STRETCH_TOKENS", 100)
    lines = LINES[101:]
    halves = {"1": in_every_layout(lines[:150])[layout], "2": in_every_layout(lines[150:])[layout]}
    data = indexed(tmp_path, {half + name: halves[half][name] for half in halves for name in halves[half]})
    held_out, training = (documents(data, split) for split in ("held-out", "train"))
    assert training == [line for line in lines if line not in held_out]
    assert {lines.index(line) // 100 for line in held_out} == {0, 1, 2}


@pytest.mark.parametrize("dtype", [np.uint16, np.int32])
def test_what_megatron_itself_writes(tmp_path, monkeypatch, dtype):
    with warnings.catch_warnings(action="ignore"):
        from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    def build(name, sequences):
        builder = IndexedDatasetBuilder(str(tmp_path / f"{name}.bin"), dtype)
        for ids in ENDED:
            for sequence in sequences(ids):
                builder.add_item(torch.tensor(sequence))
            builder.end_document()
        builder.finalize(str(tmp_path / f"{name}.idx"))

    build("a", lambda ids: [ids])
    build("sentences", lambda ids: [ids[:9], ids[9:]])
    if dtype == np.uint16:
        assert {name: (tmp_path / name).read_bytes() for name in LAYOUTS["megatron"]} == LAYOUTS["megatron"]
    expected = epoch(indexed(tmp_path, LAYOUTS["megatron"]))
    for name in "sentences", "sentences.bin", "sentences.idx", "sentences.*":
        assert epoch(use(tmp_path / name, run=tmp_path / f"run of {name[-1]}")) == expected
    monkeypatch.setattr("dsprune.data.megatron.DOCUMENTS_AT_ONCE", 7)
    monkeypatch.setattr("dsprune.data.megatron.MAX_PIECE_BYTES", 1024)
    (file,) = find([str(tmp_path / "sentences")]).files
    pieces = list(readers.read(file, file.location, None))
    assert [token for piece in pieces for token in [*piece.ids.tolist(), None][: len(piece.ids) + piece.closes]] == [
        token for ids in ENDED for token in [*ids, None]
    ]


BIN, IDX = LAYOUTS["megatron"].values()
CHAT_IDS = {"input_ids": [[5, 6, 7]] * 9, "labels": [[-100, 6, 7]] * 9}
REFUSED = {
    "a.bin is cut off": {"a.bin": BIN[:-2], "a.idx": IDX},
    "a.idx is cut off": {"a.bin": BIN, "a.idx": IDX[:-8]},
    "a.idx is not the index": {"a.bin": BIN, "a.idx": b"other"},
    "a.idx has Megatron's format version 2": {"a.bin": BIN, "a.idx": IDX[:9] + b"\2" + IDX[10:]},
    "a.idx: the tokens are not whole numbers": {"a.bin": BIN, "a.idx": IDX[:17] + b"\7" + IDX[18:]},
    "a.bin: .* there is no .*a.idx": {"a.bin": BIN},
    "b.bin: no such file": {"a.bin": BIN, "a.idx": IDX, "b.idx": IDX},
    "a.bin, from byte .*: token id 260 is outside": megatron("a", [*ENDED, [260]]),
    "a.parquet, row 401: token id 260": {"a.parquet": parquet(input_ids=[*ENDED, [260]])},
    "a.parquet, row 1: .*whole numbers": {"a.parquet": parquet(input_ids=[[5, None]])},
    "a.parquet, row 1: this is a conversation": {"a.parquet": parquet(**CHAT_IDS)},
    "a.parquet, row 1: .*only text is used in place": {"a.parquet": parquet(messages=[turns("a", "b")])},
    "b.parquet: the file holds no text": LAYOUTS["parquet text"] | {"b.parquet": parquet(text=[" "])},
    "a.tar: the file is cut off": {"a.tar": LAYOUTS["tar text"]["a.tar"][:20480]},
    "a.jsonl: only Megatron": {"a.jsonl": b"{}"},
    "a.tar.gz: only Megatron": {"a.tar.gz": b"a"},
    "a.tar: too little data": {"a.tar": tar({"0.txt": b"a"})},
}


@pytest.mark.parametrize("message", REFUSED)
def test_files_that_cannot_be_indexed_are_named(tmp_path, message):
    with pytest.raises(UserError, match=message):
        indexed(tmp_path, REFUSED[message])
    assert not (tmp_path / "index").exists()


def test_a_row_group_beyond_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(layouts, "MAX_GROUP_BYTES", 10_000)
    with pytest.raises(UserError, match=r"a\.parquet: a row group .* limited to 10,000"):
        indexed(tmp_path, LAYOUTS["parquet text"])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_file_that_changed_is_named(tmp_path, layout):
    data = indexed(tmp_path, LAYOUTS[layout])
    name, content = next(iter(LAYOUTS[layout].items()))
    edited = in_every_layout([*LINES[:300], LINES[300].replace("300", "030"), *LINES[301:]])[layout][name]
    assert len(edited) == len(content)
    for changed in edited, bytes(len(content)), content[: len(content) // 2]:
        write(tmp_path / "in", {name: changed})
        with pytest.raises(UserError, match=f"{name} (is cut off or )?has changed"):
            epoch(data, 2000)
    with pytest.raises(UserError, match=f"{name} is cut off or has changed"):
        use(tmp_path / "index", run=tmp_path / "run")
    (tmp_path / "in" / name).unlink()
    with pytest.raises(UserError, match=f"{name}: no such file"):
        epoch(data, 2000)


def test_an_index_is_for_one_version_and_one_tokenizer(tmp_path):
    indexed(tmp_path, LAYOUTS["tar text"])
    assert f"⟦{LINES[0][:50]}" in inspect([str(tmp_path / "index")], None)
    larger = tiny.tokenizer()
    larger.add_tokens(["Ada"])
    with pytest.raises(UserError, match="another vocabulary"):
        use(tmp_path / "index", tokenizer=larger, run=tmp_path / "other")
    with pytest.raises(UserError, match=r"a\.tar is in the data twice"):
        use(tmp_path / "index", tmp_path / "in", run=tmp_path / "other")
    listing = tmp_path / "index/dsprune-index.json"
    listing.write_text(json.dumps(json.loads(listing.read_text()) | {"version": 3}))
    with pytest.raises(UserError, match="format version 3"):
        check_sources([str(tmp_path / "index")])


def test_megatron_data_without_ends_is_pointed_out(tmp_path):
    data = indexed(tmp_path, megatron("a", [ids[:-1] for ids in ENDED]))
    assert "no end-of-text token in 1 files" in data.stream(8, 0).notes[0]


@pytest.mark.parametrize(
    ("files", "copied_bytes", "tokens", "made"),
    [
        (LAYOUTS["megatron"], 10**9, 1, "index-0"),
        (LAYOUTS["parquet ids"], 10**9, 1, "index-0"),
        (LAYOUTS["tar ids"], 10**9, 1, "index-0"),
        (LAYOUTS["parquet text"], 10**9, 10**9, "packed-0"),
        (LAYOUTS["parquet text"], 1000, 1000, "packed-0"),
        (LAYOUTS["parquet text"], 1000, 10**9, "index-0"),
        ({"a.parquet": parquet(input_ids=[[5, 6], [5, 7]], labels=[[-100, 6], [-100, 7]])}, 10, 10**9, "packed-0"),
    ],
)
def test_what_a_run_indexes_and_what_it_packs(tmp_path, monkeypatch, files, copied_bytes, tokens, made):
    monkeypatch.setattr(preparing, "MAX_COPIED_BYTES", copied_bytes)
    monkeypatch.setattr(preparing, "MIN_TOKENS_READ", 0)
    corpus(tmp_path, files, tokens=tokens)
    assert sorted(path.name for path in (tmp_path / "corpus").iterdir()) == ["corpus.json", made]


@pytest.mark.parametrize(("size", "run", "at_once"), [(1, 5, 2), (100, 10, 3), (103, 10, 4), (7, 10, 32)])
def test_the_local_shuffle_is_a_permutation(size, run, at_once):
    order = [shuffled_nearby(place, size, keyed(size), run, at_once) for place in range(size)]
    assert sorted(order) == list(range(size))
    assert len({item // run for item in order[: run * at_once]}) <= at_once


@pytest.mark.parametrize("kind", ["parquet", "tar"])
def test_large_blocks_are_read_a_few_times_an_epoch_in_little_memory(tmp_path, monkeypatch, kind):
    blocks = [[*[40 + number] * 39_999, 1] for number in range(40)]
    members = {f"{number}.npy": npy(np.array(ids, np.int32)) for number, ids in enumerate(blocks)}
    data = indexed(tmp_path, {f"a.{kind}": parquet(1, input_ids=blocks) if kind == "parquet" else tar(members)})
    monkeypatch.setattr("dsprune.data.in_place.MAX_RUNS_AT_ONCE", 4)
    layout, method, reads = *((layouts.Parquet, "group") if kind == "parquet" else (layouts.Tar, "fetch")), []
    original = getattr(layout, method)
    monkeypatch.setattr(layout, method, lambda *args: reads.append(1) or original(*args))
    stream = data.stream(1000, 0)
    batches = [stream.read(range(row, row + 20)).input_ids for row in range(0, stream.rows_per_epoch - 20, 20)]
    assert 60 < len(reads) < 200  # some were dropped and read again, but nothing like once for each of 1,560 rows
    assert np.mean([len(batch[:, 0].unique()) for batch in batches]) > 4


PARTS = {f"{number}.tar": in_every_layout(LINES[number::6])["tar text"]["a.tar"] for number in range(6)}


def test_a_killed_build_goes_on_and_gives_the_same_index(tmp_path, monkeypatch):
    expected = indexed(tmp_path, PARTS, workers=1)
    sources, out, scan = [str(tmp_path / "in")], tmp_path / "killed", indexing.scan
    monkeypatch.setattr(indexing, "MIN_PARALLEL_BYTES", 0)

    def recorded(span, **options):
        (tmp_path / f"{span.layout.file.name}.scanned").touch()
        return scan(span, **options)

    def stuck_at_the_fifth(span, **options):
        return time.sleep(60) if span.layout.file.name >= "4" else scan(span, **options)

    monkeypatch.setattr(indexing, "scan", stuck_at_the_fifth)
    build = get_context("fork").Process(target=index, args=(sources, TEXT, out), kwargs={"workers": 2})
    build.start()
    journal = tmp_path / ".killed.partial/journal.jsonl"
    while build.is_alive() and not (journal.exists() and journal.read_bytes().count(b"\n") == 4):
        time.sleep(0.01)
    with pytest.raises(UserError, match="Another command is writing"):
        index(sources, TEXT, out)
    os.kill(build.pid, signal.SIGKILL)
    with (tmp_path / ".killed.lock").open() as lock, journal.open("ab") as file:
        fcntl.flock(lock, fcntl.LOCK_EX)  # is free once the workers have followed their parent
        file.write(b'\n{"cut sh')
    build.join()
    os.utime(tmp_path / "in/0.tar", (0, 0))
    monkeypatch.setattr(indexing, "scan", recorded)
    index(sources, TEXT, out, workers=2)
    assert sorted(path.name[0] for path in tmp_path.glob("*.scanned")) == ["0", "4", "5"]
    resumed = use(out, run=tmp_path / "resumed")
    assert (resumed.fingerprint, epoch(resumed, 2000)) == (expected.fingerprint, epoch(expected, 2000))


def test_a_run_that_was_stopped_while_indexing_goes_on(tmp_path, monkeypatch):
    write(tmp_path / "in", megatron("a", ENDED[:200]) | megatron("b", ENDED[200:]))
    scan, scanned = indexing.scan, []

    def stopped_once(span, **options):
        scanned.append(span.layout.file.name)
        if len(scanned) == 2:
            raise KeyboardInterrupt
        return scan(span, **options)

    monkeypatch.setattr(indexing, "scan", stopped_once)
    with pytest.raises(KeyboardInterrupt):
        use(tmp_path / "in", run=tmp_path / "run")
    assert sum(shard.tokens for shard in use(tmp_path / "in", run=tmp_path / "run").shards) == sum(map(len, ENDED))
    assert scanned == ["a.bin", "b.bin", "b.bin"]
