import gzip
import json
import re
from collections import Counter

import pytest

from dsprune.data import inspect, inspection, json_records, preparing, selection, spreading, storage
from dsprune.data.documents import Conversation, Text
from dsprune.data.encoding import Encoder
from dsprune.data.sources import find
from dsprune.errors import UserError
from tests.data.helpers import TEXT, chats, corpus, megatron, parquet, stored_text, tar, texts, write

TOPICS = "abcdefghij"
LINES = [f"<{topic}{number:04}> {'é' * 32}" for topic in TOPICS for number in range(2000)]
FORMS = {
    "jsonl": lambda: {"a.jsonl": texts(LINES)},
    "lines in .json": lambda: {"a.json": b"\xef\xbb\xbf" + texts(LINES).replace(b"\n", b"\r\n")},
    "text": lambda: {"a.txt": "\r".join(LINES).encode()},
    "one line": lambda: {"a.txt": " ".join(LINES).encode()},
    "row groups": lambda: {"a.parquet": parquet(20, text=LINES)},
    "megatron": lambda: megatron("a", [[*ids, 1] for ids in TEXT(LINES).input_ids]),
    "many files": lambda: {f"{at:05}.jsonl": texts(LINES[at : at + 20]) for at in range(0, len(LINES), 20)},
    "one row group": lambda: {"a.parquet": parquet(10**6, text=LINES)},
    "gzip": lambda: {"a.jsonl.gz": gzip.compress(texts(LINES), 1)},
    "array": lambda: {"a.json": json.dumps([{"text": line} for line in LINES]).encode()},
    "csv": lambda: {"a.csv": "\n".join(["text", *LINES]).encode()},
    "compressed text": lambda: {"a.txt.gz": gzip.compress("\n".join(LINES).encode(), 1)},
    "tar": lambda: {"a.tar": tar({f"{at}.txt": " ".join(LINES[at : at + 9]).encode() for at in range(0, 20_000, 9)})},
    "utf-16": lambda: {"a.jsonl": texts(LINES).decode().encode("utf-16")},
}
SEEKABLE = list(FORMS)[:7]


@pytest.fixture(autouse=True)
def small_scale(monkeypatch):
    for name, value in {"PLACES": 40, "WINDOW_BYTES": 256, "SMALL_BYTES": 2**14}.items():
        monkeypatch.setattr(spreading, name, value)
    monkeypatch.setattr(preparing, "MIN_TOKENS_READ", 0)
    monkeypatch.setattr("dsprune.data.readers.PASSAGE_CHARACTERS", 512)


@pytest.mark.parametrize("form", FORMS)
def test_a_file_sorted_by_topic_is_sampled_evenly(tmp_path, monkeypatch, form):
    if form in ("compressed text", "tar"):  # their documents are long, and four places a topic would give three or five
        monkeypatch.setattr(spreading, "PLACES", 80)
    write(tmp_path, FORMS[form]())
    files, fetch, fetched = find([str(tmp_path)]).files, storage._fetch, []
    monkeypatch.setattr(storage, "_fetch", lambda *where: fetched.append(where[2]) or fetch(*where))
    sample = list(selection.read_files(files, None, [], 10_000, judge=Encoder(TEXT)))
    assert 9000 < sum(map(spreading.cost, sample)) < 12_000
    text = " ".join(each.text if isinstance(each, Text) else TEXT.decode(each.ids) for each in sample)
    counts = Counter(re.findall(r"<(\w)\d{4}>", text))
    assert "".join(counts) == TOPICS
    assert max(counts.values()) < 1.7 * min(counts.values())
    assert (sum(fetched) < sum(file.size for file in files) / 3) == (form in SEEKABLE)
    assert sum(fetched) < 1.2 * sum(file.size for file in files) or form == "one row group"


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.json.gz"])
def test_only_the_chosen_lines_of_a_compressed_file_are_parsed(tmp_path, monkeypatch, name):
    files, parse, parsed = find(write(tmp_path, {name: gzip.compress(texts(LINES), 1)})).files, json_records.parse, []
    monkeypatch.setattr(json_records, "parse", lambda *line: parsed.append(line) or parse(*line))
    sample = list(selection.read_files(files, None, [], 2000))
    assert 150 < len(sample) <= len(parsed) < 2 * len(sample)


def test_uneven_data_that_fits_is_read_whole(tmp_path):
    lines, said = ["long " * 4000, *LINES[:1000]], []
    files = find(write(tmp_path, {"a.parquet": parquet(100, text=lines)})).files
    assert [each.text for each in selection.read_files(files, None, said, 30_000)] == lines
    assert not said


def test_a_run_and_inspect_see_the_same_even_sample_every_time(tmp_path, monkeypatch):
    prints = {corpus(tmp_path / name, FORMS["jsonl"](), tokens=1000).fingerprint for name in "ab"}
    assert len(prints) == 1
    assert set(re.findall(r"<(\w)\d{4}> é{32}</s>", stored_text(tmp_path / "a"))) == set(TOPICS)
    monkeypatch.setattr(inspection, "MIN_TOKENS_READ", 400)
    assert set(re.findall(r"<(\w)\d{4}>", inspect([str(tmp_path / "a/a.jsonl")], None, samples=99))) == set(TOPICS)


def test_token_ids_far_beyond_the_budget_are_sampled_instead_of_indexed(tmp_path, monkeypatch):
    monkeypatch.setattr(spreading, "CHEAP_BYTES", 10_000)
    corpus(tmp_path, FORMS["megatron"](), tokens=2000)
    assert set(re.findall(r"<(\w)\d{4}>", stored_text(tmp_path / "corpus"))) == set(TOPICS)


def test_a_sample_of_many_large_compressed_files_reads_only_their_starts(tmp_path, monkeypatch):
    monkeypatch.setattr(spreading, "CHEAP_BYTES", 10_000)
    monkeypatch.setattr(spreading, "SMALL_BYTES", 0)
    ends = [texts(LINES[at : at + 500]) + b"not JSON" for at in range(0, len(LINES), 500)]
    files = find(write(tmp_path, {f"{at:02}.jsonl.gz": gzip.compress(end, 1) for at, end in enumerate(ends)})).files
    assert {each.text[1] for each in selection.read_files(files, None, [], 2000)} == set(TOPICS)


def test_conversations_for_fine_tuning_come_from_all_of_their_file(tmp_path):
    files = find(write(tmp_path, FORMS["jsonl"]() | {"b.jsonl": chats((line, "") for line in LINES[::20])})).files
    sample = selection.read_files(files, None, [], 1000, chat_tokens=3000)
    asked = [each.messages[0]["content"] for each in sample if isinstance(each, Conversation)]
    assert len("".join(asked)) / 4 == pytest.approx(3000, rel=0.25)
    assert {question[1] for question in asked} == set(TOPICS)


def test_a_bad_line_in_a_sample_is_placed(tmp_path):
    content = texts(LINES[:10_000]) + b"{oops\n" * 100_000
    with pytest.raises(UserError, match=r"a\.jsonl, from byte [\d,]+, line 1: the JSON") as refusal:
        corpus(tmp_path, {"a.jsonl": content})
    assert content[int(re.search(r"byte ([\d,]+),", str(refusal.value))[1].replace(",", "")) :].startswith(b"{oops")
