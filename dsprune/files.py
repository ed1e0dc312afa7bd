"""Writing files and folders so that they appear whole or not at all."""

import fcntl
import json
import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dsprune.errors import UserError, blaming


def partial_path(path: Path) -> Path:
    """Where `path` is assembled before it takes its name."""
    return path.with_name(f".{path.name}.partial")


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def size(path: Path) -> int:
    return sum(each.stat().st_size for each in [path, *path.rglob("*")] if each.is_file())


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def publish(path: Path) -> None:
    """Give the finished partial file or folder its name, durably."""
    partial = partial_path(path)
    for entry in [*partial.rglob("*"), partial]:
        sync(entry)
    partial.replace(path)
    sync(path.parent)


@contextmanager
def locked(path: Path, refusal: str) -> Iterator[None]:
    """Hold the file against other jobs. The lock ends with the process, however that ends."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise UserError(refusal) from error
        yield


@contextmanager
def draining(path: Path) -> Iterator[None]:
    """Keep sending what is written under `path` to the disk, lest it fill the cache and then wait for a sync."""
    done = threading.Event()

    def drain() -> None:
        while not done.wait(0.05):
            for file in [path, *path.glob("*")]:
                with suppress(OSError), file.open("rb") as opened:
                    os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    (thread := threading.Thread(target=drain)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@contextmanager
def scratch(folder: Path) -> Iterator[None]:
    """An empty folder that lasts for the block."""
    remove(folder)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        remove(folder)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a path at which to create a file or folder, which becomes `path` if the block succeeds."""
    partial = partial_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    remove(partial)
    try:
        yield partial
        publish(path)
    finally:
        remove(partial)


def write_json(path: Path, value: dict[str, Any]) -> None:
    with atomic(path) as partial:
        partial.write_text(json.dumps(value, indent=1))


def read_json(path: Path, newest_version: int, remedy: str) -> dict[str, Any]:
    """A file of ours that states its `format_version`. `remedy` tells the user what to do if it is damaged."""
    with blaming(f"Cannot read {path}. {remedy}"):
        value = json.loads(path.read_bytes())
        if value["format_version"] > newest_version:
            raise UserError(f"{path} was written by a newer dsprune. Upgrade to use it.")
    return value
