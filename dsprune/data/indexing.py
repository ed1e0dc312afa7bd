"""Building an index through which the user's files are used in place."""

import multiprocessing
import os
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from functools import partial
from pathlib import Path
from posixpath import basename
from typing import Any

import numpy as np

from dsprune.console import Meter
from dsprune.data import storage
from dsprune.data.copies import ALL_COPIES, COPIES_NOTE, Documents, cuts_for
from dsprune.data.cuts import LEFT_OUT, text_with
from dsprune.data.encoding import Encoder, own_threads_only, worker_count
from dsprune.data.in_place import TOKENIZER, InPlaceShard, Reading
from dsprune.data.journal import Journal, remove_journal
from dsprune.data.layouts import layout_of
from dsprune.data.likeness import ROW, Likeness, table_name
from dsprune.data.packed import VERSION, Packed, identity, write_index
from dsprune.data.packing import new_folder
from dsprune.data.scanning import Scanned, Span, scan
from dsprune.data.sources import Sources, find_raw
from dsprune.data.stretches import split
from dsprune.data.versioned import digest
from dsprune.errors import UserError

MIN_PARALLEL_BYTES = 2**22  # less is done before processes could start


def index(
    sources: Sequence[str],
    tokenizer: Any,
    out: Path,
    *,
    field: str | None = None,
    workers: int | None = None,
    trust_ids: bool = False,
) -> str:
    """Index files into the new folder `out`, and return a short report. After a stop, the same call goes on."""
    found = find_raw(sources)
    folder = out.resolve()
    spans = spans_of(found, field)
    with new_folder(out, resumable=True) as unfinished:
        write_in_place(found, spans, tokenizer, unfinished, workers=workers, trust_ids=trust_ids)
    remove_journal(folder)
    return "\n".join([f"indexed into {out}", *Packed(str(folder)).summary()])


def spans_of(found: Sources, field: str | None) -> list[Span]:
    spans = []
    for file in found.files + found.validation:
        if not (kind := layout_of(file.name)):
            raise UserError(
                f"{file.location}: only Megatron .bin, Parquet and uncompressed .tar files can be used in place. "
                "Use `dsprune data pack`"
            )
        layout = kind(file, field)
        spans += [Span(layout, number) for number in range(layout.spans())]
    return spans


def write_in_place(
    found: Sources,
    spans: Sequence[Span],
    tokenizer: Any,
    folder: Path,
    *,
    workers: int | None = None,
    trust_ids: bool = False,
    is_validated: bool = False,
) -> None:
    """Leaves the journal, for the caller to remove once nothing more can be lost.

    Nothing is held out of data that has a validation split, or `is_validated` by one elsewhere.
    """
    encoder = Encoder(tokenizer)
    how: dict[str, Any] = {"field": spans[0].layout.field, "bos": encoder.bos, "end_of_text": encoder.end_of_text}
    method = digest([VERSION, ROW.str, how, trust_ids, encoder.backend.to_str()])
    keys = [digest([method, layout.file, layout.spans(), number]) for layout, number in spans]
    with closing(Journal(folder)) as journal:
        missing = {key: span for key, span in zip(keys, spans, strict=True) if key not in journal.done}
        scan_one = partial(scan, encoder=encoder, likeness=Likeness(encoder.backend), trust_ids=trust_ids)
        results = scan_all(missing, scan_one, worker_count(workers))
        done = len(spans) - len(missing)
        with closing(results), Meter("indexing", len(spans), done=done) as meter:
            for key, scanned in results:
                journal.add(key, *scanned)
                meter.advance(1)
        (folder / TOKENIZER).parent.mkdir(exist_ok=True)
        encoder.backend.save(str(folder / TOKENIZER))
        how["entry_bytes"] = journal.entries.tell()
        shards, notes = described(spans, [journal.done[key] for key in keys], Reading(str(folder), **how))
        write_table(folder, journal, keys)
        validation = {storage.absolute(file.location) for file in found.validation}
        for shard in shards:
            shard.split = "held-out" if shard.location in validation else "train"
        shards = shards if validation or is_validated else split(shards, found.title)
        if cuts := cuts_for([Documents(str(folder), shards)])[0]:
            shards = text_with(shards, cuts, LEFT_OUT)
            notes.append(COPIES_NOTE.format(len(cuts)))
        if not any(shard.split == "train" for shard in shards):
            raise UserError(f"{found.title}: {ALL_COPIES}")
        write_index(
            folder,
            shards,
            has_validation=bool(validation),
            reading=how,
            tokenizer=identity(tokenizer, with_template=False),
            documents={},
            notes=found.notes + notes,
        )


def write_table(folder: Path, journal: Journal, keys: Sequence[str]) -> None:
    before = 0
    with (folder / table_name("text")).open("wb") as table:
        for key in keys:
            rows = np.frombuffer(journal.documents(key), ROW).copy()
            rows["start"] += before
            table.write(rows.tobytes())
            before += journal.done[key]["tokens"]


def described(
    spans: Sequence[Span], facts: Sequence[dict[str, Any]], reading: Reading
) -> tuple[list[InPlaceShard], list[str]]:
    shards, ended, empty = [], set(), 0
    for span, known in zip(spans, map(dict, facts), strict=True):
        location = storage.absolute(span.layout.file.location)
        del known["documents"]
        empty += known.pop("empty")
        if known.pop("has_ends"):
            ended.add(location)
        shards.append(InPlaceShard(reading, location, span.layout.file.size, **known))
    filled = {shard.location for shard in shards if shard.tokens}
    if blank := {shard.location for shard in shards} - filled:
        raise UserError(f"{min(blank)}: the file holds no text")
    notes = [f"empty documents were left out: {empty:,}"] if empty else []
    if endless := filled - ended:
        first = basename(min(endless))
        notes.append(f"documents are joined with no end-of-text token in {len(endless):,} files, such as {first}")
    return [shard for shard in shards if shard.tokens], notes


def scan_all(
    spans: dict[str, Span], scan_one: Callable[[Span], Scanned], workers: int
) -> Generator[tuple[str, Scanned]]:
    """In the order in which they finish. Parsing holds the GIL, so the workers are processes."""
    with own_threads_only():
        if min(workers, len(spans)) < 2 or sum(span.layout.file.size for span in spans.values()) < MIN_PARALLEL_BYTES:
            yield from ((key, scan_one(span)) for key, span in spans.items())
            return
        # Any other way of starting them would run the caller's script again.
        pool = ProcessPoolExecutor(min(workers, len(spans)), multiprocessing.get_context("fork"), _begin, (scan_one,))
        try:
            futures = {pool.submit(_scan, span): key for key, span in spans.items()}
            for future in as_completed(futures):
                yield futures.pop(future), future.result()
        except BrokenProcessPool as error:
            raise UserError(
                "a process that was indexing was killed, perhaps for memory. Try fewer --workers"
            ) from error
        finally:
            pool.shutdown(cancel_futures=True)


_scan_one: Callable[[Span], Scanned]


def _begin(scan_one: Callable[[Span], Scanned]) -> None:
    """A worker holds its parent's locks, so it must not outlive a parent that is killed."""
    global _scan_one
    _scan_one = scan_one

    def follow_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def _scan(span: Span) -> Scanned:
    return _scan_one(span)
