"""`--from CHECKPOINT`: a new run that goes on from another's checkpoint, with its settings as the defaults."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dsprune.config import Settings, flatten, parse_settings
from dsprune.errors import UserError, blaming
from dsprune.manifest import read_manifest

# What the checkpoint's tensors embody.
_SETTLED = ("sparsity", "method", "align", "train.freeze_embeddings", "cocurve.", "published.", "curvature")
_OF_THE_DATA = ("data_weights", "field", "own_text", "train.own_text_tokens")
_OF_THE_ROWS = ("seq_len", "seed", "own_text")


def settings_from(values: Mapping[str, Any]) -> Settings:
    """Check a command's settings, with what a fork inherits filled in."""
    given = {key: value for key, value in flatten(values) if value is not None}
    if not given.get("fork"):
        return parse_settings(values)
    folder = Path(str(given["fork"])).expanduser().absolute()
    given["fork"] = str(folder)
    if (marker := Path(str(given.get("out"))) / "run.json").is_file() and any(marker.parent.glob("checkpoints/step-*")):
        with blaming(f"Cannot read {marker}"):  # it has begun, and the parent's checkpoint may be gone
            return parse_settings(json.loads(marker.read_bytes())["asked"] | given)
    with blaming(f"--from {folder} is not a checkpoint, such as RUN/checkpoints/step-000001000"):
        manifest = read_manifest(folder)
    inherited = parse_settings(manifest["run"]["settings"] | {"out": "parent"})
    defaults = {key: value for key, value in inherited.flat().items() if key in manifest["run"]["settings"]}
    for key in _OF_THE_DATA if "data" in given else ["train.own_text_tokens"] * ("tokens" in given):
        defaults.pop(key, None)
    defaults["milestones"] = [each for each in inherited.milestones if each > _reached(manifest["state"], inherited)]
    settings = parse_settings(defaults | given)
    _check(settings, inherited, manifest["state"])
    return settings


def _reads_the_same_rows(parent: Mapping[str, Any], fork: Mapping[str, Any]) -> bool:
    """Of two runs' records."""
    return parent["data"] == fork["data"] and all(
        parent["settings"][key] == fork["settings"][key] for key in _OF_THE_ROWS
    )


def state_of_fork(manifest: dict[str, Any], record: Mapping[str, Any]) -> dict[str, Any]:
    progress = manifest["state"]["progress"] | {"timed_tokens": 0, "timed_seconds": 0.0}
    if not _reads_the_same_rows(manifest["run"], record):
        progress |= {"row": 0, "first_row": 0}
    if progress["stage"] == "done":  # its learning rate has fallen to zero
        progress |= {"stage": "recover", "stage_start_tokens": progress["tokens"], "warmup_start": progress["step"]}
    return manifest["state"] | {"progress": progress}


def _reached(state: dict[str, Any], settings: Settings) -> float:
    if state["progress"]["stage"] in ("cut", "recover", "done"):
        return settings.sparsity
    return state["method"]["sparsity"] if state["method"] else settings.uses_cocurve and settings.cocurve_stops[-1]


def _check(settings: Settings, parent: Settings, state: dict[str, Any]) -> None:
    now, then, spent = settings.flat(), parent.flat(), state["progress"]["tokens"]
    for key in sorted(now):
        if key.startswith(_SETTLED) and now[key] != then.get(key):
            raise UserError(f"A fork cannot change {key}, which is {then.get(key, 'unset')} in {settings.fork}.")
    if settings.tokens < spent + 2 * settings.batch_tokens:
        raise UserError(
            f"--tokens counts the {spent:,} that {settings.fork} has spent, so {settings.tokens:,} leaves too few. "
            f"Give at least {spent + 2 * settings.batch_tokens}."
        )
    if passed := [each for each in settings.milestones if each <= _reached(state, parent)]:
        raise UserError(f"{settings.fork} is already past the milestone {passed[0]:g}.")
