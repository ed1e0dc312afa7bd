"""Everything before the first step: checking the inputs, getting the data ready, and settling the settings."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from dsprune import data, recipe
from dsprune.config import Settings, parse_settings
from dsprune.errors import UserError
from dsprune.models.folder import check_same_tokenizer, fingerprint, is_instruct, open_model, open_tokenizer
from dsprune.models.source import ModelSource
from dsprune.parallel.ds_config import adopt_ds_config, check_engine_config, read_ds_config
from dsprune.parallel.hardware import check_fits, fast_dtype
from dsprune.parallel.micro_batch import fit_micro_batch
from dsprune.parallel.world import World
from dsprune.run_folder import RunFolder
from dsprune.units.layout import Units
from dsprune.units.selector import check_reachable


@dataclass(frozen=True)
class Job:
    settings: Settings
    student: ModelSource
    teacher: ModelSource
    data_fingerprint: str
    stream: data.Stream
    held_out: data.Batch

    @property
    def tokens_per_step(self) -> float:
        return self.stream.tokens_in(self.settings.batch_tokens // self.settings.seq_len)


def prepare(settings: Settings, run: RunFolder, world: World) -> Job:
    """The cheap checks come first. Nothing that an earlier run left is changed unless this one continues it."""
    settings = _with_absolute_paths(settings)
    has_data = world.on_main(lambda: bool(run.begun_with()) and run.data.exists())
    with world.agreeing():
        read_ds_config(settings.ds_config)
        if settings.data and world.is_main and not has_data:
            data.check_sources(settings.data)
    with world.agreeing():
        student, tokenizer = open_model(settings.model), open_tokenizer(settings.model)
        teacher = open_model(settings.teacher) if settings.teacher else student
        if settings.teacher:
            check_same_tokenizer(settings.model, settings.teacher)
        for name, model in (settings.model, student), (settings.teacher, teacher):
            if (count := max(tokenizer.get_vocab().values()) + 1) > (rows := model.architecture.config.vocab_size):
                raise UserError(f"The tokenizer has {count} tokens, but {name} has embeddings for only {rows}.")
    prints = world.on_main(lambda: {"model": fingerprint(student), "teacher": fingerprint(teacher)})
    settings = recipe.with_sizes(world.on_main(lambda: run.adopt(settings, prints)), student.architecture)
    for sparsity in *settings.milestones, settings.sparsity:
        check_reachable(Units(student.architecture), sparsity, settings.align)

    def settled(conversations: bool) -> Settings:
        seq_len = recipe.default_seq_len(settings, student.architecture, conversations)
        adopted = adopt_ds_config(settings, seq_len, world.size)
        dtype = world.on_main(lambda: fast_dtype(world.device))
        sized = adopted.with_defaults({"seq_len": seq_len, "dtype": dtype})
        if not sized.tokens:
            return sized
        batched = recipe.with_batch(sized, world.size)
        fitted = batched.with_defaults(fit_micro_batch(batched, student.architecture, teacher.architecture, world))
        check_engine_config(fitted, student.architecture, world)
        return fitted

    other_teacher = prints["model"] != prints["teacher"]
    sources = settings.data
    if not sources and not has_data:
        if not is_instruct(student, tokenizer):
            tokenizer.chat_template = None
        early = settled(conversations=bool(tokenizer.chat_template))
        if early.tokens:  # refuse too few before writing any
            recipe.with_schedule(early, student.architecture, early.batch_tokens, other_teacher)
        # Named by all that it depends on, so that no other change of settings throws it away.
        name = f"{prints['model'][:8]}-{early.seed}-{early.seq_len}-{early.dtype}-{early.train.own_text_tokens}"
        _write_own_text(student, tokenizer, early, run.own_text / name, world)
        sources = [str(run.own_text / name)]
    needed = settings.tokens + (settings.cocurve.refit_tokens or 0)
    world.on_main(lambda: data.prepare(sources, tokenizer, run.data, field=settings.field, tokens=needed))
    corpus = data.Corpus(run.data)
    settings = settled(corpus.has_conversations)
    stream = corpus.stream(settings.seq_len, settings.seed)
    held_out = corpus.held_out(settings.seq_len, settings.train.validation_tokens)
    if settings.tokens:
        per_step = stream.tokens_in(settings.batch_tokens // settings.seq_len)
        settings = recipe.with_schedule(settings, student.architecture, per_step, other_teacher)
    return Job(settings, student, teacher, corpus.fingerprint, stream, held_out)


def _with_absolute_paths(settings: Settings) -> Settings:
    """So that the saved settings mean the same from any directory."""
    given = settings.given()
    for key in "model", "teacher", "ds_config":
        if given.get(key) and Path(given[key]).exists():
            given[key] = str(Path(given[key]).resolve())
    return parse_settings(given | {"data": [str(Path(source).expanduser().absolute()) for source in settings.data]})


def _write_own_text(source: ModelSource, tokenizer: Any, settings: Settings, folder: Path, world: World) -> None:
    parts = range(data.own_text_parts(settings.train.own_text_tokens, settings.seq_len))[world.rank :: world.size]
    with world.agreeing():
        who_needs = "To write its own text, the model needs"
        check_fits(source.architecture.parameters, settings.dtype, world.device, who_needs, " Give --data.")
        model = source.load(getattr(torch, settings.dtype), world.device)
        shown = tqdm(parts, desc="No --data, so the model writes its own", unit="part", disable=not world.is_main)
        data.write_own_text(model, tokenizer, folder, shown, seq_len=settings.seq_len, seed=settings.seed)
