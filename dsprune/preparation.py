"""Everything before the expensive part: checking the inputs, getting the data ready, and settling the settings."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dsprune import data, disk, files, recipe, serving
from dsprune.cocurve import protocols
from dsprune.config import Settings, parse_settings
from dsprune.data.tokenizer_check import check_tokens
from dsprune.data.writing import Writer
from dsprune.distill import fp8, teacher_cache
from dsprune.distill.checkpoint import find_damage, link_checkpoint
from dsprune.errors import UserError
from dsprune.goals import check_alignment, settle_goal
from dsprune.layout import Placement
from dsprune.manifest import read_manifest
from dsprune.models.folder import open_architecture, open_model
from dsprune.models.identity import weights_fingerprint
from dsprune.models.source import ModelSource
from dsprune.models.tokenizer import check_same_tokenizer, is_instruct, open_tokenizer
from dsprune.parallel.ds_config import check_engine_config
from dsprune.parallel.ds_file import read_ds_config
from dsprune.parallel.world import World
from dsprune.run_folder import RunFolder, model_changes
from dsprune.stock_check import check_against_stock
from dsprune.units.goal import Goal


@dataclass(frozen=True)
class Job:
    settings: Settings
    goal: Goal
    student: ModelSource
    teacher: ModelSource
    text: data.Mixture
    writer: Writer | None  # of the model's own text
    placement: Placement
    imaging: data.Imaging | None
    revisions: dict[str, str]  # of the Hub's repositories

    @property
    def models(self) -> dict[str, ModelSource]:
        return {"model": self.student, "teacher": self.teacher}

    @property
    def calibration_rows(self) -> int:
        """They come first, and training goes on from there."""
        calibrates = self.settings.uses_cocurve and not self.settings.fork
        return protocols.rows_used(self.settings, self.text.tokens_in(1)) if calibrates else 0


def prepare(settings: Settings, run: RunFolder, world: World, dry_run: bool, revisions: dict[str, str]) -> Job:
    """The cheap checks come first. Nothing that an earlier run left is changed unless this one continues it."""
    settings = _with_absolute_paths(settings)
    has_begun = world.on_main(lambda: bool(run.begun_with()))
    with world.agreeing(slow=True):
        read_ds_config(settings.ds_config)
        if settings.data and world.is_main and not (has_begun and run.data.exists()):
            data.check_sources(settings.data)
        if world.is_main and not has_begun:  # before the weights are fetched or read
            architecture = open_architecture(settings.model)
            check_alignment(settings, architecture)
            settle_goal(settings, architecture)
    with world.agreeing(slow=True):
        student, teacher, tokenizer = _open_models(settings)
        imaging = _imaging(settings, student, teacher)
    settings = world.on_main(lambda: run.adopt(settings, {"model": student, "teacher": teacher}), slow=True)
    if settings.fork and not world.on_main(run.outset):
        _secure_parent(Path(settings.fork), run, world)
    world.on_main(lambda: _check_parent(settings, run, student), slow=True)
    placement = Placement(student.architecture, teacher.architecture, world.machine, world.on_main(run.outset))
    with world.agreeing(slow=True):
        settings, goal = settle_goal(settings, student.architecture)
        if world.is_main and not (has_begun or settings.fork):
            serving.check_exact(student, settings)
    settings = placement.with_sizes(settings)
    if settings.uses_cocurve:
        protocols.check(settings, goal)
    with world.agreeing():
        if world.is_main and (dry_run or not has_begun):
            written = disk.run_bytes(settings, student.architecture, periodic=dry_run)
            disk.check_disk(run.path, written - files.size(run.checkpoints))
    placement.with_layout(settings)  # refuse before packing the data
    if not has_begun:
        world.on_main(lambda: _check_against_stock(settings, student, teacher, tokenizer, world.device), slow=True)
    if settings.data:
        needed = settings.tokens + (settings.cocurve.refit_tokens or 0)
        world.on_main(
            lambda: data.prepare(
                settings.data,
                tokenizer,
                run.data,
                field=settings.field,
                tokens=needed,
                weights=settings.data_weights,
                imaging=imaging,
                chat_tokens=settings.sft.tokens,
                begun=has_begun,
            ),
            slow=True,
        )
    # A run that has begun keeps its data and its length.
    lengths = world.on_main(lambda: _checked_lengths(run)) if settings.data and not has_begun else []
    settings = placement.with_layout(settings, lengths)
    text = run.text(settings)
    if settings.tokens:
        if not has_begun:
            spent = placement.outset.tokens if placement.outset else 0
            recipe.check_epochs(settings, spent, text.tokens_in(text.rows_per_epoch))
        fp8.check(settings, world.device)
        if folder := settings.train.teacher_cache:
            world.on_main(lambda: teacher_cache.claim(Path(folder), settings, teacher), slow=True)
        check_engine_config(settings, student.architecture, world)
        other_teacher = world.on_main(lambda: _is_another(teacher, student), slow=True)
        settings = recipe.with_schedule(
            settings, student.architecture, text.tokens_in(settings.batch_rows), other_teacher
        )
    with world.agreeing(slow=True):
        if settings.curvature and world.is_main and not run.curvature.exists():
            run.check_can_borrow(RunFolder(Path(settings.curvature)), settings, student, text.fingerprint)
    writer = Writer(text.own, tokenizer, is_instruct(student, tokenizer), not settings.data) if text.own else None
    job = Job(settings, goal, student, teacher, text, writer, placement, imaging, revisions)
    if settings.sft.tokens:
        text.supervised()  # refuses conversations that do not fit a row
    rows = job.calibration_rows or math.ceil(settings.tokens / text.tokens_in(1))
    if imaging and world.on_main(lambda: text.first_image(rows), slow=True) is None:
        advice = "none of the run's first rows has one (see --data, --data-weights and --seq-len)"
        raise _without_images(settings, advice)
    return job


def _check_against_stock(
    settings: Settings, student: ModelSource, teacher: ModelSource, tokenizer: Any, device: torch.device
) -> None:
    check_tokens(tokenizer)
    check_against_stock(settings.model, student, device)
    if settings.teacher:
        check_against_stock(settings.teacher, teacher, device)


def _checked_lengths(run: RunFolder) -> list[int]:
    """Of the conversations, in data that is large enough to score."""
    corpus = data.Corpus(run.data)
    corpus.check_size()
    return corpus.conversation_lengths().tolist()


def _is_another(teacher: ModelSource, student: ModelSource) -> bool:
    return teacher is not student and weights_fingerprint(teacher) != weights_fingerprint(student)


def _check_parent(settings: Settings, run: RunFolder, student: ModelSource) -> None:
    if run.parent.exists() and (changes := model_changes(read_manifest(run.parent)["run"], "model", student)):
        raise UserError(
            f"{settings.model} is not the model that the run of --from {settings.fork} began with: "
            f"{'; '.join(changes)}."
        )


def _open_models(settings: Settings) -> tuple[ModelSource, ModelSource, Any]:
    student, tokenizer = open_model(settings.model), open_tokenizer(settings.model)
    teacher = open_model(settings.teacher) if settings.teacher else student
    if settings.teacher:
        check_same_tokenizer(settings.model, settings.teacher)
    count = max(tokenizer.get_vocab().values()) + 1
    for name, model in (settings.model, student), (settings.teacher, teacher):
        if count > (rows := model.architecture.vocabulary):
            raise UserError(f"The tokenizer has {count} tokens, but {name} has embeddings for only {rows}.")
    return student, teacher, tokenizer


def _imaging(settings: Settings, student: ModelSource, teacher: ModelSource) -> data.Imaging | None:
    images = settings.images
    if not student.architecture.family.vision or images.text_only:
        return None
    ours, theirs = (data.Imaging.of(model.folder, images.max_pixels, images.most_bad) for model in (student, teacher))
    if not ours:
        raise _without_images(settings, "dsprune cannot show them to this family")
    if not settings.data:
        raise _without_images(settings, "there is no --data")
    if not theirs or ours.settings != theirs.settings:
        raise UserError(f"--teacher {settings.teacher} does not turn images into the same tokens as {settings.model}.")
    return ours


def _without_images(settings: Settings, cause: str) -> UserError:
    return UserError(
        f"{settings.model} takes images, and {cause}. Pruned on text alone it may lose its sight. To accept that, add "
        "--set images.text_only=true."
    )


def _secure_parent(checkpoint: Path, run: RunFolder, world: World) -> None:
    """Before the data is prepared, for a parent that is running deletes its older checkpoints."""
    world.on_main(lambda: files.remove(files.partial_path(run.parent)))
    link_checkpoint(checkpoint, files.partial_path(run.parent), world)
    if damage := find_damage(files.partial_path(run.parent), world):
        raise UserError(f"--from {checkpoint} is damaged ({damage}).")
    world.on_main(lambda: files.publish(run.parent))


def _with_absolute_paths(settings: Settings) -> Settings:
    """So that the saved settings mean the same from any directory."""
    given = settings.given()
    for key in "model", "teacher", "target_config", "ds_config", "curvature":
        if given.get(key) and Path(given[key]).exists():
            given[key] = str(Path(given[key]).resolve())
    if folder := given.get("train.teacher_cache"):
        given["train.teacher_cache"] = str(Path(folder).expanduser().resolve())
    return parse_settings(given | {"data": [data.absolute(source) for source in settings.data]})
