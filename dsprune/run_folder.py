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

    def adopt(self, settings: Settings, fingerprints: dict[str, str]) -> Settings | None:
        """Return the settings of the run that has begun here. If none has, keep only data prepared for this one."""
        wanted = {"dsprune_run": FORMAT_VERSION, "fingerprints": fingerprints, "request": _binding(settings.flat())}
        found = json.loads(self.marker.read_bytes() or "{}")
        if not self.config.exists():
            if found != wanted:
                files.remove(self.data)
                files.remove(self.own_text)
                self.marker.write_text(json.dumps(wanted, indent=1))
            return None
        stored = self.settings()
        self.check_same(settings, stored, only=settings.flat().keys() & settings.given().keys())
        for role, fingerprint in fingerprints.items():
            if found["fingerprints"].get(role) != fingerprint:
                raise UserError(f"The {role} is not the one that the run in {self.path} began with.")
        return stored

    def settings(self) -> Settings:
        return parse_settings(read_settings_file(self.config))

    def check_same(self, settings: Settings, stored: Settings, only: set[str] | None = None) -> None:
        now, before = _binding(settings.flat()), _binding(stored.flat())
        keys = sorted(key for key in now.keys() | before.keys() if only is None or key in only)
        changes = [
            f"{key} was {before.get(key, 'unset')} and is now {now.get(key, 'unset')}"
            for key in keys
            if now.get(key) != before.get(key)
        ]
        if changes:
            raise UserError(
                f"{self.path} holds a run with other settings: {'; '.join(changes)}. "
                "Repeat its settings to resume it, or name another --out."
            )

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
