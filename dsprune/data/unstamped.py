"""Checking the data of a run that release 0.1.0 began. It kept no stamps, so the files are looked for in its copy."""

import itertools
import re
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from posixpath import basename, commonprefix
from typing import Any

import numpy as np

from dsprune.data import storage
from dsprune.data.attachments import MARKER
from dsprune.data.cache import Cache
from dsprune.data.corpus import is_own, opened
from dsprune.data.documents import Conversation, Document, Text, is_empty, text_of
from dsprune.data.encoding import Encoder
from dsprune.data.in_place import AnyShard
from dsprune.data.likeness import Likeness
from dsprune.data.packed import KINDS, Packed
from dsprune.data.sources import Sources
from dsprune.data.splits import splits_of
from dsprune.data.spreading import read_file
from dsprune.data.storage import File
from dsprune.errors import UserError

MAX_TOKENS = 2**22  # of each kind of training shard that are searched
ENDING_LETTERS, NEARBY_LETTERS = 32, 2**15
MOST_MISSES = 64
NOT_READ_THEN = (".arrow", ".csv", ".tsv", ".bz2", ".xz")
BOS_NOTE = "this run began under release 0.1.0, whose windows of text had no BOS. From here on each begins with it"
SPLITS_NOTE = (
    "this run began under release 0.1.0, which trained on validation and test splits too, and it goes on doing so. "
    "Scores on those splits are not to be trusted; a new run leaves them out"
)


def given(source: dict[str, Any]) -> list[str]:
    return re.split(r" (?=/|\w+://)", source["name"])


def has_splits(found: Sources) -> bool:
    locations = [storage.absolute(file.location) for file in found.files] + list(found.packed)
    top = commonprefix(locations).rpartition("/")[0]
    try:
        return len(set(splits_of([location.removeprefix(f"{top}/") for location in locations]))) > 1
    except UserError:  # their names leave it in doubt
        return False


def difference(
    folder: Path, source: dict[str, Any], found: Sources, tokenizer: Any, field: str | None, *, may_lack: bool
) -> str | None:
    """What tells that `found` is other data. If nothing does, `source` learns where its files in place are."""
    files = [file for file in found.files if not set(Path(file.name).suffixes) & {*NOT_READ_THEN}]
    now = {(file.name, file.size): storage.absolute(file.location) for file in files}
    packed_copy = None
    for part in filter(is_own, source["parts"]):
        if not (packed := opened(folder, part)).in_place:
            packed_copy = packed
            continue
        then = {location: (basename(location), size) for location, size in packed.indexed.items()}
        if not may_lack and (lacking := [location for location, facts in then.items() if facts not in now]):
            return f"this run began with {lacking[0]}, which has changed or is not among the data now"
        part["moved"] = {location: now[facts] for location, facts in then.items() if facts in now}
        indexed = set(then.values())
        files = [file for file in files if (file.name, file.size) not in indexed]
    if not packed_copy:
        return f"{files[0].location} has changed, or is not among the data that this run began with" if files else None
    if not (files or may_lack):
        return f"this run began with {source['name']}, which is not among the data now"
    copy = Copy(packed_copy, Likeness(Encoder(tokenizer).backend))
    if stranger := next((file for file in (files if copy.is_whole else files[:1]) if not copy.has(file, field)), None):
        return f"{stranger.location} has changed, or is not among the data that this run began with"
    is_all_there = copy.is_whole and files and not found.missing
    if is_all_there and copy.documents_found < sum(packed_copy.documents.values()):
        return f"{found.title} has fewer documents than this run began with"
    return None


class Copy:
    """The letters of a run's packed copy. Of a large one only the start, which is that of its first file."""

    def __init__(self, packed: Packed, likeness: Likeness) -> None:
        self.likeness, self.documents_found = likeness, 0
        self.is_whole = not any(note.startswith("only about") for note in packed.notes)
        self.held_out, training = (
            "".join(self._letters(it for it in packed.of_kind(kind) if it.split == split) for kind in KINDS)
            for split in ("held-out", "train")
        )
        self.text, self.place = training + self.held_out, 0

    def _letters(self, shards: Iterable[AnyShard]) -> str:
        samples = (shard.sample(number, Cache(0)).ids for shard in shards for number in range(shard.samples))
        pieces, tokens = [np.zeros(0, np.uint16)], 0
        for ids in samples:
            if (tokens := tokens + len(ids)) > MAX_TOKENS:
                self.is_whole = False
                break
            pieces.append(ids)
        return self.likeness.letters(np.concatenate(pieces))

    def has(self, file: File, field: str | None) -> bool:
        """Every text, and most conversations: a template may have changed or dropped some."""
        verdicts: dict[bool, list[bool]] = {False: [], True: []}
        with closing(read_file(file, field)) as reader:
            for document in itertools.islice(itertools.filterfalse(is_empty, reader), None if self.is_whole else 1):
                verdicts[isinstance(document, Conversation)].append(self._holds(self._wanted(document)))
                self.documents_found += 1
                if verdicts[False][-1:] == [False] or verdicts[True][:MOST_MISSES] == [False] * MOST_MISSES:
                    return False
        return 2 * sum(verdicts[True]) >= len(verdicts[True])

    def _wanted(self, document: Document) -> str:
        if isinstance(document, Conversation):
            asked = (message for message in document.messages if message["role"] == "user")
            return self._as_read(text_of(next(asked, document.messages[0])))[-ENDING_LETTERS:]
        return self._as_read(document.text) if isinstance(document, Text) else self.likeness.letters(document.ids)

    def _as_read(self, text: str) -> str:
        ids = self.likeness.backend.encode(text.replace(MARKER, ""), add_special_tokens=False).ids
        return self.likeness.letters(np.array(ids, np.int64))

    def _holds(self, wanted: str) -> bool:
        """The next document is usually right after the last."""
        nearby = self.text.find(wanted, self.place, self.place + len(wanted) + NEARBY_LETTERS)
        if nearby < 0 and wanted in self.held_out:
            return True
        self.place = nearby if nearby >= 0 else self.text.find(wanted)
        return self.place >= 0
