"""An adapter merged into its base by peft, a block of rows at a time as they are read."""

import copy
import json
import warnings
from functools import lru_cache
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from dsprune.errors import UserError, blaming
from dsprune.models.adapter import ADAPTER_CONFIG, Adapter
from dsprune.models.architecture import Architecture
from dsprune.models.tensor_names import HEAD, stock_name, without_parts
from dsprune.models.weights import Tensors

BLOCK_ELEMENTS = 2**21
# The parameters of a LoRA layer that have an axis along the rows of its weight. The others serve all rows.
_ROW_AXES = {
    "lora_B": 0,
    "lora_B.bias": 0,
    "lora_magnitude_vector": 0,
    "lora_embedding_A": 1,
}
# The adapter's file says which modules it changes, under names that every version of transformers understands.
_CHOOSING_MODULES = (
    "exclude_modules",
    "layers_pattern",
    "layers_to_transform",
    "modules_to_save",
    "trainable_token_indices",
    "ensure_weight_tying",
)
_WITHOUT_EFFECT = "base_model_name_or_path", "revision", "peft_version", "inference_mode", "auto_mapping"


def import_peft(name: str) -> ModuleType:
    try:
        import peft
    except ImportError as error:
        raise UserError(
            f"{name} has a PEFT adapter, and merging it needs peft: `tools/setup.sh peft`, or `pip install peft`."
        ) from error
    return peft


def merged(base: Tensors, base_architecture: Architecture, adapter: Adapter) -> Tensors:
    """`base` has the stock names, and both a table and a head. Sums are left in float32."""
    merger = _Merger(base, base_architecture, adapter)
    return Tensors(merger.shapes, merger.rows, made_from=[base, adapter.tensors, _settings_as_tensor(adapter)])


class _Merger:
    def __init__(self, base: Tensors, base_architecture: Architecture, adapter: Adapter) -> None:
        self._base, self._saved, self._name = base, adapter.tensors, adapter.location.name
        self._changes, architecture = adapter.changes(base_architecture), adapter.adapted(base_architecture)
        table = architecture.family.vocabulary_tables[0]
        self.shapes = {HEAD: architecture.stock_shapes[table]} | architecture.stock_shapes
        self._is_lora = adapter.fields["peft_type"] == "LORA"
        self._changes_biases = not self._is_lora or adapter.fields.get("lora_bias")
        self._layers = _peft_layers(architecture, adapter, list(self._changes.tuned))
        self._block = lru_cache(maxsize=2)(self._merge_block)
        self._check()

    def rows(self, name: str, start: int, stop: int) -> Tensor:
        module, _, kind = name.rpartition(".")
        if module not in self._layers or (kind == "bias" and not self._changes_biases):
            return self._unmerged(name, start, stop)
        stop = min(stop, self.shapes[name][0])
        result, size = torch.empty(stop - start, *self.shapes[name][1:]), self._block_rows(module)
        # Blocks are fixed, so that a row has the same bits for every reader.
        for first in range(start - start % size, stop, size):
            part = self._block(module, first)[kind][max(start - first, 0) : stop - first]
            result[max(first - start, 0) :][: len(part)] = part
        return result

    def _unmerged(self, name: str, start: int, stop: int) -> Tensor:
        if key := self._changes.replaced.get(name):
            part = self._saved.rows(key, start, stop).to(self._base.rows(name, 0, 1).dtype)
        else:
            part = self._base.rows(name, start, stop)
        if name not in self._changes.token_rows:
            return part
        ids, key = self._changes.token_rows[name]
        places = torch.tensor(ids) - start
        inside = (places >= 0) & (places < len(part))
        return part.float().index_copy(0, places[inside], self._saved[key][inside].float())

    def _block_rows(self, module: str) -> int:
        """All, unless each row of the result depends on that row alone."""
        layer, shape = self._layers[module], self.shapes[f"{module}.weight"]
        if self._is_lora and (
            isinstance(layer.base_layer, nn.Linear)
            or (isinstance(layer.base_layer, nn.Embedding) and not layer.lora_magnitude_vector)
        ):
            return max(1, BLOCK_ELEMENTS // shape[1])
        return max(shape)

    @torch.no_grad()
    def _merge_block(self, module: str, first: int) -> dict[str, Tensor]:
        layer, size = copy.deepcopy(self._layers[module]), self._block_rows(module)
        is_part = size < self.shapes[f"{module}.weight"][0]
        for path, _ in list(layer.named_parameters()):
            owner, _, attribute = path.rpartition(".")
            if owner == "base_layer":
                name = f"{module}.{attribute}"
                value = self._unmerged(name, first, min(first + size, self.shapes[name][0]))
            else:
                value = self._saved[self._changes.tuned[module][_saved_name(path)]]
                if is_part and (axis := _ROW_AXES.get(_saved_name(path))) is not None:
                    value = value.narrow(axis, first, min(size, value.shape[axis] - first))
            setattr(layer.get_submodule(owner), attribute, nn.Parameter(value.to(torch.float32, copy=True), False))
        with blaming(f"peft cannot merge the adapter {self._name} into {module}"):
            layer.merge(safe_merge=True)
        return {kind: parameter.data for kind, parameter in layer.base_layer.named_parameters()}

    def _check(self) -> None:
        changes = self._changes
        expected = [(key, self.shapes[name]) for name, key in changes.replaced.items()]
        expected += [
            (key, torch.Size([len(ids), self.shapes[name][1]])) for name, (ids, key) in changes.token_rows.items()
        ]
        for module, keys in changes.tuned.items():
            parameters = self._layers[module].named_parameters()
            shapes = {_saved_name(path): each.shape for path, each in parameters if not path.startswith("base_layer")}
            if odd := sorted(shapes.keys() ^ keys.keys()):
                fault = "lacks" if odd[0] in shapes else "should not have"
                raise UserError(f"By its {ADAPTER_CONFIG}, the adapter {self._name} {fault} {module}.{odd[0]}.")
            if "lora_B.bias" in keys and f"{module}.bias" not in self.shapes:
                raise UserError(f"The adapter {self._name} sets lora_bias, and {module} has no bias to merge it into.")
            expected += [(keys[parameter], shape) for parameter, shape in shapes.items()]
        for key, shape in expected:
            if (found := self._saved.shapes[key]) != shape:
                raise UserError(
                    f"The adapter {self._name} does not fit its base or its own config: {key} has the shape "
                    f"{list(found)}, and they imply {list(shape)}."
                )


def _peft_layers(architecture: Architecture, adapter: Adapter, modules: list[str]) -> dict[str, Any]:
    """On the meta device. They know each module's rank, scale and variant."""
    peft, model, name = import_peft(adapter.location.name), architecture.stock_skeleton(), adapter.location.name
    if not modules:
        return {}
    with blaming(f"peft cannot apply the adapter {name}"), warnings.catch_warnings(), torch.device("meta"):
        warnings.simplefilter("ignore")  # of ties and transposed weights, which are taken care of
        fields = {key: value for key, value in adapter.fields.items() if key not in _CHOOSING_MODULES}
        for key in filter(fields.get, ("rank_pattern", "alpha_pattern")):
            renamed = {stock_name(architecture.family, pattern): value for pattern, value in fields[key].items()}
            fields[key] = fields[key] | renamed
        config = peft.PeftConfig.from_peft_type(**fields)
        config.target_modules = set(modules)
        peft.inject_adapter_in_model(config, model)
    return {module: model.get_submodule(module) for module in modules}


def _saved_name(path: str) -> str:
    return without_parts(path, ["default"]).removesuffix(".weight")


def _settings_as_tensor(adapter: Adapter) -> Tensors:
    """For the digest. peft writes its sets in any order, and each version adds options that are off."""
    fields = {key: value for key, value in adapter.fields.items() if value and key not in _WITHOUT_EFFECT}
    ordered = {
        key: sorted(value) if key.endswith("modules") and isinstance(value, list) else value
        for key, value in fields.items()
    }
    return Tensors.held({"settings": torch.tensor(list(json.dumps(ordered, sort_keys=True).encode()))})
