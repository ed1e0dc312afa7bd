"""`--from CHECKPOINT`: a new run that goes on from another's checkpoint, with its settings as the defaults."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dsprune.config import MOST_COUNTED, Settings, flatten, parse_settings
from dsprune.console import say
from dsprune.errors import UserError, blaming
from dsprune.manifest import SLICED_STAGES, read_manifest
from dsprune.moving import found_again

PARENT = "parent"  # in the fork's folder, the checkpoint as it came, until the fork has one of its own
# What the checkpoint's tensors embody.
_GOAL = (
    "sparsity",
    "params",
    "target",
    "shape",
    "layers",
    "hidden_size",
    "images.prune_tower",
    "runtimes",
    "serving_tp",
)
_SETTLED = (*_GOAL, "method", "align", "train.freeze_embeddings", "cocurve.", "published.", "curvature")
_OF_THE_ROWS = ("seq_len", "seed", "own_text")


def settings_from(values: Mapping[str, Any]) -> Settings:
    """Check a command's settings, with what a fork inherits filled in. None takes a setting back to its default."""
    given = {key: value for key, value in flatten(values) if (key, value) != ("model", None)}
    if not given.get("fork"):
        return parse_settings(given)
    folder, out = Path(str(given["fork"])).expanduser().absolute(), Path(str(given.get("out")))
    given["fork"] = str(folder)
    if (out / "run.json").is_file():  # the parent may have deleted its checkpoint since
        with blaming(f"Cannot read {out / 'run.json'}"):
            asked = json.loads((out / "run.json").read_bytes())["asked"]
        if any(out.glob("checkpoints/step-*")):
            return parse_settings(_moved(asked, out) | given)
        if found_again(asked.get("fork", ""), out) == given["fork"] and (out / PARENT).is_dir():
            folder = out / PARENT
    with blaming(f"--from {folder} is not a checkpoint, such as RUN/checkpoints/step-000001000"):
        manifest = read_manifest(folder)
    run = out if folder == out / PARENT else folder.parents[1]
    parent, state = parse_settings(_moved(manifest["run"]["settings"], run) | {"out": out}), manifest["state"]
    defaults = {key: value for key, value in parent.given().items() if key not in _outdated(parent, given)}
    defaults["milestones"] = [each for each in parent.milestones if each > _reached(state, parent)]
    settings = parse_settings(defaults | given)
    _check(settings, parent, state)
    return settings


def state_of_fork(manifest: dict[str, Any], record: Mapping[str, Any]) -> dict[str, Any]:
    """`record` is the fork's."""
    parent, progress = manifest["run"], manifest["state"]["progress"] | {"timed_tokens": 0, "timed_seconds": 0.0}
    changed = ["data"] * (parent["data"] != record["data"])
    changed += [key for key in _OF_THE_ROWS if parent["settings"][key] != record["settings"][key]]
    if changed:
        say(f"The fork's {changed[0]} is not the parent's, so it reads its rows from the first.")
        progress |= {"row": 0, "first_row": 0, "sft_start_row": 0}
    if changed or parent["fingerprints"]["teacher"] != record["fingerprints"]["teacher"]:  # no longer comparable
        progress["findings"] = {key: value for key, value in progress["findings"].items() if key != "kl_after_cut"}
    if progress["stage"] == "done" or (progress["stage"] == "sft" and not _is_fine_tuning(manifest["state"])):
        # Its learning rate has fallen to zero.
        progress["findings"] = {key: value for key, value in progress["findings"].items() if "sft" not in key}
        progress |= {"stage": "recover", "stage_start_tokens": progress["tokens"], "warmup_start": progress["step"]}
    return manifest["state"] | {"progress": progress}


def _moved(stored: Mapping[str, Any], run: Path) -> dict[str, Any]:
    """With the inputs where they are now."""
    keys = stored.keys() & {"model", "teacher", "train.teacher_cache"}
    data = {"data": [found_again(source, run) for source in stored["data"]]} if "data" in stored else {}
    return {**stored, **{key: found_again(stored[key], run) for key in keys}, **data}


def _outdated(parent: Settings, given: Mapping[str, Any]) -> set[str]:
    """The parent's settings that mean nothing beside those given."""
    outdated = {"out"}
    if "data" in given:
        sources = parse_settings(parent.given() | {"data": given["data"], "data_weights": None}).data
        absolute = [each if each in parent.data else str(Path(each).expanduser().absolute()) for each in sources]
        if absolute != parent.data:
            outdated |= {"data_weights", "field"}
        if not parent.data:
            outdated.add("own_text")
    if (
        "sft.tokens" in given
        and not parse_settings(parent.given() | {"tokens": MOST_COUNTED, "sft.tokens": given["sft.tokens"]}).sft.tokens
    ):
        outdated.add("sft.lr")
    if "own_text" in outdated or given.keys() & {"tokens", "own_text"}:
        outdated.add("train.own_text_tokens")
    return outdated


def _is_fine_tuning(state: dict[str, Any]) -> bool:
    """As opposed to about to."""
    return state["progress"]["stage"] == "sft" and state["progress"]["tokens"] > state["progress"]["stage_start_tokens"]


def _reached(state: dict[str, Any], settings: Settings) -> float:
    if state["progress"]["stage"] in ("cut", *SLICED_STAGES):
        return settings.sparsity
    return state["method"]["sparsity"] if state["method"] else settings.sparsity_before_training


def _check(settings: Settings, parent: Settings, state: dict[str, Any]) -> None:
    now, then, spent = settings.flat(), parent.flat(), state["progress"]["tokens"]
    for key in sorted(now.keys() | then.keys()):
        if key.startswith(_SETTLED) and now.get(key) != then.get(key):
            raise UserError(f"A fork cannot change {key}, which is {then.get(key, 'unset')} in {settings.fork}.")
    if settings.tokens < (least := spent + 2 * (settings.batch_tokens or parent.batch_tokens)):
        raise UserError(
            f"--tokens counts the {spent:,} that {settings.fork} has spent, so {settings.tokens:,} leaves too few. "
            f"Give at least {least}."
        )
    left = settings.tokens - (state["progress"]["stage_start_tokens"] if _is_fine_tuning(state) else spent)
    if _is_fine_tuning(state) and abs(left - settings.sft.tokens) > parent.batch_tokens:
        raise UserError(
            f"{settings.fork} is being fine-tuned, so a fork of it needs sft.tokens={left}, the rest of its budget."
        )
    if settings.sft.tokens > left + parent.batch_tokens:
        raise UserError(f"sft.tokens cannot be {settings.sft.tokens}: after {settings.fork}, --tokens leaves {left}.")
    if passed := [each for each in settings.milestones if each <= _reached(state, parent)]:
        raise UserError(f"{settings.fork} is already past the milestone {passed[0]:g}.")
