"""Writing small data files, and reading tokens back without the code under test."""

import io
import json
import struct
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dsprune.data import Corpus, prepare
from dsprune.data.stream import Stream
from tests import tiny

TEXT = tiny.tokenizer()
CHAT = tiny.tokenizer(tiny.CHAT_TEMPLATE)


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


def texts(strings):
    return jsonl({"text": string} for string in strings)


def turns(*contents):
    return [{"role": ("user", "assistant")[at % 2], "content": content} for at, content in enumerate(contents)]


def chats(conversations):
    return jsonl({"messages": turns(*contents)} for contents in conversations)


def npy(array):
    content = io.BytesIO()
    np.save(content, np.asarray(array))
    return content.getvalue()


def tar(members):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        for name, data in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))
    return content.getvalue()


def parquet(group_rows=7, **columns):
    content = io.BytesIO()
    pq.write_table(pa.table(columns), content, row_group_size=group_rows, compression="none")
    return content.getvalue()


def megatron(prefix, documents):
    """test_in_place.py compares these bytes with Megatron's own."""
    lengths = np.array([len(ids) for ids in documents], "<i4")
    offsets = 2 * (np.cumsum(lengths, dtype="<i8") - lengths)
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(lengths) + 1)
    index = header + lengths.tobytes() + offsets.tobytes() + np.arange(len(lengths) + 1, dtype="<i8").tobytes()
    return {f"{prefix}.bin": np.concatenate(documents).astype("<u2").tobytes(), f"{prefix}.idx": index}


def in_every_layout(lines):
    """The same documents, as the files of each kind that can be used in place."""
    ids = [TEXT.encode(line) for line in lines]
    return {
        "megatron": megatron("a", [[*each, TEXT.eos_token_id] for each in ids]),
        "parquet ids": {"a.parquet": parquet(50, input_ids=ids)},
        "parquet text": {"a.parquet": parquet(50, text=lines)},
        "tar ids": {"a.tar": tar({f"{'d' * 120}/{at}.npy": npy(each) for at, each in enumerate(ids)})},
        "tar text": {"a.tar": tar({f"{at}.txt": line.encode() for at, line in enumerate(lines)})},
    }


def use(*sources, run, tokenizer=CHAT, tokens=100, **options):
    prepare(list(map(str, sources)), tokenizer, run, field=None, tokens=tokens, **options)
    return Corpus(run)


def epoch(data, seq_len=64):
    stream = data.stream(seq_len, 0)
    return stream.read(range(stream.rows_per_epoch)).input_ids.tolist()


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return [str(folder / name) for name in files]


def corpus(folder, files, tokenizer=CHAT, field=None, tokens=1000):
    prepare(write(folder, files), tokenizer, folder / "corpus", field=field, tokens=tokens)
    return Corpus(folder / "corpus")


def stored(folder, split="*"):
    """The token arrays in the packed shards under `folder`, by the standard library's tar reader."""
    arrays = []
    for path in sorted(folder.rglob(f"{split}-*.tar")):
        with tarfile.open(path) as archive:
            members = [member for member in archive if member.name.endswith(".tokens.npy")]
            arrays += [np.load(io.BytesIO(archive.extractfile(member).read())).tolist() for member in members]
    return arrays


def stored_text(folder, split="*"):
    return TEXT.decode([token for array in stored(folder, split) for token in array])


def stored_documents(folder, split="*"):
    return stored_text(folder, split).split("</s>")[:-1]


def text_in(data, split):
    """All the text of a split, in order: a row that is as long as the shards has it."""
    shards = [shard for shard in data.shards if (shard.split, shard.kind) == (split, "text")]
    return Stream(shards, max(2, sum(shard.tokens for shard in shards)), 0).read([0]).input_ids[0].tolist()


def documents(data, split):
    return TEXT.decode(text_in(data, split)).split("</s>")[:-1]


def notes(data):
    return "\n".join(data.stream(64, 0).notes)


def conversations_in(batch):
    """(row, start, stop) of each conversation in a batch."""
    for row, length in enumerate(batch.lengths.tolist()):
        starts = [at for at in range(length) if batch.position_ids[row, at] == 0]
        for start, stop in zip(starts, [*starts[1:], length], strict=True):
            yield row, start, stop
