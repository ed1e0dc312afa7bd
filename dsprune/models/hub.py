"""Fetching models from the Hugging Face Hub, or from its cache when the Hub cannot be reached."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import snapshot_download
from huggingface_hub.errors import IncompleteSnapshotError

from dsprune.errors import blaming

_pins: list[dict[str, str]] = []  # the innermost is the last


@contextmanager
def pinned(revisions: dict[str, str]) -> Iterator[None]:
    """Fetch each repository in `revisions` at that commit, and add the commit of any other that is fetched.

    A repository that an adapter asks for at a revision of its own is listed as `name@revision`.
    """
    _pins.append(revisions)
    try:
        yield
    finally:
        _pins.pop()


class Location(NamedTuple):
    """A folder here, or one commit of a repository. Errors call it `name`."""

    name: str
    folder: Path
    commit: str | None = None

    @classmethod
    def of(cls, name: str, *patterns: str, revision: str | None = None) -> "Location":
        """With the files that match `patterns` at hand."""
        if Path(name).is_dir():
            return cls(name, Path(name))
        pins, key = _pins[-1] if _pins else {}, f"{name}@{revision}" if revision else name
        folder = _snapshot(name, pins.get(key, revision), patterns)
        return cls(name, folder, pins.setdefault(key, folder.name))

    def fetch(self, *patterns: str) -> Path:
        """The folder, with the files that match `patterns` at hand too."""
        return _snapshot(self.name, self.commit, patterns) if self.commit else self.folder


def _snapshot(name: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    with blaming(f"{name} is not a folder here, and cannot be fetched from the Hugging Face Hub"):
        try:
            return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns)))
        except IncompleteSnapshotError as error:  # from_pretrained caches only what it needs, and so may we
            return Path(error.snapshot_path)
