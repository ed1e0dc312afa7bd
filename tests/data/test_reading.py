import bz2
import gzip
import json
import lzma
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest

from dsprune.data import Corpus, check_sources, pack, prepare, selection
from dsprune.data.sources import find
from dsprune.errors import UserError
from tests import tiny
from tests.data.helpers import (
    TEXT,
    corpus,
    jsonl,
    npy,
    parquet,
    stored_documents,
    stored_text,
    tar,
    texts,
    turns,
    write,
)

LINES = tiny.sentences(30)
IDS = [TEXT.encode(line) for line in LINES]
CLEAN = texts(LINES)


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


def samples(**makers):
    return tar({f"d.v1/{at}.{suffix}": make(at) for at in range(len(LINES)) for suffix, make in makers.items()})


FORMS = {
    "clean.jsonl": CLEAN,
    "windows.jsonl": CLEAN.decode().replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "old-mac.JSONL": CLEAN.replace(b"\n", b"\r"),
    "little.jsonl": ("\ufeff" + CLEAN.decode()).encode("utf-16-le"),
    "big.jsonl.gz": gzip.compress(("\ufeff" + CLEAN.decode()).encode("utf-16-be")),
    "members.json.gz": gzip.compress(CLEAN[:99]) + gzip.compress(CLEAN[99:]),
    "frames.jsonl.zst": zstd(CLEAN[:99]) + zstd(CLEAN[99:]),
    "streams.jsonl.bz2": bz2.compress(CLEAN[:99]) + bz2.compress(CLEAN[99:]),
    "streams.jsonl.xz": lzma.compress(CLEAN[:99], preset=0) + lzma.compress(CLEAN[99:], preset=0),
    "objects.json": "".join(json.dumps({"text": line}, indent=1) for line in LINES).encode(),
    "strings.json": json.dumps(LINES).encode(),
    "table.csv.xz": lzma.compress("".join(f'"{line}"\r\n' for line in ["Text", *LINES]).encode(), preset=0),
    "text.tbz2": bz2.compress(samples(txt=lambda at: LINES[at].encode(), csv=lambda at: b"never,read")),
    "blanks.jsonl": texts(["", None, *LINES, " \n"]),
    "array.json": json.dumps([{"text": line} for line in LINES], indent=1).encode(),
    "text.parquet": parquet(id=range(len(LINES)), text=LINES),
    "ids.parquet": parquet(input_ids=IDS),
    "ended-ids.jsonl": jsonl({"input_ids": [*ids, 1], "labels": [*ids, 1]} for ids in IDS),
    "padded-ids.jsonl": jsonl({"input_ids": [7, *ids], "attention_mask": [0] + [1] * len(ids)} for ids in IDS),
    "text.tar": samples(txt=lambda at: LINES[at].encode(), json=lambda at: b'{"url": "x"}', cls=lambda at: b"7"),
    "json.tar.gz": gzip.compress(samples(json=lambda at: texts([LINES[at]]))),
    "tokens.tar": samples(npy=lambda at: npy(IDS[at]), pkl=lambda at: b"never read"),
    "files.tar.zst": zstd(tar({"a.jsonl.gz": gzip.compress(texts(LINES[:9])), "b.parquet": parquet(text=LINES[9:])})),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_documents(tmp_path, name):
    pack(write(tmp_path, {name: FORMS[name]}), TEXT, tmp_path / "corpus")
    assert sorted(stored_documents(tmp_path / "corpus")) == sorted(LINES)


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.tar"])
def test_field_is_honoured(tmp_path, name):
    content = {
        "a.jsonl": jsonl({"body": line, "text": "no"} for line in LINES),
        "a.parquet": parquet(body=LINES, text=["no"] * len(LINES)),
        "a.tar": samples(txt=lambda at: b"no", json=lambda at: jsonl([{"body": LINES[at]}])),
    }
    corpus(tmp_path, {name: content[name]}, field="body")
    assert sorted(stored_documents(tmp_path / "corpus")) == sorted(LINES)


@pytest.mark.parametrize(("encoding", "end"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_a_text_file_reads_the_same_however_it_was_saved(tmp_path, encoding, end):
    book = "\n".join(tiny.sentences(400))
    clean = corpus(tmp_path / "clean", {"a.txt": book.encode()})
    saved = corpus(tmp_path / "saved", {"a.txt.gz": gzip.compress(book.replace("\n", end).encode(encoding))})
    assert saved.fingerprint == clean.fingerprint


@pytest.mark.parametrize("joint", ["\n\n", " ", ""])
def test_one_text_file_stays_in_order_around_its_held_out_passage(tmp_path, joint):
    book = joint.join(f"w{number}é" for number in range(9000))
    corpus(tmp_path, {"book.txt": book.encode()})
    (passage,) = stored_documents(tmp_path / "corpus", "held-out")
    assert stored_text(tmp_path / "corpus", "train").removesuffix("</s>") == book.replace(passage, "")


def test_a_text_file_is_not_held_in_memory(tmp_path):
    files = find(write(tmp_path, {"one-line.txt": b"word " * 2_000_000})).files
    tracemalloc.start()
    size = sum(len(passage.text) for passage in selection.read_files(files, None, [], None))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size == 10_000_000
    assert peak < 1_000_000


def test_long_and_two_dimensional_token_arrays(tmp_path):
    long = np.random.default_rng(0).integers(4, 98, 100_000)
    flat = corpus(tmp_path / "flat", {"a.npy": npy(long)})
    assert 96_000 < flat.stream(100, 0).tokens_per_epoch < 98_000
    corpus(tmp_path / "rows", {"a.npy": npy([TEXT.encode(word) for word in ("abc", "def", "ghi")])})
    assert sorted(stored_documents(tmp_path / "rows" / "corpus")) == ["abc", "def", "ghi"]


@pytest.mark.parametrize("patterns", [["in"], ["in/**/*.jsonl"], ["in/{00..01}.jsonl", "in/d[e]ep/*", "in/00.jsonl"]])
def test_folders_globs_and_braces_find_each_file_once(tmp_path, patterns):
    parts = {"00.jsonl": LINES[:9], "01.jsonl": LINES[9:20], "deep/[2].jsonl": LINES[20:]}
    write(tmp_path / "in", {name: texts(lines) for name, lines in parts.items()})
    write(tmp_path / "in", {"README.md": b"About", ".hidden.txt": b"No", "table.xlsx": b"a,b"})
    prepare([str(tmp_path / pattern) for pattern in patterns], TEXT, tmp_path / "corpus", field=None, tokens=9)
    assert sorted(stored_documents(tmp_path / "corpus")) == sorted(LINES)
    assert ("table.xlsx" in "".join(Corpus(tmp_path / "corpus").stream(8, 0).notes)) == (patterns == ["in"])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("gone.txt", "gone.txt: no such file"),
        ("{0..1}.txt", "1.txt: no such file"),
        ("*.jsonl", "no file matches"),
        ("{0.txt", "braces do not match"),
        ("empty.txt", "empty.txt: the file is empty"),
        ("only/a.pkl", "unknown kind of file"),
        ("only", "has no data files"),
    ],
)
def test_check_sources(tmp_path, source, message):
    write(tmp_path, {"0.txt": b"a", "empty.txt": b"", "only/a.pkl": b"a"})
    check_sources([str(tmp_path / "0.txt")])
    with pytest.raises(UserError, match=message):
        check_sources([str(tmp_path / source)])


BAD = {
    "cut.jsonl": (CLEAN[:-9], "line 30: the JSON is cut off"),
    "cut.json": (FORMS["array.json"][:-9], r"line \d+: the JSON is cut off"),
    "cut.jsonl.gz": (gzip.compress(CLEAN)[:-4], "cut off"),
    "cut.txt.zst": (zstd(CLEAN)[:-9], "cut off"),
    "cut.txt.bz2": (bz2.compress(CLEAN)[:-4], "cut off"),
    "cut.txt.xz": (lzma.compress(CLEAN, preset=0)[:-4], "cut off"),
    "plain.txt.xz": (CLEAN, "not what its name says"),
    "comma.json": (b'[\n{"text": "a"},\n]', "line 3: the JSON is cut off or not valid.*column 1"),
    "joint.json": (b'[{"text": "a"} {"text": "b"}]', "line 1: .*expected a comma.*column 16"),
    "deep.json": (b'{"text": ' + b"[" * 100_000, "nested too deeply"),
    "fence.jsonl": (b"```json\n" + CLEAN, "line 1: .*not valid.*```json"),
    "open.csv": (b'text\na\n"b\nc\n', "line 3: a quote is not closed"),
    "commas.csv": (b"text\na\nb, c\n", "line 3: this row has 2 cells"),
    "short.csv": (b"prompt,response\na,b\nc", "line 3: this row has 1 cells"),
    "titled.csv": (b"My data\n\nprompt,response\na,b\n", "line 1, which must name the columns.*'My data'"),
    "twice.csv": (b"text,Text\na,b\n", "two columns are named 'text'"),
    "excel.csv": ("text\nÉmile".encode("cp1252"), "not UTF-8"),
    "unmarked.tsv": ("text\nAda".encode("utf-16-le"), "line 1, which must name the columns"),
    "header.csv": (b"prompt,response\n", "holds no text"),
    "choice.jsonl": (jsonl([{"question": "a", "choices": ["b", "c"], "answer": 1}]), "from 0 or from 1"),
    "merged.tsv": (b'prompt\tresponse\na\t"b\nc\td\ne\t5"\n', "line 2: these 3 lines may be one row"),
    "unquoted.tsv": (b'id\ttext\n1\t"No," she said\n', "line 2: .*not doubled.*JSONL"),
    "string.jsonl": (jsonl([{"messages": "[{"}]), "not a list in valid JSON"),
    "cut.parquet": (FORMS["text.parquet"][:-9], "cut off"),
    "cut.npy": (npy(IDS[0])[:-8], "cut off"),
    "between-members.tar": (FORMS["text.tar"][: 3 * 1024], "cut off"),
    "in-a-header.tar": (FORMS["text.tar"][: 3 * 1024 + 99], "cut off"),
    "in-a-member.tar": (FORMS["text.tar"][:520], "cut off"),
    "cut.tar.gz": (FORMS["json.tar.gz"][:-4], "cut off"),
    "plain.jsonl.gz": (CLEAN, "not what its name says"),
    "blank.txt": (b" \r\n", "holds no text"),
    "nothing.jsonl.gz": (gzip.compress(b""), "holds no text"),
    "images.tar": (tar({"0.jpg": b"a"}), "holds no text"),
    "latin.txt": ("Émile".encode("latin-1"), "not UTF-8"),
    "unmarked.txt": ("Ada".encode("utf-16-le"), "not UTF-8"),
    "field.jsonl": (CLEAN + jsonl([{"title": "a", "body": "b"}]), "line 31.*fields are 'title', 'body'.*--field"),
    "field.parquet": (parquet(body=LINES), "fields are 'body'"),
    "number.jsonl": (texts([3]), "line 1: 'text' holds int"),
    "list.json": (b"[1]\n", "record 1: expected an object"),
    "high.jsonl": (jsonl([{"input_ids": [5, 260]}]), "line 1: token id 260 is outside"),
    "negative.npy": (npy([5, -1]), "token id -1 is outside"),
    "floats.npy": (npy([5.0, 6.0]), "whole numbers"),
    "ragged.jsonl": (jsonl([{"input_ids": [5, [6]]}]), "whole numbers"),
    "shifted.jsonl": (jsonl([{"input_ids": [5, 6], "labels": [6, -100]}]), "unshifted"),
    "pickle.npy": (npy([{}]), "Pickles are never loaded"),
    "pickle.tar": (tar({"0.npy": npy([{}])}), "0.npy.*Pickles are never loaded"),
    "torch.tar": (tar({"0.pth": b"never read", "0.json": b"{}"}), "0.pth: pickles are never loaded"),
    "joined.tar": (FORMS["text.tar"] * 2, "several tars joined"),
    "role.jsonl": (jsonl([{"messages": [{"role": "cat", "content": "a"}]}]), "message 1: unknown role 'cat'"),
    "keys.jsonl": (jsonl([{"messages": [{"role": "user", "body": "a"}]}]), "with a value are .*'body'"),
    "null.jsonl": (jsonl([{"messages": turns("a", None)}]), "message 2: expected 'role' and 'content'"),
    "array.jsonl": (FORMS["array.json"], "must be named .json"),
    "video.jsonl": (jsonl([{"messages": turns([{"type": "video"}], "a")}]), "list of text parts"),
    "unanswered.jsonl": (jsonl([{"messages": turns("a")}]), "no conversation has an assistant's response"),
    "single.jsonl": (jsonl([{"messages": turns("a", "b")}]), "too little data"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_is_named_and_leaves_nothing(tmp_path, name):
    content, message = BAD[name]
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        corpus(tmp_path, {name: content})
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_links_in_a_folder_are_followed_and_a_dead_one_is_named(tmp_path):
    write(tmp_path, {"blob": texts(LINES[:9]), "far/b.jsonl": texts(LINES[9:]), "in/README.md": b"About"})
    for name, target in ("a.jsonl", "blob"), ("more", "far"), (".#lock", "gone"):
        (tmp_path / "in" / name).symlink_to(tmp_path / target)
    pack([str(tmp_path / "in")], TEXT, tmp_path / "packed")
    assert sorted(stored_documents(tmp_path / "packed")) == sorted(LINES)
    (tmp_path / "blob").unlink()
    with pytest.raises(UserError, match=r"a\.jsonl: no such file"):
        check_sources([str(tmp_path / "in")])
