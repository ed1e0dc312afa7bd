"""A run's folder: whose it is, and whether a command continues it."""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dsprune import files
from dsprune.cocurve.saved import basis
from dsprune.config import Settings
from dsprune.data import Corpus, Mixture, OwnText
from dsprune.errors import UserError, blaming
from dsprune.forking import PARENT
from dsprune.manifest import Outset, read_manifest
from dsprune.models.folder import open_model
from dsprune.models.hub import pinned
from dsprune.models.identity import changed_parts, config_changes, fingerprint
from dsprune.models.source import ModelSource
from dsprune.moving import found_again

FORMAT_VERSION = 2  # in version 1 the fingerprints cover a part of the weights, and no revision is pinned
SUMMARY_VERSION = 1
# Settings that do not alter what a run computes.
_FREE_TO_CHANGE = (
    *("out", "tp", "micro_batch", "checkpoint_every", "ds_config", "curvature"),
    *("runtime.", "export.", "train.max_epochs"),
)
# These say where something is now. Whether it is the same is told by its content.
_LOCATIONS = ("model", "teacher", "data", "target_config", "target.source", "train.teacher_cache")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.marker, self.config, self.summary = path / "run.json", path / "config.yaml", path / "summary.json"
        self.data, self.own_text, self.rounds = path / "data", path / "own-text", path / "cocurve"
        self.checkpoints, self.tensorboard, self.model = path / "checkpoints", path / "tensorboard", path / "model"
        self.curvature, self.parent, self.mask = path / "curvature", path / PARENT, path / "mask.json"
        self.report, self.showcase = path / "report.html", path / "showcase.json"
        self.inputs = path / ".dsprune-inputs"  # what a caller gave in memory, for as long as its call lasts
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
        ours = {self._lock, self.inputs, files.partial_path(self.marker)}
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

    def adopt(self, settings: Settings, models: Mapping[str, ModelSource]) -> Settings:
        """Complete the settings from the run that has begun here, if one has. `models` are by role.

        What the rules chose at the start stays, whatever the machine, the layout or the release that resumes.
        """
        asked, found = _binding(settings.given()), self.record()
        if not (stored := found.get("settings")):
            if not self._has_parent(settings.fork, found.get("asked", {}).get("fork")):
                _remove_with_partial(self.parent)
            files.write_json(self.marker, {"dsprune_run": FORMAT_VERSION, "asked": asked})
            return settings
        now = settings.flat()
        if self._has_parent(settings.fork, stored.get("fork")):
            now["fork"] = stored["fork"]
        elif settings.fork and settings.fork == stored.get("fork"):
            self._refuse([f"{settings.fork} is another checkpoint now"])
        self._refuse(_changed_settings(stored, now, asked.keys() | found["asked"].keys()))
        self._refuse([change for role, model in models.items() for change in model_changes(found, role, model)])
        return settings.with_defaults(stored)

    def begin(
        self, settings: Settings, models: Mapping[str, ModelSource], data: str, revisions: dict[str, str]
    ) -> None:
        """With the dense config, a checkpoint can be cut and described where the dense model is not at hand."""
        record, now = self.record(), _binding(settings.flat())
        if record.get("data", data) != data:
            raise UserError(f"The data is not what the run in {self.path} began with. Name another --out.")
        stored = record.get("settings", now)
        self._refuse(_changed_settings(stored, now, {key for key in stored if key.startswith("target.")}))
        files.remove(self.rehearsal().path)  # of a dry run that was killed
        record |= {
            "dsprune_run": FORMAT_VERSION,
            "fingerprints": {role: fingerprint(model) for role, model in models.items()},
            "revisions": revisions,
            "asked": record["asked"] | {key: now[key] for key in _LOCATIONS if key in record["asked"] and key in now},
            "data": data,
            "settings": now,
            "dense_config": json.loads(models["model"].architecture.config.to_json_string()),
        }
        files.write_json(self.marker, record)

    def revisions(self) -> dict[str, str]:
        """The commits of the Hub's repositories that the run began with."""
        return self.record().get("revisions", {})

    def dense_model(self) -> str:
        """The name of the model that the run began with, wherever it has moved together with the run."""
        record = self.record()
        if Path(name := record["settings"]["model"]).parts[-2:] == (self.inputs.name, "model"):
            name = str(self.inputs / "model")
            if not Path(name).is_dir():
                raise UserError(f"The run in {self.path} was given its model in memory, and keeps no copy of it.")
        with pinned(self.revisions()):
            model = open_model(name := found_again(name, self.path))
        if changes := model_changes(record, "model", model):
            raise UserError(f"{name} is not what the run in {self.path} began with: {'; '.join(changes)}.")
        return name

    def check_can_borrow(self, lender: "RunFolder", settings: Settings, model: ModelSource, data: str) -> None:
        """Refuse unless the lender's curvature is what this run would measure."""
        theirs = lender.record()
        if not theirs.get("settings") or not lender.curvature.is_dir():
            raise UserError(f"--curvature {lender.path} is not a run in which CoCurve has measured anything.")
        then, now = basis(theirs["settings"]), basis(settings.flat())
        changes = _changed_settings(then, now, now.keys()) + model_changes(theirs, "model", model)
        if theirs["data"] != data:
            changes.append("the data differs")
        if changes:
            raise UserError(f"The curvature in {lender.path} does not apply: {'; '.join(changes)}.")

    def borrow_from(self, lender: "RunFolder") -> None:
        for theirs, ours in (lender.own_text, self.own_text), (lender.curvature, self.curvature):
            if theirs.is_dir() and not ours.exists():
                with files.atomic(ours) as partial:
                    shutil.copytree(theirs, partial, ignore=shutil.ignore_patterns(".*"))

    def write_summary(self, summary: dict[str, Any]) -> None:
        files.write_json(self.summary, {"format_version": SUMMARY_VERSION} | summary)

    def read_summary(self) -> dict[str, Any]:
        """Empty until the run has finished."""
        if not (self.summary.exists() and self.model.exists()):
            return {}
        return files.read_json(self.summary, SUMMARY_VERSION, "Remove it, and the same command writes it again")

    def record(self) -> dict[str, Any]:
        if not self.marker.is_file():
            return {}
        with blaming(f"{self.path} is not a dsprune run, or its run.json is damaged"):
            record = json.loads(self.marker.read_bytes())
            if record["dsprune_run"] > FORMAT_VERSION:
                raise UserError(f"{self.path} was written by a newer dsprune. Upgrade to use it.")
        return record

    def _has_parent(self, named: str | None, before: str | None) -> bool:
        """Whether `named` is the checkpoint that was forked from `before`, which may have moved or been deleted."""
        if not (named and before and Path(named).name == Path(before).name):
            return False
        own = next(self.checkpoints.glob("step-*-base"), self.parent)
        with suppress(OSError, ValueError):
            return read_manifest(Path(named))["sha256"] == read_manifest(own)["sha256"]
        return Path(named).parts[-3:] == Path(before).parts[-3:]

    def _refuse(self, changes: list[str]) -> None:
        if changes:
            raise UserError(
                f"{self.path} holds another run: {'; '.join(changes)}. Repeat its settings to resume it, "
                "or name another --out."
            )


def model_changes(record: Mapping[str, Any], role: str, model: ModelSource) -> list[str]:
    """In words, how the model is not the one that had this role in the run of `record`."""
    if role == "teacher" and not record["settings"].get("teacher"):
        return []
    parts = changed_parts(model, record["fingerprints"][role])
    fields = config_changes(model.architecture, record["dense_config"]) if role == "model" else []
    described = [part for part in parts if not (part == "config" and fields)]
    return [f"the {role} has {'other' if part == 'weights' else 'another'} {part} now" for part in described] + [
        f"the {role}'s {field}" for field in fields
    ]


def _changed_settings(then: Mapping[str, Any], now: Mapping[str, Any], keys: Iterable[str]) -> list[str]:
    return [
        f"{key} was {then.get(key, 'unset')} and is now {now.get(key, 'unset')}"
        for key in sorted(keys)
        if _identity(key, now.get(key)) != _identity(key, then.get(key))
    ]


def _identity(key: str, value: Any) -> Any:
    """What a setting keeps when the project's folder moves."""
    return bool(value) if key in _LOCATIONS else value


def _binding(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if not key.startswith(_FREE_TO_CHANGE)}


def _remove_with_partial(path: Path) -> None:
    files.remove(path)
    files.remove(files.partial_path(path))
