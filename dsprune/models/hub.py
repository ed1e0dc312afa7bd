"""Fetching models from the Hugging Face Hub, or from its cache when the Hub cannot be reached."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError
from huggingface_hub.utils.tqdm import tqdm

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


def pin(key: str, value: str) -> str:
    """The first value that the key had inside `pinned`, for anything else that a run must find again."""
    return _pins[-1].setdefault(key, value) if _pins else value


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
        if not self.commit or all((self.folder / pattern).exists() for pattern in patterns):
            return self.folder
        return _snapshot(self.name, self.commit, patterns)


class _NoBar(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def _snapshot(name: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    bar = None if any(pattern.endswith(".safetensors") for pattern in patterns) else _NoBar
    with blaming(f"{name} is not a folder here, and cannot be fetched from the Hugging Face Hub"):
        try:
            return Path(snapshot_download(name, revision=revision, allow_patterns=list(patterns), tqdm_class=bar))
        except Exception as error:
            if not _is_out_of_reach(error):  # a refusal or a full disk would leave the model without some of its files
                raise
            # from_pretrained caches only what it needs, which may be all that we do.
            with suppress(LocalEntryNotFoundError):
                return Path(snapshot_download(name, revision=revision, allow_patterns=[], local_files_only=True))
            raise


def _is_out_of_reach(error: BaseException | None) -> bool:
    """The library's HTTP client, and with it the class of the error, differs from one version to the next."""
    names = []
    while error:
        names.append(type(error).__name__)
        error = error.__cause__
    return constants.HF_HUB_OFFLINE or any(name.startswith(("Connect", "Offline", "Proxy")) for name in names)
