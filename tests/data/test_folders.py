import os
import shutil

import pytest

from dsprune.data import index, inspect, pack
from dsprune.data.sources import find
from dsprune.data.splits import splits_of
from dsprune.errors import UserError
from tests import tiny
from tests.data.helpers import TEXT, documents, in_every_layout, notes, parquet, texts, use, write

LINES = [f"{number}: {line}" for number, line in enumerate(tiny.sentences(160))]
TRAIN, VALIDATION, TEST = LINES[:100], LINES[100:130], LINES[130:]
NEVER_OPENED = b"\0\xff not a file of any kind"


def everything(data):
    return sorted(documents(data, "train") + documents(data, "held-out"))


@pytest.mark.parametrize(
    "expected",
    [
        {"train/a.txt": "train", "train/test-pilots.txt": "train", "dev/a.txt": "validation", "Test/a.txt": "test"},
        {"data/train-00000-of-00002.parquet": "train", "data/test_sft-00000-of-00001-f72c.parquet": "test"},
        {"wiki.train.txt": "train", "wiki.valid.txt": "validation", "wiki.test.txt": "test", "all.txt": "other"},
        {"train_test_split/train.jsonl": "train", "train_test_split/eval.jsonl": "test", "web/a.jsonl": "train"},
        {"0.jsonl": "train", "1.jsonl": "train", "2.jsonl": "train", "val.jsonl": "validation"},
        {"alpaca.json": "train", "alpaca_test.json": "test"},
        {"contest.txt": "train", "devices.txt": "train", "latest.txt": "train", "the test pilot.txt": "train"},
        {"alpaca_train.json": "train", "alpaca_test.json": "test", "a.md": "train", "b.md": "train", "c.txt": "train"},
        {"sft_test.jsonl": "test", "sft_00.jsonl": "train", "sft_01.jsonl": "train"},
        {"chat_train_sft.jsonl": "train", "chat_test_gen.jsonl": "test"},
        {"trainset/a.jsonl": "train", "testset/a.jsonl": "test", "devdata/a.jsonl": "validation"},
        {"TrainData.csv": "train", "TestData.csv": "test"},
        {"train.jsonl": "train", "heldout.jsonl": "test", "holdout.jsonl": "test", "held_out.jsonl": "test"},
        {"train-text-00000.tar": "train", "held-out-text-00000.tar": "train"},
        dict.fromkeys(["a.md", "b.md", "c.md", "training.md", "testing.md"], "train"),
        {"train/a.md": "train", "test/a.md": "test"},
        {"wiki.jsonl": "train", "unit_test_generation.jsonl": "train"},
        {"web.jsonl": "train", "dev-notes.md": "train", "dev-diary.txt": "train"},
        {"train.jsonl": "train", "more.jsonl": "train"},
        {"test-0.jsonl": "train", "test-1.jsonl": "train"},
    ],
)
def test_names_of_splits(expected):
    assert dict(zip(expected, splits_of(list(expected)), strict=True)) == expected


@pytest.mark.parametrize("how", ["folder", "glob", "pack", "index", "ids", "packed splits"])
def test_each_split_has_its_use(tmp_path, how):
    leaked, source = [VALIDATION[0].upper() + "\n", *TRAIN], tmp_path / "in"
    write(source / "train", in_every_layout(leaked)["parquet ids" if how == "ids" else "parquet text"])
    write(source, {"validation/a.parquet": parquet(text=VALIDATION), "test/a.parquet": NEVER_OPENED})
    if how in ("pack", "index"):
        {"pack": pack, "index": index}[how]([str(source)], TEXT, source := tmp_path / "out")
    if how == "packed splits":
        for split in "train", "validation":
            pack([str(source / split)], TEXT, tmp_path / "out" / split)
        source = tmp_path / "out"
    data = use(source / "**/*.parquet" if how == "glob" else source, run=tmp_path / "run")
    if how == "packed splits":  # each has its own held-out part too
        assert set(documents(data, "train")) < set(TRAIN)
        assert set(documents(data, "held-out")) > set(VALIDATION)
        return
    assert (documents(data, "train"), documents(data, "held-out")) == (TRAIN, VALIDATION)
    assert notes(data).count("the test split (a.parquet) is not read") == 1
    assert data.sample(16, 10**6).input_ids.equal(data.held_out(16, 10**6).input_ids)


def test_without_a_validation_split_and_with_one_named_outright(tmp_path):
    write(tmp_path / "in", {"train.jsonl": texts(TRAIN), "test.jsonl": texts(TEST)})
    assert everything(use(tmp_path / "in", run=tmp_path / "a")) == sorted(TRAIN)
    assert everything(use(tmp_path / "in/test.jsonl", run=tmp_path / "b")) == sorted(TEST)
    both = tmp_path / "in/train.jsonl", tmp_path / "in/test.jsonl"
    assert set(everything(use(*both, run=tmp_path / "c", weights=[1, 1]))) == {*TRAIN, *TEST}
    assert everything(use(tmp_path / "in", run=tmp_path / "d", scoring=True)) == sorted(TEST)
    write(tmp_path / "in", {"dev.jsonl": texts(VALIDATION)})
    assert everything(use(tmp_path / "in", run=tmp_path / "d", scoring=True)) == sorted(VALIDATION)
    write(tmp_path / "in", {"train.jsonl": texts(VALIDATION)})
    with pytest.raises(UserError, match="every training document is a copy"):
        use(tmp_path / "in", run=tmp_path / "e")
    (tmp_path / "in/train.jsonl").unlink()
    with pytest.raises(UserError, match="none for training"):
        use(tmp_path / "in", run=tmp_path / "e")


def test_a_name_that_may_be_a_split_is_refused():
    with pytest.raises(UserError, match=r"gsm8k_test\.jsonl may be .* like web\.jsonl"):
        splits_of(["gsm8k_test.jsonl", "web.jsonl"])


@pytest.mark.parametrize("form", ["{}.jsonl", "sft_{}.jsonl", "{}/a.jsonl"])
def test_splits_that_the_shell_has_named(tmp_path, form):
    test, train, dev = write(tmp_path / "in", {form.format(it): texts(TEST) for it in ("test", "train", "dev")})
    web, other = write(tmp_path, {"in/web.jsonl": texts(TRAIN), "else/where/test.jsonl": texts(TRAIN)})
    found = find([dev, test, train, web, other])
    assert [[it.location for it in files] for files in (found.files, found.validation)] == [[train, web, other], [dev]]
    assert "the test split" in found.notes[1]
    assert [it.location for it in find([test, web]).files] == [test, web]
    assert [it.location for it in find([test, train], scoring=True).files] == [test]


def test_the_cache_of_the_datasets_library(tmp_path):
    names = ["dataset_info.json", "gsm8k-train.arrow", "gsm8k-test.arrow", *(f"cache-{at}.arrow" for at in "abc")]
    write(tmp_path, dict.fromkeys(names, NEVER_OPENED))
    assert [file.name for file in find([str(tmp_path)]).files] == ["gsm8k-train.arrow"]


@pytest.mark.parametrize("below", ["", "snapshots", "snapshots/*/*.jsonl"])
def test_one_snapshot_of_a_hub_cache_is_read(tmp_path, below):
    cache = tmp_path / "datasets--owner--name"
    write(cache, {"blobs/1": texts(TRAIN), "blobs/2": texts(TRAIN[:50] + TEST), "refs/main": b"aaa"})
    for revision, blob in ("aaa", "1"), ("bbb", "2"):
        (cache / "snapshots" / revision).mkdir(parents=True)
        (cache / "snapshots" / revision / "a.jsonl").symlink_to(f"../../blobs/{blob}")
    data = use(cache / below, run=tmp_path / "run")
    assert everything(data) == sorted(TRAIN)
    assert "unknown" not in notes(data)


@pytest.mark.parametrize("below", ["", "*", "**/*.json*", "**/*"])
def test_packed_copies_runs_and_models_in_the_data_folder_are_passed_over(tmp_path, released, below):
    folder = tmp_path / "in"
    pack(write(folder, {"a.jsonl": texts(TRAIN)}), TEXT, folder / "packed")
    for name in "finished", "budget", "dense", "teacher-cache", "megatron":
        shutil.move(released / name, folder / name)
    (folder / "loop").mkdir()
    if not below:
        (folder / "loop/back").symlink_to(folder)
    assert everything(use(folder / below, run=folder / "run")) == sorted(TRAIN)
    assert everything(use(folder / below, run=folder / "run", begun=True)) == sorted(TRAIN)


def test_a_packed_folder_is_left_out_only_if_it_is_known_to_be_a_copy(tmp_path, released):
    folder, raw = tmp_path / "in", {"a.jsonl": texts(TRAIN), "b.jsonl": texts(TEST)}
    pack(write(tmp_path / "raw", raw), TEXT, folder / "new")
    shutil.move(released / "packed", folder / "old")
    for files, expected in (
        ({"a.jsonl": texts(LINES * 9), os.fsdecode(b"caf\xe9.txt"): b"A remark."}, (2, ["new", "old"])),
        ({"a.jsonl": raw["a.jsonl"]}, (1, ["new", "old"])),
        (raw, (3, ["old"])),
    ):
        write(folder, files)
        found = find([str(folder)])
        assert (len(found.files), [path.rpartition("/")[2] for path in found.packed]) == expected


def test_an_index_beside_its_files_is_left_out(tmp_path):
    index(write(tmp_path, in_every_layout(TRAIN)["parquet text"]), TEXT, tmp_path / "index")
    assert not find([str(tmp_path)]).packed


def test_packed_data_beside_other_raw_files_is_used_and_its_own_are_read_once(tmp_path):
    raw = write(tmp_path, {"a.jsonl": texts(TRAIN), "in/b.jsonl": texts(TEST)})
    pack(raw[:1], TEXT, tmp_path / "in/packed")
    assert everything(use(tmp_path / "in", raw[0], run=tmp_path / "run")) == sorted(TRAIN + TEST)
    others = [line.replace("in all", "in sum") for line in TRAIN]  # in a file of the same name and size
    (namesake,) = write(tmp_path / "else", {"a.jsonl": texts(others)})
    assert everything(use(tmp_path / "in/packed", namesake, run=tmp_path / "run")) == sorted(TRAIN + others)


@pytest.mark.parametrize("folder", ["exp [v2]", "a {b,c} *"])
def test_a_pattern_under_a_folder_that_looks_like_one(tmp_path, monkeypatch, folder):
    write(tmp_path / folder, {"0.jsonl": texts(TRAIN), "1.jsonl": texts(TEST)})
    write(tmp_path / "exp 2", {"0.jsonl": NEVER_OPENED})
    for pattern in "*.jsonl", "{0..1}.jsonl", "[01].jsonl":
        assert "documents 130," in inspect([str(tmp_path / folder / pattern)], None)
    monkeypatch.chdir(tmp_path / folder)
    assert everything(use("*.jsonl", run=tmp_path / "run")) == sorted(TRAIN + TEST)
