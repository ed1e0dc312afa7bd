"""A run's folder: whose it is, and whether a command continues it."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dsprune import files
from dsprune.cocurve.saved import basis
from dsprune.config import Settings
from dsprune.data import Corpus, Mixture, OwnText
from dsprune.errors import UserError, blaming
from dsprune.forking import PARENT
from dsprune.manifest import Outset

FORMAT_VERSION = 1
# Settings that do not alter what a run computes.
_FREE_TO_CHANGE = ("out", "tp", "micro_batch", "checkpoint_every", "ds_config", "curvature", "runtime.", "export.")


_DECIDE_THE_DATA = (
    "data",
    "data_weights",
    "field",
    "images.max_pixels",
    "images.most_bad",
    "images.text_only",
    "tokens",
    "sft.tokens",
    "method",
    "cocurve.refit_tokens",
)


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.marker, self.config, self.summary = path / "run.json", path / "config.yaml", path / "summary.json"
        self.data, self.own_text, self.rounds = path / "data", path / "own-text", path / "cocurve"
        self.checkpoints, self.tensorboard, self.model = path / "checkpoints", path / "tensorboard", path / "model"
        self.curvature, self.parent, self.mask = path / "curvature", path / PARENT, path / "mask.json"
        self.report, self.showcase = path / "report.html", path / "showcase.json"
        self._lock = path / ".dsprune.lock"

    def milestones(self, sparsities: list[float]) -> dict[float, Path]:
        return {sparsity: self.path / "milestones" / f"{100 * sparsity:g}" for sparsity in sparsities}

    def inner(self, name: str) -> "RunFolder":
        """A run inside this one, with the same data."""
        inner = RunFolder(self.path / name)
        inner.data = self.data
        return inner

    def rehearsal(self) -> "RunFolder":
        return self.inner(".rehearsal")

    def text(self, settings: Settings) -> Mixture:
        """The data must be prepared. The model's own text may be still to write."""
        own = None
        if settings.own_text:
            own = OwnText(
                self.own_text, seq_len=settings.seq_len, tokens=settings.train.own_text_tokens, seed=settings.seed
            )
        corpus = Corpus(self.data) if settings.data else None
        return Mixture(corpus, own, settings.own_text, settings.seq_len, settings.seed)

    def outset(self) -> Outset | None:
        """The newest checkpoint that looks whole, or that of `--from`."""
        for folder in [*sorted(self.checkpoints.glob("step-*"), reverse=True), self.parent]:
            with suppress(OSError, ValueError, KeyError):
                return Outset.at(folder)
        return None

    def begun_with(self) -> dict[str, Any] | None:
        """The resolved settings, once training has begun. config.yaml is the user's copy, and is never read back."""
        return self.record().get("settings")

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder against other jobs."""
        existed, had_data = self.path.exists(), self.data.exists()
        ours = {self._lock, files.partial_path(self.marker)}
        if existed and not self.record() and not (self.path.is_dir() and self._holds_only(ours)):
            raise UserError(f"--out {self.path} exists and is not a dsprune run. Name a new or empty folder.")
        is_void = False
        try:
            with files.locked(self._lock, f"Another job is running in {self.path}."):
                try:
                    yield
                except UserError:
                    # Refused before it began: leave no trace, unless a dry run has prepared data here.
                    if is_void := not self.begun_with() and not (had_data and self.data.exists()):
                        for path in self.data, self.parent, self.marker, self._lock:
                            _remove_with_partial(path)
                    raise
        finally:
            files.remove_leftovers(self.path)
            if is_void and not existed:
                with suppress(OSError):  # NFS may still hold a file of ours
                    self.path.rmdir()

    def _holds_only(self, paths: set[Path]) -> bool:
        return all(path in paths or files.is_leftover(path) for path in self.path.iterdir())

    def adopt(self, settings: Settings, fingerprints: dict[str, str]) -> Settings:
        """Complete the settings from the run that has begun here. If none has, keep only data prepared for them.

        What the rules chose at the start stays, whatever the machine, the layout or the release that resumes.
        """
        asked, found = _binding(settings.given()), self.record()
        if not (stored := found.get("settings")):
            before = found.get("asked", {})
            if found.get("fingerprints") != fingerprints or any(
                before.get(k) != asked.get(k) for k in _DECIDE_THE_DATA
            ):
                _remove_with_partial(self.data)
            if before.get("fork") != asked.get("fork"):
                _remove_with_partial(self.parent)
            files.write_json(self.marker, {"dsprune_run": FORMAT_VERSION, "fingerprints": fingerprints, "asked": asked})
            return settings
        now = settings.flat()
        changes = [
            f"{key} was {stored.get(key, 'unset')} and is now {now.get(key, 'unset')}"
            for key in sorted(asked.keys() | found["asked"].keys())
            if now.get(key) != stored.get(key)
        ]
        changes = changes or [
            f"the {role} has other weights now"
            for role, fingerprint in fingerprints.items()
            if fingerprint != found["fingerprints"][role]
        ]
        if changes:
            raise UserError(
                f"{self.path} holds another run: {'; '.join(changes)}. Repeat its settings to resume it, "
                "or name another --out."
            )
        return settings.with_defaults(stored)

    def begin(self, settings: Settings, data_fingerprint: str, dense_config: dict[str, Any]) -> None:
        """With the dense config, a checkpoint can be cut and described where the dense model is not at hand."""
        record = self.record()
        if record.get("data", data_fingerprint) != data_fingerprint:
            raise UserError(f"The data is not what the run in {self.path} began with. Name another --out.")
        files.remove(self.rehearsal().path)  # of a dry run that was killed
        record |= {"data": data_fingerprint, "settings": _binding(settings.flat()), "dense_config": dense_config}
        files.write_json(self.marker, record)

    def check_can_borrow(self, lender: "RunFolder", settings: Settings, data_fingerprint: str) -> None:
        """Refuse unless the lender's curvature is what this run would measure."""
        theirs = lender.record()
        if not theirs.get("settings") or not lender.curvature.is_dir():
            raise UserError(f"--curvature {lender.path} is not a run in which CoCurve has measured anything.")
        then, now = basis(theirs["settings"]), basis(settings.flat())
        changes = [f"{key} was {then[key]} and is now {now[key]}" for key in now if then[key] != now[key]]
        if theirs["fingerprints"]["model"] != self.record()["fingerprints"]["model"]:
            changes.append("the model has other weights")
        if theirs["data"] != data_fingerprint:
            changes.append("the data differs")
        if changes:
            raise UserError(f"The curvature in {lender.path} does not apply: {'; '.join(changes)}.")

    def borrow_from(self, lender: "RunFolder") -> None:
        for theirs, ours in (lender.own_text, self.own_text), (lender.curvature, self.curvature):
            if theirs.is_dir() and not ours.exists():
                with files.atomic(ours) as partial:
                    shutil.copytree(theirs, partial, ignore=shutil.ignore_patterns(".*"))

    def write_summary(self, summary: dict[str, Any]) -> None:
        files.write_json(self.summary, {"format_version": FORMAT_VERSION} | summary)

    def read_summary(self) -> dict[str, Any]:
        """Empty until the run has finished."""
        return json.loads(self.summary.read_bytes()) if self.summary.exists() and self.model.exists() else {}

    def record(self) -> dict[str, Any]:
        if not self.marker.is_file():
            return {}
        with blaming(f"{self.path} is not a dsprune run, or its run.json is damaged"):
            record = json.loads(self.marker.read_bytes())
            if record["dsprune_run"] > FORMAT_VERSION:
                raise UserError(f"{self.path} was written by a newer dsprune. Upgrade to use it.")
        return record


def _binding(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if not key.startswith(_FREE_TO_CHANGE)}


def _remove_with_partial(path: Path) -> None:
    files.remove(path)
    files.remove(files.partial_path(path))
