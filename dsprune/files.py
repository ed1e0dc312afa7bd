"""Writing files and folders so that they appear whole or not at all."""

import errno
import fcntl
import json
import os
import shutil
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dsprune.errors import UserError, blaming

_SET_ASIDE = ".removed-"


def partial_path(path: Path) -> Path:
    """Where `path` is assembled before it takes its name."""
    return path.with_name(f".{path.name}.partial")


def remove(path: Path) -> None:
    """NFS keeps a deleted file that is still open, under another name. Its folder is set aside for a later call."""
    if not path.is_dir() or path.is_symlink():
        path.unlink(missing_ok=True)
        return
    remove_leftovers(path.parent)
    try:
        shutil.rmtree(path)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EBUSY):
            raise
        shutil.rmtree(path.rename(path.with_name(_SET_ASIDE + uuid.uuid4().hex)), ignore_errors=True)


def remove_leftovers(folder: Path) -> None:
    for path in folder.glob(f"{_SET_ASIDE}*"):
        shutil.rmtree(path, ignore_errors=True)


def is_leftover(path: Path) -> bool:
    """Of something that was deleted on NFS."""
    return path.name.startswith((".nfs", _SET_ASIDE))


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
            is_ours = os.path.samestat(os.fstat(file.fileno()), path.stat())  # its last holder may have deleted it
        except (BlockingIOError, FileNotFoundError):
            is_ours = False
        if not is_ours:
            raise UserError(refusal)
        yield


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Refuse a second command that would write `path`. Any output that a user names is written inside this."""
    with locked(lock := path.with_name(f".{path.name}.lock"), f"Another command is writing {path}."):
        try:
            yield
        finally:
            lock.unlink()


def make_partial_folder(path: Path) -> Path:
    """With the mode, group and ACLs of the empty folder that it will replace, if there is one."""
    partial = partial_path(path)
    partial.mkdir(parents=True, exist_ok=True)
    if path.is_dir():
        with suppress(PermissionError):  # only root can give a folder away, and only a member can name a group
            os.chown(partial, -1, path.stat().st_gid)
            os.chown(partial, path.stat().st_uid, -1)
        shutil.copystat(path, partial)
    return partial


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
        if path.is_dir():  # what is written inside its twin is as private as it, and has its group
            yield (made := make_partial_folder(path) / partial.name)
            for entry in list(made.iterdir()):
                entry.rename(partial / entry.name)
            remove(made)
        else:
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
