"""A packed folder: shards, the index that lists them, and the tokenizer that made them."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import orjson

from dsprune.data.shards import Shard
from dsprune.errors import UserError

INDEX = "dsprune-index.json"
TOKENIZER = "tokenizer"
VERSION = 1


def is_packed(folder: Path) -> bool:
    return (folder / INDEX).is_file()


def digest(value: Any) -> str:
    return hashlib.sha256(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)).hexdigest()[:32]


def fingerprint(shards: Iterable[Shard]) -> str:
    return digest([shard.digest for shard in shards])


def identity(tokenizer: Any, with_template: bool) -> dict[str, Any]:
    return {
        "name": tokenizer.name_or_path or "an unnamed tokenizer",
        "vocabulary": digest(tokenizer.get_vocab()),
        "chat_template": digest(tokenizer.chat_template) if with_template else None,
    }


def read_versioned(path: Path) -> dict[str, Any]:
    try:
        content = orjson.loads(path.read_bytes())
        version = content["version"]
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, TypeError, KeyError) as error:
        raise UserError(f"{path} is cut off or damaged") from error
    if version != VERSION:
        raise UserError(f"{path} has format version {version}, and this dsprune reads version {VERSION}")
    return content


def write_versioned(path: Path, **content: Any) -> None:
    path.write_bytes(orjson.dumps({"version": VERSION, **content}, option=orjson.OPT_INDENT_2))


def write_index(
    folder: Path, shards: Sequence[Shard], tokenizer: dict[str, Any], documents: dict[str, int], notes: list[str]
) -> None:
    names = [field.name for field in fields(Shard) if field.name != "folder"]
    listed = [{name: getattr(shard, name) for name in names} for shard in shards]
    write_versioned(folder / INDEX, tokenizer=tokenizer, documents=documents, notes=notes, shards=listed)


class Packed:
    """With `names`, only those training shards are used. The held-out shards always are."""

    def __init__(self, folder: Path, names: Sequence[str] | None = None) -> None:
        self.folder = folder
        index = read_versioned(folder / INDEX)
        try:
            self.shards = [Shard(folder, **entry) for entry in index["shards"]]
            self.tokenizer = {key: index["tokenizer"][key] for key in ("name", "vocabulary", "chat_template")}
            self.documents: dict[str, int] = index["documents"] if names is None else {}
            self.notes: list[str] = index["notes"]
        except (TypeError, KeyError) as error:
            raise UserError(f"{folder / INDEX} is damaged ({error})") from error
        if names is not None:
            chosen = set(names)
            if strangers := chosen - {shard.name for shard in self.shards}:
                raise UserError(f"{folder / min(strangers)} lies in a packed folder whose index does not list it")
            self.shards = [shard for shard in self.shards if shard.name in chosen or shard.split != "train"]
        if not any(shard.split == "train" for shard in self.shards):
            raise UserError(f"{folder}: only held-out shards were named. Give the folder, or its train-*.tar")

    def check_files(self) -> None:
        for shard in self.shards:
            shard.check_files()

    def check_tokenizer(self, tokenizer: Any) -> None:
        theirs = self.tokenizer
        ours = identity(tokenizer, with_template=theirs["chat_template"] is not None)
        for key in ("vocabulary", "chat_template"):
            if ours[key] != theirs[key]:
                raise UserError(
                    f"{self.folder} was packed with the tokenizer of {theirs['name']}, and that of {ours['name']} has "
                    f"another {key.replace('_', ' ')}. Pack the data again with this model's tokenizer"
                )

    def summary(self) -> list[str]:
        lines = [f"tokenizer: {self.tokenizer['name']} (vocabulary {self.tokenizer['vocabulary'][:12]})"]
        for group in sorted({(shard.split, shard.kind) for shard in self.shards}, reverse=True):
            shards = [shard for shard in self.shards if (shard.split, shard.kind) == group]
            counts = {
                "tokens": sum(shard.tokens for shard in shards),
                "documents": self.documents.get("-".join(group)),
                "shards": len(shards),
            }
            shown = ", ".join(f"{name} {count:,}" for name, count in counts.items() if count)
            lines.append(f"{' '.join(group)}: {shown}")
        return lines + [f"note: {note}" for note in self.notes]
