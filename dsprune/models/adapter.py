"""A PEFT adapter's files: which model it is for, and which of that model's tensors it changes."""

import json
import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from dsprune.errors import UserError, blaming
from dsprune.models.architecture import Architecture
from dsprune.models.hub import Location, pin
from dsprune.models.tensor_names import HEAD, WRAPPERS, stock_name, without_parts
from dsprune.models.weight_files import has_weights
from dsprune.models.weights import Tensors, stored_tensors

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_KINDS = "LORA", "IA3", "LOHA", "LOKR"
_NOT_A_SUM = "alora_invocation_tokens", "arrow_config", "layer_replication", "target_parameters"
_CHANGES_THE_BASE = "pissa", "olora", "corda", "loftq", "lora_ga", "astra"  # values of init_lora_weights
_PEFT_WRAPPERS = *WRAPPERS, "base_layer", "default", "modules_to_save", "token_adapter"
_TOKEN_ROWS = "trainable_tokens_delta"


@dataclass
class Changes:
    """By the stock model's names, the keys in the adapter's file."""

    replaced: dict[str, str] = field(default_factory=dict)  # whole tensors
    token_rows: dict[str, tuple[list[int], str]] = field(default_factory=dict)  # some rows of a table
    tuned: dict[str, dict[str, str]] = field(default_factory=dict)  # modules, each with its adapter's parameters
    unties: bool = False


@dataclass(frozen=True)
class Adapter:
    location: Location
    fields: dict[str, Any]  # of its config

    @classmethod
    def at(cls, location: Location) -> "Adapter | None":
        """The config must be fetched. What no change of weights can express is refused."""
        name, path = location.name, location.folder / ADAPTER_CONFIG
        if not path.exists():
            if any(location.folder.glob("adapter_model.*")):
                raise UserError(f"{name} has an adapter's weights and no {ADAPTER_CONFIG}. Restore it, or remove them.")
            return None
        with blaming(f"Cannot read the {ADAPTER_CONFIG} of {name}"):
            fields = json.loads(path.read_bytes())
            kind, start = fields.get("peft_type"), str(fields.get("init_lora_weights"))
        if kind not in _KINDS:
            raise UserError(f"{name} is an adapter of the peft_type {kind}, and dsprune merges {', '.join(_KINDS)}.")
        if option := next(filter(fields.get, _NOT_A_SUM), None):
            raise UserError(f"The adapter {name} sets {option}, so it cannot be merged into its base's weights.")
        if start.lower().startswith(_CHANGES_THE_BASE):
            raise UserError(
                f"The adapter {name} has init_lora_weights {start}, so it belongs to weights that peft derives from "
                "its base. Save the result of peft's merge_and_unload(), and prune that."
            )
        return cls(location, fields)

    def base(self) -> Location:
        """As in transformers, a folder's own weights come before those that the adapter names."""
        name, folder, named = self.location.name, self.location.folder, self.fields.get("base_model_name_or_path")
        if named == name or (not self.location.commit and has_weights(folder)):
            return self.location
        advice = f"Put the base's files beside it, or set base_model_name_or_path in its {ADAPTER_CONFIG}."
        if not named or not isinstance(named, str):
            raise UserError(f"The adapter {name} names no base model. {advice}")
        # A relative path is from wherever training was started, which is usually above the adapter.
        starts = [Path(), *([] if self.location.commit else [folder.absolute(), *folder.absolute().parents])]
        paths = (start / Path(named).expanduser() for start in starts)
        here = next((str(path) for path in paths if (path / "config.json").is_file()), named)
        if Path(named).is_absolute():  # as peft records it. A run finds a base that has moved with its adapter
            way = pin(f"from the adapter to {named}", os.path.relpath(named, folder.resolve()))
            if not has_weights(Path(named)) and has_weights(folder.resolve() / way):
                here = str((folder.resolve() / way).resolve())
        try:
            base = Location.of(here, "config.json", ADAPTER_CONFIG, revision=self.fields.get("revision"))
        except UserError as error:
            raise UserError(f"The base of the adapter {name} cannot be found. {advice} {error}") from error
        if (base.folder / ADAPTER_CONFIG).exists() and base.folder.resolve() != folder.resolve():
            raise UserError(f"The base of the adapter {name}, {named}, has an adapter too. Merge that one first.")
        return base

    @cached_property
    def tensors(self) -> Tensors:
        if not (path := self.location.fetch(ADAPTER_WEIGHTS) / ADAPTER_WEIGHTS).exists():
            raise UserError(
                f"The adapter {self.location.name} has no {ADAPTER_WEIGHTS}. A pickled one (.bin) can run code and is "
                "not read: if you trust it, load it with peft and save it again."
            )
        tensors = stored_tensors([path])
        if not tensors or not all(shape.numel() for shape in tensors.shapes.values()):
            raise UserError(f"{path} is empty or has empty tensors, as when ZeRO-3's parts are saved ungathered.")
        return tensors

    def changes(self, base: Architecture) -> Changes:
        known, changes = {*base.stock_shapes, HEAD}, Changes()
        for key in self.tensors:
            if ".original_module." in key:
                continue
            name = without_parts(key, _PEFT_WRAPPERS).removeprefix("base_model.model.")
            if (whole := stock_name(base.family, name, known)) in known:
                changes.replaced[whole] = key
                continue
            weight, parameter = self._split(name, base, known)
            if parameter == _TOKEN_ROWS:
                changes.token_rows[weight] = self._token_ids(weight), key
            else:
                changes.tuned.setdefault(weight.removesuffix(".weight"), {})[parameter] = key
        if HEAD not in base.stock_shapes:
            self._follow_the_tie(changes, base.family.vocabulary_tables[0])
        return changes

    def adapted(self, base: Architecture) -> Architecture:
        """The adapter may bring a vocabulary of another size, or part the head from the embeddings."""
        changes, tables = self.changes(base), base.family.vocabulary_tables
        saved = (self.tensors.shapes[changes.replaced[table]][0] for table in tables if table in changes.replaced)
        vocabulary = next(saved, base.vocabulary)
        if vocabulary != base.vocabulary and (lacking := set(tables) - changes.replaced.keys()):
            raise UserError(
                f"The adapter {self.location.name} has {vocabulary:,} tokens and its base {base.vocabulary:,}, but it "
                f"was saved without {lacking.pop()}. Save it with save_embedding_layers=True."
            )
        return base.with_vocabulary(vocabulary, tied=HEAD not in base.stock_shapes and not changes.unties)

    def _split(self, name: str, base: Architecture, known: set[str]) -> tuple[str, str]:
        """The weight that a parameter of the adapter acts on, and the rest of its name."""
        parts = name.split(".")
        for cut in range(len(parts) - 1, 0, -1):
            if (weight := stock_name(base.family, ".".join([*parts[:cut], "weight"]), known)) in known:
                return weight, ".".join(parts[cut:]).removesuffix(".weight")
        raise UserError(
            f"The adapter {self.location.name} holds {name}, for which its base has no place. It may be for another "
            "model, or for another task than generating text."
        )

    def _token_ids(self, weight: str) -> list[int]:
        ids = self.fields.get("trainable_token_indices") or []
        if isinstance(ids, dict):
            return next((own for module, own in ids.items() if weight.endswith(f"{module}.weight")), [])
        return ids

    def _follow_the_tie(self, changes: Changes, table: str) -> None:
        """What is loaded into a tied tensor reaches both of its uses. A copy or a sum reaches only its own."""
        copied = tuple(f"{module}.weight" for module in self.fields.get("modules_to_save") or [])
        kept_tied = bool(self.fields.get("ensure_weight_tying"))
        for one, other in (table, HEAD), (HEAD, table):
            is_copy = one in changes.replaced and one.endswith(copied)
            changes.unties |= not kept_tied and (is_copy or one.removesuffix(".weight") in changes.tuned)
            if one in changes.replaced and (kept_tied or not is_copy):
                changes.replaced.setdefault(other, changes.replaced[one])
        if table in changes.token_rows:
            changes.token_rows.setdefault(HEAD, changes.token_rows[table])
