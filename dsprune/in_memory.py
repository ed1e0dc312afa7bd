"""Models and data that a Python caller holds. They are written to a folder, and read from there like any others."""

import base64
import copy
import io
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import orjson
from PIL import Image
from torch import nn

from dsprune import files
from dsprune.data.attachments import IMAGE_FIELDS
from dsprune.data.documents import is_message
from dsprune.data.formats import format_of
from dsprune.errors import UserError, blaming

_LIKE_A_LOCATION = re.compile(r"[!-~]{1,1024}")  # no spaces, and no script that does without them
_ENTRIES_LOOKED_AT = 1000
_ROLES = "model", "teacher"


class InMemory:
    """`model` and `data` turn objects into the places where they will be `written`. Names pass through."""

    def __init__(self, folder: Path, tokenizer: Any = None) -> None:
        self.folder, self._tokenizer = folder.absolute(), tokenizer
        self._writers: dict[Path, Any] = {}

    def settings(self, given: Mapping[str, Any]) -> dict[str, Any]:
        if self._tokenizer is not None and not any(isinstance(given.get(role), nn.Module) for role in _ROLES):
            raise UserError("`tokenizer` goes with a model in memory. A model that is named brings its own.")
        named = {role: self.model(role, given[role]) for role in _ROLES if role in given}
        return {**given, **named} | ({"data": self.data(given["data"])} if "data" in given else {})

    def model(self, role: str, model: Any) -> Any:
        if not isinstance(model, nn.Module):
            return model
        if not hasattr(self._tokenizer, "save_pretrained"):
            raise UserError("A model in memory needs its tokenizer, or its processor if it takes images: tokenizer=….")
        return self._place(role, partial(_write_model, model, self._tokenizer))

    def data(self, data: Any) -> Any:
        if data is None or isinstance(data, str | os.PathLike):
            return data
        sources = data if _lists_sources(data) else [data]
        return [self._source(f"data-{number}", source) for number, source in enumerate(sources, 1)]

    @contextmanager
    def written(self) -> Iterator[None]:
        """They are on the disk only for the block."""
        with files.scratch(self.folder) if self._writers else nullcontext():
            for path, write in self._writers.items():
                with blaming(f"Cannot use the {path.stem.partition('-')[0]} that was given in memory"):
                    write(path)
            yield

    def _source(self, name: str, source: Any) -> Any:
        if isinstance(source, str | os.PathLike):
            return source
        if hasattr(source, "save_to_disk"):
            return self._place(name, lambda path: source.save_to_disk(str(path)))
        if not isinstance(source, Sequence):
            raise UserError(
                f"data cannot be a {type(source).__name__}. Give paths, a datasets.Dataset, or a list of texts, "
                "conversations or records, such as list(stream.take(100_000))."
            )
        return self._place(f"{name}.jsonl", partial(_write_records, source))

    def _place(self, name: str, write: Any) -> str:
        self._writers[self.folder / name] = write
        return str(self.folder / name)


def _lists_sources(data: Any) -> bool:
    """As opposed to being one, whose entries are its documents."""
    if not isinstance(data, list | tuple):
        return False
    entries = data[:_ENTRIES_LOOKED_AT]
    if all(isinstance(entry, str) for entry in entries):
        return 2 * sum(map(_is_location, entries)) >= len(entries)
    return all(isinstance(entry, str) or _as_record(entry) is None for entry in entries)


def _as_record(entry: Any) -> Any:
    """None for what is no single document."""
    if isinstance(entry, str):
        return {"text": entry}
    if isinstance(entry, Mapping):
        return None if hasattr(entry, "save_to_disk") else entry  # a DatasetDict is a mapping too
    if hasattr(entry, "tolist"):
        return {"input_ids": entry}
    if not isinstance(entry, list | tuple) or not entry:
        return None
    if len(entry) == 2 and all(isinstance(part, str) for part in entry):
        return {"prompt": entry[0], "response": entry[1]}
    return {"input_ids": entry} if isinstance(entry[0], int) else {"messages": entry} if is_message(entry[0]) else None


def _is_location(text: str) -> bool:
    return bool(_LIKE_A_LOCATION.fullmatch(text) or ("\n" not in text and format_of(text)[0]) or os.path.lexists(text))


def _write_records(entries: Sequence[Any], path: Path) -> None:
    with path.open("wb") as file:
        for number, entry in enumerate(entries, 1):
            if (record := _as_record(entry)) is None:
                raise ValueError(f"entry {number} is not a text, a pair, a conversation, a record or token ids.")
            record = {key: _from_here(value) if key in IMAGE_FIELDS else value for key, value in record.items()}
            file.write(orjson.dumps(record, _as_json, orjson.OPT_APPEND_NEWLINE))


def _from_here(images: Any) -> Any:
    """A caller's paths are relative to the working directory, and a file's to the file."""
    if isinstance(images, list | tuple):
        return list(map(_from_here, images))
    return Path(images).absolute() if isinstance(images, str) and os.path.lexists(images) else images


def _as_json(value: Any) -> Any:
    if isinstance(value, Image.Image):
        value.save(content := io.BytesIO(), "PNG", exif=value.getexif())
        return f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"
    if isinstance(value, Path):
        return str(value.absolute())
    return dict(value) if isinstance(value, Mapping) else value.tolist()  # arrays and tensors


def _write_model(model: Any, tokenizer: Any, folder: Path) -> None:
    """Saving and merging change a model, so they are done to a twin that shares its weights."""
    while isinstance(inner := model._modules.get("_orig_mod", model._modules.get("module")), nn.Module):
        model = inner  # torch.compile and DistributedDataParallel
    if hasattr(model, "active_peft_config"):
        if model.active_peft_config.is_prompt_learning:
            raise UserError("The model's adapter learns a prompt, which cannot be merged into its weights.")
        model = model.get_base_model()
    if not hasattr(model, "save_pretrained"):
        raise UserError(f"A {type(model).__name__} is not a transformers model.")
    if getattr(model.config, "quantization_config", None):
        raise UserError("The model is quantized. Prune the original model, and quantize the result.")
    twin = copy.deepcopy(model, {id(each): nn.Parameter(each.detach(), False) for each in model.parameters()})
    _merge_adapters(twin)
    twin.generation_config = type(model.generation_config)()  # one that works may still be refused a save
    twin.save_pretrained(folder)
    model.generation_config.to_json_file(folder / "generation_config.json")
    tokenizer.save_pretrained(folder)


def _merge_adapters(model: Any) -> None:
    """Those that are active, in peft's own way."""
    model._hf_peft_config_loaded = False  # or transformers would save the adapters alone
    for name, layer in list(model.named_children()):
        if not (hasattr(layer, "get_base_layer") or hasattr(layer, "unload_and_optionally_merge_module")):
            _merge_adapters(layer)
            continue
        for owner in layer.modules():  # the caller's weights, and a table that is tied to these, stay as they are
            for key, weight in list(owner.named_parameters(recurse=False)):
                setattr(owner, key, nn.Parameter(weight.to("cpu", copy=True), False))
        is_active = not layer.disable_adapters
        if hasattr(layer, "unload_and_optionally_merge_module"):
            merged = layer.unload_and_optionally_merge_module(is_active, False, None)
        else:
            if is_active and not layer.merged:
                layer.merge()
            merged = layer.get_base_layer()
        setattr(model, name, merged)
