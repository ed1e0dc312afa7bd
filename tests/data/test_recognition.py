import json
import os
import shutil

import pytest

from dsprune.data import Corpus, index, pack, stamps
from dsprune.errors import UserError
from tests import tiny
from tests.data.helpers import TEXT, documents, epoch, in_every_layout, notes, texts, use, write

LINES = [f"{number}: {line}" for number, line in enumerate(tiny.sentences(200))]
SOURCES = "raw", "ids", "packed", "index"
RELEASED_TOKENIZER = tiny.tokenizer(tiny.CHAT_TEMPLATE, adds_bos=True)


@pytest.fixture
def project(tmp_path):
    """Data of every kind, and a run on it."""
    folder = tmp_path / "project"
    write(folder / "raw", {"a.jsonl": texts(LINES[:25]), "b.jsonl": texts(LINES[25:50])})
    write(folder / "ids", in_every_layout(LINES[50:100])["parquet ids"])
    pack(write(tmp_path, {"c.jsonl": texts(LINES[100:150])}), TEXT, folder / "packed")
    index(write(folder / "web", in_every_layout(LINES[150:])["tar text"]), TEXT, folder / "index")
    again(folder)
    return folder


def again(folder, sources=SOURCES, **options):
    return use(*(folder / source for source in sources), run=folder / "run/data", **options)


def edit(path):
    """With the same size and time of writing."""
    before = path.stat()
    path.write_bytes(path.read_bytes().replace(b"30: ", b"03: "))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize("begun", [False, True])
def test_a_project_that_was_copied_elsewhere_goes_on(tmp_path, project, begun):
    first = Corpus(project / "run/data")
    expected = first.fingerprint, epoch(first, 500)
    moved = shutil.copytree(project, tmp_path / "else/where", copy_function=shutil.copyfile)
    shutil.rmtree(project)
    assert epoch(Corpus(moved / "run/data"), 500) == expected[1]  # as `eval` and `report` open it
    (moved / "ids/a.parquet").rename(moved / "renamed.parquet")
    (moved / "packed").rename(moved / "shards")
    (moved / "run/data/kept").touch()
    data = again(moved, ["raw", "renamed.parquet", "shards", "index"], begun=begun)
    assert (data.fingerprint, epoch(data, 500)) == expected
    assert (moved / "run/data/kept").exists()


CHANGES = {
    r"b\.jsonl has changed": lambda folder: edit(folder / "raw/b.jsonl"),
    r"new\.jsonl is not among": lambda folder: write(folder, {"raw/new.jsonl": texts(["More."])}) and None,
    r"b\.jsonl, which is not among": lambda folder: ["raw/a.jsonl", *SOURCES[1:]],
    "packed, which is not among": lambda folder: ["raw", "ids", "index"],
    r"other\.txt is not among": lambda folder: write(folder, {"other.txt": " ".join(LINES).encode()}),
}


@pytest.mark.parametrize("message", CHANGES)
def test_other_content_is_refused_once_begun_and_prepared_afresh_before(tmp_path, project, message):
    before = Corpus(project / "run/data").fingerprint
    sources = CHANGES[message](project) or SOURCES
    with pytest.raises(UserError, match=message):
        again(project, sources, begun=True)
    assert Corpus(project / "run/data").fingerprint == before
    fresh = use(*(project / source for source in sources), run=tmp_path / "fresh")
    assert again(project, sources).fingerprint == fresh.fingerprint != before


def test_a_begun_run_needs_only_the_files_that_it_reads_in_place(project):
    before = Corpus(project / "run/data").fingerprint
    shutil.rmtree(project / "raw")
    assert again(project, begun=True).fingerprint == before
    with pytest.raises(UserError, match="rwa: no such file"):
        again(project, ["rwa", *SOURCES[1:]], begun=True)
    with pytest.raises(UserError, match="raw: no such file"):
        again(project)
    shutil.rmtree(project / "ids")
    with pytest.raises(UserError, match=r"a\.parquet: no such file"):
        again(project, begun=True)


def test_a_large_file_is_read_in_part_and_doubted_before_a_run_begins(tmp_path, monkeypatch):
    monkeypatch.setattr(stamps, "WHOLE_BYTES", 100)
    monkeypatch.setattr(stamps, "BLOCK_BYTES", 4)
    (path,) = write(tmp_path, {"a.jsonl": texts(LINES)})
    before = use(path, run=tmp_path / "run").fingerprint
    edit(tmp_path / "a.jsonl")
    os.utime(path, (1, 1))
    assert use(path, run=tmp_path / "run", begun=True).fingerprint == before
    data = use(path, run=tmp_path / "run")
    assert LINES[30].replace("30: ", "03: ") in documents(data, "train") + documents(data, "held-out")


RELEASED = {
    "stopped-prune": ["text.jsonl", "chats.jsonl"],
    "stopped-cocurve": ["text.jsonl"],
    "calibrated": ["packed"],
    "cached": ["indexed"],
}


def resume(released, run, sources):
    paths = [released / source for source in sources]
    return use(*paths, run=released / run / "data", tokenizer=RELEASED_TOKENIZER, begun=True)


@pytest.mark.parametrize("run", RELEASED)
def test_released_runs_go_on_with_their_data_and_with_bos(tmp_path, released, run):
    recorded = json.loads((released / run / "run.json").read_text())["data"]
    as_it_is = Corpus(released / run / "data").held_out(64, 999).input_ids
    for _ in range(2):
        data = resume(released, run, RELEASED[run])
        assert data.fingerprint == recorded
        assert notes(data).count("had no BOS") == 1
    assert {row[0] for row in epoch(data)} == {0}
    assert data.held_out(64, 999).input_ids.equal(as_it_is)
    # So a fork holds out what its parent did, and a new run can borrow its curvature.
    paths = [released / source for source in RELEASED[run]]
    assert use(*paths, run=tmp_path / "new", tokenizer=RELEASED_TOKENIZER).fingerprint == recorded
    with pytest.raises(UserError, match=r"is not (among )?the data"):
        resume(released, run, write(tmp_path, {"text.jsonl": texts(tiny.sentences(600, seed=9))}))


def test_a_released_run_notices_an_edit_and_says_that_it_has_a_test_split(released):
    lines = tiny.sentences(600)
    for changed, message in ([*lines[:400], "Other words.", *lines[401:]], "has changed"), (lines[:-1], "has fewer"):
        write(released, {"text.jsonl": texts(changed)})
        with pytest.raises(UserError, match=rf"text\.jsonl {message}"):
            resume(released, "stopped-cocurve", ["text.jsonl"])
    (released / "text.jsonl").unlink()
    assert "test splits" not in notes(resume(released, "stopped-cocurve", ["text.jsonl"]))
    write(released / "in", {"train.jsonl": texts(lines), "test.jsonl": (released / "chats.jsonl").read_bytes()})
    assert "trained on validation and test splits" in notes(resume(released, "stopped-prune", ["in"]))


@pytest.mark.parametrize(
    ("first", "second", "most"),
    [
        ("test.jsonl", "train.jsonl", 8192),
        ("test.jsonl", "validation.jsonl", 2**22),
        ("gsm8k_test.jsonl", "web.jsonl", 2**22),
        ("datasets--a--b/snapshots/1/a.jsonl", "datasets--a--b/snapshots/2/a.jsonl", 2**22),
    ],
)
def test_a_released_run_goes_on_with_files_that_a_new_one_leaves_out(released, monkeypatch, first, second, most):
    monkeypatch.setattr("dsprune.data.unstamped.MAX_TOKENS", most)
    lines, recorded = tiny.sentences(600), json.loads((released / "stopped-cocurve/run.json").read_text())["data"]
    write(released / "in", {first: texts(lines[:500]), second: texts(lines[500:])})
    assert resume(released, "stopped-cocurve", ["in"]).fingerprint == recorded
