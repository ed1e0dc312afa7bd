import json
import os
import shutil
import stat
import tarfile

import pytest
from transformers import AutoTokenizer

from dsprune import files
from dsprune.data import check_sources, index, inspect, pack, packing
from dsprune.errors import UserError
from tests import tiny
from tests.data.helpers import CHAT, TEXT, chats, corpus, in_every_layout, stored_documents, texts, use, write

LINES = tiny.sentences(300)
MIXED = texts(LINES) + chats((line[:9], line[9:]) for line in LINES[:50])


@pytest.fixture
def packed(tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "SHARD_TOKENS", 8192)
    pack(write(tmp_path, {"a.jsonl": MIXED}), CHAT, tmp_path / "packed")
    return tmp_path / "packed"


def test_shards_are_webdataset_tars(packed):
    with tarfile.open(packed / "train-chat-00000.tar") as archive:
        assert archive.getnames()[:3] == [
            "train-chat-00000-0000000.tokens.npy",
            "train-chat-00000-0000000.loss_mask.npy",
            "train-chat-00000-0000001.tokens.npy",
        ]


def test_any_number_of_workers_writes_the_same_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr("dsprune.data.encoding.BATCH_TOKENS", 100)
    sources = write(tmp_path, {"a.jsonl": MIXED})
    for workers in (1, 3):
        pack(sources, CHAT, tmp_path / str(workers), workers=workers)
    one, three = ({path.name: path.read_bytes() for path in (tmp_path / name).glob("*.*")} for name in "13")
    assert one == three


def test_a_packed_folder_is_used_in_place_and_equals_its_raw_data(tmp_path, packed):
    in_place = use(packed, run=tmp_path / "run")
    assert [path.name for path in (tmp_path / "run").iterdir()] == ["corpus.json"]
    assert in_place.fingerprint == corpus(tmp_path / "raw", {"a.jsonl": MIXED}).fingerprint
    assert in_place.fingerprint != corpus(tmp_path / "other", {"a.jsonl": MIXED.replace(b"Ada", b"Adb", 1)}).fingerprint


def test_some_shards_of_a_packed_folder_beside_raw_data(tmp_path, packed):
    raw = write(tmp_path, {"b.jsonl": texts(["a" * 15, "b"])})
    some = use(packed / "train-text-{00000..00001}.tar", *raw, run=tmp_path / "run")
    assert some.stream(16, 0).tokens_per_epoch == 2 * 8192 + 16


def test_another_tokenizer_or_template_is_refused(tmp_path, packed):
    larger = tiny.tokenizer(tiny.CHAT_TEMPLATE)
    larger.add_tokens(["Ada"])
    for tokenizer, cause in ((larger, "vocabulary"), (TEXT, "chat template")):
        with pytest.raises(UserError, match=f"another {cause}"):
            use(packed, tokenizer=tokenizer, run=tmp_path / "run")
    pack(write(tmp_path, {"text.jsonl": texts(LINES)}), CHAT, tmp_path / "text")
    use(tmp_path / "text", tokenizer=TEXT, run=tmp_path / "run")


def test_resuming_needs_no_raw_file_and_survives_a_move(tmp_path):
    first = corpus(tmp_path, {"a.jsonl": MIXED})
    (tmp_path / "a.jsonl").unlink()
    (tmp_path / "corpus").rename(tmp_path / "moved")
    assert use(tmp_path / "a.jsonl", run=tmp_path / "moved", begun=True).fingerprint == first.fingerprint


def test_resuming_notices_repacked_data(tmp_path, packed):
    use(packed, run=tmp_path / "run")
    shutil.rmtree(packed)
    pack(write(tmp_path, {"a.jsonl": texts(LINES)}), CHAT, packed)
    with pytest.raises(UserError, match="packed has changed"):
        use(packed, run=tmp_path / "run", begun=True)


@pytest.mark.parametrize("name", ["train-text-00001.tar", "train-chat-00000.idx", "dsprune-index.json"])
def test_cut_off_shards_are_named_early(packed, name):
    (packed / name).write_bytes((packed / name).read_bytes()[:-30])
    with pytest.raises(UserError, match=f"{name} is cut off"):
        check_sources([str(packed)])


def test_a_flipped_bit_is_named_when_it_is_read(tmp_path, packed):
    content = bytearray((packed / "train-text-00001.tar").read_bytes())
    content[2000] ^= 1
    (packed / "train-text-00001.tar").write_bytes(content)
    stream = use(packed, run=tmp_path / "run").stream(128, 0)
    with pytest.raises(UserError, match=r"train-text-00001\.tar.*damaged"):
        stream.read(range(stream.rows_per_epoch))


def test_a_later_format_is_refused(packed):
    listing = packed / "dsprune-index.json"
    listing.write_text(json.dumps(json.loads(listing.read_text()) | {"version": 3}))
    with pytest.raises(UserError, match="format version 3"):
        check_sources([str(packed)])


def test_nothing_is_overwritten(tmp_path):
    sources = write(tmp_path, {"a.jsonl": MIXED, "theirs/notes": b"mine"})[:1]
    for out in ("theirs", "theirs/notes", "theirs/notes/below"):
        with pytest.raises(UserError, match=out):
            pack(sources, CHAT, tmp_path / out)
    assert [path.read_bytes() for path in (tmp_path / "theirs").iterdir()] == [b"mine"]


@pytest.mark.parametrize("build", [pack, index])
def test_a_second_command_with_the_same_out_is_refused(tmp_path, monkeypatch, build):
    sources, publish = write(tmp_path, in_every_layout(LINES)["parquet text"]), files.publish

    def with_a_rival(path):
        for rival in pack, index:
            with pytest.raises(UserError, match="Another command is writing"):
                rival(sources, TEXT, tmp_path / "out")
        publish(path)

    monkeypatch.setattr(files, "publish", with_a_rival)
    build(sources, TEXT, tmp_path / "out")
    monkeypatch.undo()
    assert sum(shard.tokens for shard in use(tmp_path / "out", run=tmp_path / "run").shards) == sum(
        len(line.encode()) + 1 for line in LINES
    )


@pytest.mark.parametrize(("build", "mode"), [(pack, 0o700), (index, 0o2750)])
def test_an_empty_out_keeps_its_mode_and_group(tmp_path, build, mode):
    (out := tmp_path / "out").mkdir()
    group = 4321 if os.geteuid() == 0 else max([os.getegid(), *os.getgroups()])
    os.chown(out, -1, group)
    out.chmod(mode)
    before = os.umask(0o022)
    try:
        build(write(tmp_path, in_every_layout(LINES)["parquet text"]), TEXT, out)
    finally:
        os.umask(before)
    assert (stat.S_IMODE(out.stat().st_mode), out.stat().st_gid) == (mode, group)
    written = [path.stat() for path in out.rglob("*") if path.is_file()]
    expected = 0o644, group if mode & stat.S_ISGID else os.getegid()
    assert {(stat.S_IMODE(each.st_mode), each.st_gid) for each in written} == {expected}


def test_a_packed_folder_names_no_path_of_its_maker(tmp_path):
    CHAT.save_pretrained(model := tmp_path / "private/model")
    config = json.loads((model / "tokenizer_config.json").read_text()) | {"_name_or_path": "/home/private/base"}
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    write(tmp_path / "private/data", {"a.jsonl": MIXED, "b.unknown": b"a"})
    pack([str(tmp_path / "private/data")], AutoTokenizer.from_pretrained(model), tmp_path / "out")
    assert not [path for path in (tmp_path / "out").rglob("*.*") if b"private" in path.read_bytes()]
    assert "tokenizer: model (" in inspect([str(tmp_path / "out")], None)


def test_a_small_budget_reads_a_share_of_every_file(tmp_path, monkeypatch):
    monkeypatch.setattr("dsprune.data.preparing.MIN_TOKENS_READ", 0)
    sizes = {"a": 1000, "b": 3000}
    raw = {f"{name}.jsonl": texts(f"{name}{at:039}" for at in range(size)) for name, size in sizes.items()}
    data = corpus(tmp_path, raw, tokens=1000)
    names = [document[0] for document in stored_documents(tmp_path / "corpus")]
    assert (names.count("a"), names.count("b")) == pytest.approx((100, 300), abs=1)
    assert "only about 4,000 tokens" in data.stream(8, 0).notes[0]


def test_inspect_needs_no_tokenizer_for_a_packed_folder(packed):
    shown = inspect([str(packed)], None, samples=1)
    assert f"1. ⟦{LINES[0][:30]}" in shown
    assert f"assistant\\n⟦{LINES[0][9:]}<|end|>⟧\\n" in shown
    assert "\n3. " not in shown


@pytest.mark.parametrize(("tokenizer", "counts"), [(None, "characters 9"), (TEXT, "tokens 13")])
def test_inspect_counts_and_escapes(tmp_path, tokenizer, counts):
    shown = inspect(write(tmp_path, {"a.jsonl": texts(["\x1b[2J\r\u202ea", "bc"])}), tokenizer)
    assert f"text: documents 2, {counts}" in shown
    assert "\\x1b[2J\\r\\u202ea" in shown
