"""A model folder's README.md, as the Hugging Face Hub shows it."""

import re
from pathlib import Path

import yaml

from dsprune.console import short
from dsprune.errors import blaming
from dsprune.files import atomic
from dsprune.models.architecture import Architecture
from dsprune.models.source import ModelSource
from dsprune.report.history import FILE, History
from dsprune.report.outcome import METHODS, quality_rows, size_rows


def write_card(folder: Path, model: ModelSource, history: History | None) -> None:
    with atomic(folder / "README.md") as path:
        path.write_text(card(model.architecture, history), encoding="utf-8")
    if history:
        history.write(folder, model)


def card(model: Architecture, history: History | None) -> str:
    metadata = {
        "library_name": "transformers",
        "pipeline_tag": "image-text-to-text" if model.family.vision else "text-generation",
        "tags": ["dsprune", *["pruned"] * bool(history)],
    }
    if history and history.is_on_hub:
        metadata["base_model"] = history.base_model
    with blaming(f"The model's {FILE} is damaged. Remove it to export without the model's history"):
        story = _story(model, history) if history else _without_story(model)
    sections = [*story, "## Loading", *_loading(model), "## Layers", _layers(model)]
    return f"---\n{yaml.safe_dump(metadata)}---\n\n" + "\n\n".join(sections) + "\n"


def _story(model: Architecture, history: History) -> list[str]:
    figures, name = history.figures, _as_text(history.base_model)
    training = f", with {short(figures['tokens'])} training tokens" if figures.get("tokens") else ""
    sizes = size_rows(figures)
    if model.parameters != figures["parameters"]:
        sizes["stored"] = f"{short(model.parameters)} parameters, of which the extra ones are padding with no effect"
    quality = ["Its quality has not been measured. `dsprune eval` does that."]
    if "kl" in figures:
        method = (
            f"KL is from {_as_text(figures['teacher'])}, in nats a token. Held-out tokens are from the run's own data, "
            "and own text is what the original model wrote. Other kinds of text may have suffered more."
        )
        quality = [_table(quality_rows(figures)), method]
    return [
        f"# {name}, pruned to {short(figures['parameters'])} parameters",
        f"Made with dsprune by {METHODS[history.method]}{training}. See the original model for its licence and uses.",
        "## What was removed",
        _table(sizes),
        "## Quality",
        *quality,
    ]


def _without_story(model: Architecture) -> list[str]:
    return [
        f"# A {model.config.model_type} model of {short(model.parameters)} parameters",
        "Exported with dsprune, which has no record of where these weights came from, or of their quality.",
    ]


def _loading(model: Architecture) -> list[str]:
    trust = ", trust_remote_code=True" * model.is_per_layer
    code = f"```python\nmodel = transformers.{model.auto_class}.from_pretrained(folder{trust})\n```"
    why = "A stock config cannot describe these layers, so `modeling_sliced.py` resizes those of the stock class."
    version = "5.17" if model.config.model_type.startswith("gemma3") else "4.57"
    return [code, f"{why} It needs transformers {version} or later."] if model.is_per_layer else [code]


def _layers(model: Architecture) -> str:
    named = enumerate(model.layers) if model.is_per_layer else [(f"all {len(model.layers)}", model.layers[0])]
    rows = [f"| {name} | {layer.heads} | {layer.kv_heads} | {layer.ffn:,} |" for name, layer in named]
    title = f"The hidden size is {model.hidden_size:,}, and heads have {model.head_dim} channels.\n"
    return "\n".join([title, "| Layer | Query heads | KV groups | FFN channels |", "|---|---|---|---|", *rows])


def _table(rows: dict[str, str]) -> str:
    return "\n".join(["| | |", "|---|---|", *(f"| {name} | {_as_text(text)} |" for name, text in rows.items())])


def _as_text(text: str) -> str:
    return re.sub(r"[\\`*_<>\[\]|&#~$]", r"\\\g<0>", " ".join(text.split()))
