"""Files on a disk or in an object store. A location is a path or a URL, and every read is ranged and retried."""

import errno
import glob
import io
import logging
import os
import random
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import fsspec

from dsprune.errors import Interrupted, UserError

PAUSES = (0.5, 1, 2, 4, 8, 16, 32)  # seconds between the tries of a read
LOCAL_BUFFER, REMOTE_BUFFER = 2**16, 2**22
LASTING_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError, UnicodeEncodeError)
LASTING_CODES = (errno.EINVAL, errno.ENAMETOOLONG, errno.ELOOP)
# user:password@ (which may hold slashes), token@ (but not Azure's container@account), or a signed query.
CREDENTIALS = re.compile(r"://[^/]*:(?!\d+/).*@|^(?!abfss?:|az:)[^/]*//[^/]*@|\?.*=")

T = TypeVar("T")


class Unreadable(UserError):
    """The bytes could not be fetched, which says nothing about what they are."""


class Missing(UserError):
    """What the user named is not there."""


class Outage(Unreadable, Interrupted):
    """A failure that outlasted the retries, and may still pass."""


@dataclass(frozen=True, slots=True)
class File:
    location: str
    size: int
    is_folder: bool
    stamp: str  # changes when the file is written

    @property
    def name(self) -> str:
        return self.location.rpartition("/")[2]


def is_remote(location: str) -> bool:
    return "://" in location


def checked(source: str) -> str:
    """What the user typed, if it is safe to store and to show."""
    if is_remote(source) and CREDENTIALS.search(source):
        raise UserError(
            "a data URL holds a user name, a password or a query, which would be saved with the run. "
            "Give credentials through the environment or the store's own configuration"
        )
    return source.removeprefix("file://")


def absolute(source: str) -> str:
    """The same source from any working directory. A URL is left as it is."""
    source = checked(source)
    # Path.expanduser raises on an unknown user.
    return source if is_remote(source) or not source else str(Path(os.path.expanduser(source)).absolute())  # noqa: PTH111


def canonical(location: str) -> str:
    """The same for every name of a file."""
    return location if is_remote(location) else os.path.realpath(location)


def filesystem(location: str) -> Any:
    return _filesystem(location.partition("://")[0] if is_remote(location) else "file", os.getpid())


@cache
def _filesystem(protocol: str, process: int) -> Any:
    """Connections do not survive a fork, so each process has its own. The Hub asks for a listing at every read."""
    try:
        return fsspec.filesystem(protocol, use_listings_cache=protocol == "hf", skip_instance_cache=True)
    except ImportError as error:
        advice = "Install s3fs" if protocol in ("s3", "s3a") else str(error)
        raise Unreadable(f"{protocol}:// needs a package that is not installed. {advice}") from error
    except (ValueError, TypeError) as error:
        raise Unreadable(f"{protocol}:// is not a kind of URL that fsspec can open by itself ({error})") from error


def _described(location: str, details: dict[str, Any]) -> File:
    stamp = details.get("ETag") or details.get("etag") or details.get("blob_id") or details.get("mtime") or ""
    return File(location, details.get("size") or 0, details["type"] == "directory", str(stamp))


def look_up(location: str) -> File | None:
    try:
        return _described(location, filesystem(location).info(location))
    except (FileNotFoundError, NotADirectoryError):
        return None


def existing(location: str) -> File:
    return retried(location, lambda: _described(location, filesystem(location).info(location)))


def listing(folder: str) -> list[File]:
    """Without hidden files."""
    if not is_remote(folder):  # fsspec's would pass over a dead link in silence
        return [existing(f"{folder}/{path.name}") for path in sorted(Path(folder).iterdir()) if path.name[0] != "."]
    entries = {entry["name"].rstrip("/"): entry for entry in filesystem(folder).ls(folder, detail=True)}
    entries.pop(filesystem(folder)._strip_protocol(folder), None)  # a store may keep a marker for the folder itself
    files = (_described(f"{folder}/{name.rpartition('/')[2]}", entries[name]) for name in sorted(entries))
    return [file for file in files if file.name[0] != "."]


def literal_start(pattern: str) -> tuple[str, str]:
    """The folder in which a pattern starts, and the rest. The name of a folder on the disk is never a pattern."""
    folder = ""
    for name in pattern.split("/")[:-1]:
        if re.search(r"[*?[{]", name) and not os.path.isdir(folder + name):  # noqa: PTH112
            break
        folder += f"{name}/"
    return folder, pattern.removeprefix(folder)


def matching(folder: str, pattern: str) -> list[File]:
    """Where brackets match nothing as a set of characters, they are taken as they stand."""
    for form in dict.fromkeys([pattern, pattern.replace("[", "[[]")]):
        if is_remote(folder):
            store = filesystem(folder)
            found = store.glob(folder + form, detail=True)
            hits = [_described(store.unstrip_protocol(name), found[name]) for name in sorted(found)]
        else:  # fsspec's glob would take hidden files too
            names = glob.glob(glob.escape(folder) + form, recursive=True)  # noqa: PTH207
            hits = [existing(name.rstrip("/")) for name in sorted(names)]
        if hits:
            break
    return hits


def has_size(location: str, size: int) -> bool:
    return os.path.isfile(location) and os.path.getsize(location) == size  # noqa: PTH113, PTH202 (these never raise)


def retried(location: str, attempt: Callable[[], T]) -> T:
    pauses = iter(PAUSES)
    while True:
        try:
            return attempt()
        except UserError:
            raise
        except Exception as error:  # each store's library has its own classes
            lasting = isinstance(error, LASTING_ERRORS) or getattr(error, "errno", None) in LASTING_CODES
            cause = "no such file" if isinstance(error, FileNotFoundError) else str(error) or type(error).__name__
            if lasting or (pause := next(pauses, None)) is None:
                raise (Unreadable if lasting else Outage)(f"cannot read {location}: {cause}") from error
            logging.getLogger(__name__).warning("Reading %s failed (%s). Trying again.", location, cause)
            time.sleep(pause * random.uniform(0.5, 1.5))  # or all ranks would come back at once


def _fetch(location: str, offset: int, size: int) -> bytes:
    if is_remote(location):
        options = {"cache_type": "none"} if location.startswith("hf://") else {}  # or it reads megabytes ahead
        return filesystem(location).cat_file(location, start=offset, end=offset + size, **options) if size else b""
    descriptor = os.open(location, os.O_RDONLY)
    try:
        return os.pread(descriptor, size, offset)
    finally:
        os.close(descriptor)


def read_range(location: str, offset: int, size: int) -> bytes:
    """No file stays open, so any number of shards costs the same."""
    data = retried(location, lambda: _fetch(location, offset, size))
    if len(data) != size:
        raise Unreadable(f"{location} is cut off or has changed: it has no bytes {offset:,} to {offset + size:,}")
    return data


def read_whole(location: str) -> bytes:
    return retried(location, lambda: filesystem(location).cat_file(location))


class Ranges(io.RawIOBase):
    """A file for libraries to read, in which each read is one `read_range`."""

    def __init__(self, location: str, size: int) -> None:
        self.location, self.size, self.place = location, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.place = offset + (0, self.place, self.size)[whence]
        return self.place

    def readinto(self, buffer: Any) -> int:
        count = max(0, min(len(buffer), self.size - self.place))
        memoryview(buffer).cast("B")[:count] = read_range(self.location, self.place, count)
        self.place += count
        return count


def opened(file: File) -> io.BufferedReader:
    """For reading from start to end."""
    buffer = REMOTE_BUFFER if is_remote(file.location) else LOCAL_BUFFER
    return io.BufferedReader(Ranges(file.location, file.size), buffer)
