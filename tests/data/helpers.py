"""Writing small data files, and reading tokens back without the code under test."""

import io
import json
import tarfile

import numpy as np

from dsprune.data import Corpus, prepare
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


def conversations_in(batch):
    """(row, start, stop) of each conversation in a batch."""
    for row, length in enumerate(batch.lengths.tolist()):
        starts = [at for at in range(length) if batch.position_ids[row, at] == 0]
        for start, stop in zip(starts, [*starts[1:], length], strict=True):
            yield row, start, stop
