"""A run's folder: whose it is, and whether a command continues it."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from dsprune import files
from dsprune.config import Settings, parse_settings, read_settings_file
from dsprune.errors import UserError, blaming

FORMAT_VERSION = 1
# Settings that do not alter what a run computes.
_FREE_TO_CHANGE = ("out", "micro_batch", "checkpoint_every", "ds_config", "runtime.")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.marker, self.config, self.summary = path / "run.json", path / "config.yaml", path / "summary.json"
        self.data, self.own_text = path / "data", path / "own-text"
        self.checkpoints, self.tensorboard, self.model = path / "checkpoints", path / "tensorboard", path / "model"

    def milestone(self, sparsity: float) -> Path:
        return self.path / "milestones" / f"{100 * sparsity:g}"

    def check_ours(self) -> None:
        if self.marker.is_file():
            with blaming(f"{self.path} is not a dsprune run, or its run.json is damaged"):
                if json.loads(self.marker.read_bytes() or '{"dsprune_run": 0}')["dsprune_run"] > FORMAT_VERSION:
                    raise UserError(f"{self.path} was written by a newer dsprune. Upgrade to use it.")
        elif self.path.exists() and (not self.path.is_dir() or any(self.path.iterdir())):
            raise UserError(f"--out {self.path} exists and is not a dsprune run. Name a new or empty folder.")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder against other jobs. The lock ends with the process, however that ends."""
        self.check_ours()
        existed = self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        with self.marker.open("a") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise UserError(f"Another job is running in {self.path}.") from error
            try:
                yield
            except UserError:
                if not self.config.exists() and not self.own_text.exists():  # refused before it began: leave no trace
                    files.remove(self.data)
                    self.marker.unlink()
                    if not existed:
                        self.path.rmdir()
                raise

    def adopt(self, settings: Settings, fingerprints: dict[str, str]) -> Settings:
        """Complete the settings from the run that has begun here. If none has, keep only data prepared for them.

        What the rules chose at the start stays, whatever the machine, the layout or the release that resumes.
        """
        request = _binding(settings.flat())
        wanted = {"dsprune_run": FORMAT_VERSION, "fingerprints": fingerprints, "request": request}
        found = json.loads(self.marker.read_bytes() or "{}")
        if not self.config.exists():
            if found != wanted:
                files.remove(self.data)
                files.remove(self.own_text)
                self.marker.write_text(json.dumps(wanted, indent=1))
            return settings
        stored = _binding(self.settings().flat())
        changes = [
            f"{key} was {stored.get(key, 'unset')} and is now {request.get(key, 'unset')}"
            for key in sorted(request.keys() | found["request"].keys())
            if request.get(key) != stored.get(key)
        ]
        changes = changes or [
            f"the {role} has other weights now"
            for role in fingerprints
            if fingerprints[role] != found["fingerprints"][role]
        ]
        if changes:
            raise UserError(
                f"{self.path} holds another run: {'; '.join(changes)}. Repeat its settings to resume it, "
                "or name another --out."
            )
        return settings.with_defaults(stored)

    def settings(self) -> Settings:
        return parse_settings(read_settings_file(self.config))

    def write_settings(self, settings: Settings) -> None:
        with files.atomic(self.config) as path:
            path.write_text(yaml.safe_dump(settings.model_dump(mode="json"), sort_keys=False))

    def write_summary(self, summary: dict[str, Any]) -> None:
        with files.atomic(self.summary) as path:
            path.write_text(json.dumps({"format_version": FORMAT_VERSION} | summary, indent=1))

    def read_summary(self) -> dict[str, Any] | None:
        return json.loads(self.summary.read_bytes()) if self.summary.exists() and self.model.exists() else None


def _binding(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if not key.startswith(_FREE_TO_CHANGE)}
