"""Limits of size, and the memory that is used below them."""

import bz2
import gzip
import io
import json
import tarfile
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from dsprune.data import encoding, formats, json_records, lines, messages, parquet, windows
from dsprune.data.documents import Text
from dsprune.data.readers import read
from dsprune.errors import UserError
from tests import tiny
from tests.data import helpers
from tests.data.helpers import tar, texts, turns
from tests.data.showing import A, E, U, shown

LONG = "a" * 51


def count(content, name):
    return sum(1 for _ in read(content, name, None))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", texts([LONG])),
        ("a.json.gz", gzip.compress(json.dumps([{"text": LONG}]).encode())),
        ("messages.json", json.dumps(turns(*"abcd")).encode()),
        ("a.csv", b'text\n"' + b"a\n" * 26),
        ("a.parquet", helpers.parquet(text=["a", LONG])),
        ("nested.parquet", helpers.parquet(messages=[turns("a", LONG)])),
        ("a.tar", tar({"0.txt": b"a" * 30, "0.json": b"a" * 30})),
    ],
    ids=lambda each: each if isinstance(each, str) and len(each) < 16 else "content",
)
def test_a_record_beyond_the_limit_is_refused(monkeypatch, name, content):
    monkeypatch.setattr(lines, "MAX_RECORD_CHARACTERS", 50)
    monkeypatch.setattr(parquet, "MAX_ROW_BYTES", 50)
    monkeypatch.setattr(formats, "MAX_WHOLE_BYTES", 50)
    with pytest.raises(UserError, match=f"{name}.*limited to 50"):
        count(content, name)


def test_a_conversation_has_a_limit_of_messages(monkeypatch):
    monkeypatch.setattr(messages, "MAX_MESSAGES", 3)
    with pytest.raises(UserError, match="line 1: a conversation is limited to 3 messages"):
        shown([{"messages": turns(*"abcd")}])


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("a.jsonl.bz2", texts(["a"]), b"\n"),
        ("sparse.jsonl.bz2", b"", texts(["a"]) + b"\n" * 500),
        ("empty.jsonl.bz2", b"", texts([""])),
        ("a.json.bz2", b"[", b" "),
        ("a.txt.bz2", b"a", b"\r\n"),
        ("a.csv.bz2", b"text,id\n", b",\n"),
        ("a.tar.bz2", b"", tar({"a": b""})[:512]),
    ],
)
def test_endless_blanks_are_refused_before_the_end(monkeypatch, name, start, filler):
    monkeypatch.setattr(lines, "FREE_BLANKS", 1000)
    cut_off = bz2.compress(start + filler * (2**12 // len(filler))) + bz2.compress(filler * (2**12 // len(filler))) * 64
    with pytest.raises(UserError, match=f"{name}: the file is nearly all blank"):
        count(cut_off[:-4], name)


def test_blanks_between_records_do_not_add_up_to_the_limit(monkeypatch):
    monkeypatch.setattr(lines, "FREE_BLANKS", 100)
    assert count((texts(["some words", ""]) + b"\n\n") * 500, "a.jsonl") == 1000


def test_a_tar_header_of_any_size_is_not_read():
    header = tarfile.TarInfo("a")
    header.type, header.size = tarfile.XHDTYPE, 2**32
    with pytest.raises(UserError, match="a header of 4,294,967,296 bytes"):
        count(header.tobuf(), "a.tar")


def test_parquet_rows_that_repeat_a_large_value_are_read_a_few_at_a_time(monkeypatch):
    monkeypatch.setattr(parquet, "BATCH_BYTES", 50_000)
    content = io.BytesIO()
    pq.write_table(pa.table({"text": ["a" * 10_000] * 300}), content, compression="none", write_statistics=False)
    sizes = [batch.nbytes for batch in parquet.Table(content, "a.parquet", None).batches(0)]
    assert max(sizes) < 50_000 * 1.1
    assert sum(sizes) > 3_000_000


def test_a_json_array_is_not_held_in_memory():
    content = json.dumps([{"text": "word " * 200}] * 4000).encode()
    tracemalloc.start()
    found = count(content, "a.json")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert found == 4000
    assert peak < len(content) / 4


@pytest.mark.parametrize("chunk", [1, 2, 7])
def test_json_reads_the_same_wherever_a_chunk_ends(monkeypatch, chunk):
    monkeypatch.setattr(json_records, "CHUNK_CHARACTERS", chunk)
    records = [{"text": '😀"],' * at, "n": [-1.5e-7, None, False, 10**at]} for at in range(12)]
    stream = io.StringIO(json.dumps(records, indent=1))
    assert [record for record, _ in json_records.read_values(stream, "a.json")] == records


@pytest.fixture
def small_windows(monkeypatch):
    for module in (windows, encoding):
        monkeypatch.setattr(module, "WINDOW", 1000)
    monkeypatch.setattr(windows, "OVERLAP", 300)


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_a_long_text_has_the_tokens_of_the_whole_and_is_encoded_in_windows(small_windows, kind):
    core = Tokenizer(models.BPE())
    if kind == "bytes":
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    prose = "\n\n".join(tiny.sentences(100))
    core.train_from_iterator(
        [*prose.split("."), ".", *["a" * 8, " " * 4, "日本語"] * 20], trainers.BpeTrainer(vocab_size=150)
    )
    longest = []

    class Watched:
        def __getattr__(self, name):
            return getattr(core, name)

        def encode_batch(self, batch, **options):
            longest.append(len(batch[0]))
            return core.encode_batch(batch, **options)

    text = prose + "a" * 3001 + " " * 3001 + "日本語" * 999 + prose
    found = encoding.TextEncoder(Watched(), [], 0).plain(Text(text, closes=False))
    assert found.ids.tolist() == core.encode(text).ids
    assert max(longest) == 1000


def test_a_long_conversation_keeps_its_mask_across_windows(small_windows):
    question, answer = " ".join(tiny.sentences(30)), " ".join(tiny.sentences(30, seed=1))
    expected = f"{U}{question}{E}{A}⟦{answer}{E}⟧" * 2
    assert shown([{"messages": turns(question, answer) * 2}]) == ([expected], [])
