"""A model's structure, without its weights."""

import copy
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import torch
import transformers

from dsprune.models import config_fields, modeling_sliced
from dsprune.models.families import FAMILIES, Space, StockHeads
from dsprune.models.projections import separate
from dsprune.models.stored_types import StoredTypes

_PER_LAYER_FIELDS = "layer_shapes", "vision_ffn_widths", "auto_map", "sliced_format_version"
_PER_LAYER_TEXT_FIELDS = "per_layer_config", "allow_global_per_layer_attribute_access"


@dataclass(frozen=True)
class LayerShape:
    kv_heads: int
    heads: int
    ffn: int


class Architecture:
    def __init__(
        self, config: Any, source_fields: dict[str, Any] | None = None, types: StoredTypes | None = None
    ) -> None:
        """`source_fields` are those of the config.json that `config` was read from, before any pruning."""
        self.config, self.text = config, config.get_text_config()
        self._source_fields, self.types = source_fields, types or StoredTypes()
        self.family, text = FAMILIES[config.model_type], self.text
        self.hidden_size: int = text.hidden_size
        self.vocabulary: int = text.vocab_size
        self.positions: int = text.max_position_embeddings
        self.head_dim: int = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        self.is_per_layer = hasattr(config, "layer_shapes")
        if self.is_per_layer:
            modeling_sliced.declare_heads(config)
            modeling_sliced.declare_classes(config, self.family.model_class)
        self._declared = LayerShape(
            getattr(text, "num_key_value_heads", text.num_attention_heads),
            text.num_attention_heads,
            getattr(text, self.family.ffn_field) or 4 * text.hidden_size,
        )
        self.layers = (
            [LayerShape(**shape) for shape in config.layer_shapes]
            if self.is_per_layer
            else [self._declared] * text.num_hidden_layers
        )
        self.vision_ffn: list[int] = []  # the tower's widths
        if self.family.vision and self.family.vision.layers:
            tower = config.vision_config
            depth = getattr(tower, "depth", None) or tower.num_hidden_layers
            self.vision_ffn = getattr(config, "vision_ffn_widths", [tower.intermediate_size] * depth)

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "Architecture":
        """Those of a config.json."""
        fields = config_fields.without_leftovers(fields)
        return cls(config_fields.parse(fields), fields)

    def fields(self) -> dict[str, Any]:
        """For a config.json, spelled as the source's was."""
        source = self._source_fields or config_fields.without_leftovers(json.loads(self.config.to_json_string()))
        return config_fields.edited(source, self.config)

    def with_types(self, types: Mapping[str, torch.dtype] | StoredTypes) -> "Architecture":
        """Those in which the parameters are stored. The type that the config asks readers to load them in stays."""
        if not isinstance(types, StoredTypes):
            types = StoredTypes.of(types, self.shapes, self.family)
        typed = self._with_stated_type(self.config.dtype or types.usual)
        typed.types = replace(types, usual=None) if types.usual == typed.config.dtype else types
        return typed

    def stored_as(self, dtype: torch.dtype) -> "Architecture":
        """With one type for all parameters."""
        typed = self._with_stated_type(dtype)
        typed.types = StoredTypes()
        for inner in (getattr(typed.config, name) for name in typed.config.sub_configs):
            inner.dtype = inner.dtype and dtype
        return typed

    def with_vocabulary(self, size: int, tied: bool) -> "Architecture":
        if (size, tied) == (self.vocabulary, self.is_tied):
            return self
        config = copy.deepcopy(self.config)
        config.get_text_config().vocab_size, config.tie_word_embeddings = size, tied
        return Architecture(config, self._source_fields, self.types)

    def with_layers(
        self,
        layers: Sequence[LayerShape],
        hidden_size: int | None = None,
        kept: Sequence[int] | None = None,
        vision_ffn: Sequence[int] | None = None,
    ) -> "Architecture":
        """`kept` numbers the layers that these were made from. The config is a stock one wherever it can be."""
        hidden_size, vision_ffn = hidden_size or self.hidden_size, vision_ffn or self.vision_ffn
        config = copy.deepcopy(self.config)
        text, family = config.get_text_config(), self.family
        for name in _PER_LAYER_FIELDS:
            vars(config).pop(name, None)
        for name in _PER_LAYER_TEXT_FIELDS:
            vars(text).pop(name, None)
        is_stock = len(set(layers)) == 1 and len(set(vision_ffn)) < 2 and self.is_stock(layers[0], hidden_size)
        declared = layers[0] if is_stock else self._placeholder(layers, hidden_size)
        text.hidden_size, text.num_hidden_layers, text.num_attention_heads = hidden_size, len(layers), declared.heads
        setattr(text, family.ffn_field, declared.ffn)
        if hasattr(text, "num_key_value_heads"):
            text.num_key_value_heads = declared.kv_heads
        if family.stock_heads is not StockHeads.FILL:
            text.head_dim = self.head_dim
        if getattr(text, "layer_types", None):
            text.layer_types = [text.layer_types[index] for index in kept or range(len(layers))]
            if hasattr(text, "max_window_layers") and "sliding_attention" in self.text.layer_types:
                text.max_window_layers = text.layer_types.count("full_attention")  # older readers go by this
        if hasattr(getattr(config, "vision_config", None), "out_hidden_size"):
            config.vision_config.out_hidden_size = hidden_size
        if len(set(vision_ffn)) == 1:
            config.vision_config.intermediate_size = vision_ffn[0]
        elif vision_ffn:
            config.vision_ffn_widths = list(vision_ffn)
        if not is_stock:
            config.layer_shapes = [asdict(layer) for layer in layers]
        elif config.architectures != ["MistralForCausalLM"] or config.model_type != "ministral":
            config.architectures = [family.model_class]
        return Architecture(config, self._source_fields, self.types.of_layers(kept or range(len(layers)), family))

    def is_stock(self, layer: LayerShape, hidden_size: int) -> bool:
        """Whether a stock config can give all layers this shape."""
        return bool(layer.heads and layer.ffn) and self._takes(layer.heads, hidden_size)

    @property
    def is_tied(self) -> bool:
        return self.family.vocabulary_tables[1] not in self.shapes

    @property
    def dtype(self) -> torch.dtype:
        """The type in which the blocks are stored. A bare config may not say."""
        return self.types.usual or self.config.dtype or torch.bfloat16

    def dtype_of(self, name: str) -> torch.dtype:
        return self.types.exceptions.get(name, self.dtype)

    @property
    def stored_bytes(self) -> int:
        return sum(shape.numel() * self.dtype_of(name).itemsize for name, shape in self.shapes.items())

    @property
    def width_step(self) -> int:
        """Any hidden size must be a multiple of this."""
        return self.head_dim if self.family.stock_heads is StockHeads.FILL else 1

    @property
    def auto_class(self) -> str:
        return "AutoModelForImageTextToText" if self.family.vision else "AutoModelForCausalLM"

    def stock_skeleton(self) -> Any:
        """The transformers model on the meta device. Code in the model's own folder is never run."""
        name = self.family.model_class
        model_class = getattr(modeling_sliced, f"Sliced{name}") if self.is_per_layer else getattr(transformers, name)
        with torch.device("meta"):
            return model_class(copy.deepcopy(self.config)).eval()

    def skeleton(self) -> Any:
        """With plain, separate projections."""
        model = self.stock_skeleton()
        with torch.device("meta"):
            for block, layer in zip(model.get_submodule(self.family.layers), self.layers, strict=True):
                separate(block, self.family, self.hidden_size, self.widths(layer))
        return model

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        """Every parameter's shape; tied ones appear once."""
        return _shapes(self.skeleton())

    @cached_property
    def stock_shapes(self) -> dict[str, torch.Size]:
        """As a model folder has them."""
        return _shapes(self.stock_skeleton())

    @cached_property
    def parameters(self) -> int:
        return self._count(list(self.shapes))

    @property
    def block_parameters(self) -> int:
        """Those of which sparsity is a share."""
        return sum(map(self.matrix_parameters, self.layers))

    @property
    def embedding_parameters(self) -> int:
        return self._count(self.family.tables)

    @property
    def tower_names(self) -> list[str]:
        return [name for name in self.shapes if self.family.vision and self.family.vision.owns(name)]

    @property
    def tower_parameters(self) -> int:
        return self._count(self.tower_names)

    @property
    def vision_channel_parameters(self) -> int:
        """Of one FFN channel of the tower."""
        vision = self.family.vision
        return (len(vision.inputs) + 1) * self.config.vision_config.hidden_size if vision else 0

    def frozen(self, embeddings: bool) -> list[str]:
        """The parameters that training leaves alone."""
        return self.tower_names + [name for name in self.family.tables if embeddings and name in self.shapes]

    def frozen_parameters(self, embeddings: bool) -> int:
        return self._count(self.frozen(embeddings))

    def parameters_at(self, sparsity: float) -> float:
        return self.parameters - sparsity * self.block_parameters

    def widths(self, layer: LayerShape) -> dict[Space, int]:
        return {
            Space.KV: layer.kv_heads * self.head_dim,
            Space.QUERY: layer.heads * self.head_dim,
            Space.FFN: layer.ffn,
        }

    def matrix_parameters(self, layer: LayerShape) -> int:
        return self.hidden_size * sum(rows * self.family.matrices(space) for space, rows in self.widths(layer).items())

    def _with_stated_type(self, dtype: torch.dtype | None) -> "Architecture":
        typed = copy.copy(self)  # with the shapes, which are slow to find
        typed.config = copy.deepcopy(self.config)
        typed.config.dtype, typed.text = dtype, typed.config.get_text_config()
        return typed

    def _count(self, names: Sequence[str]) -> int:
        return sum(self.shapes[name].numel() for name in names if name in self.shapes)

    def _takes(self, heads: int, hidden_size: int) -> bool:
        rule = self.family.stock_heads
        if rule is StockHeads.ANY or (heads, hidden_size) == (self._declared.heads, self.hidden_size):
            return True
        return heads * self.head_dim == hidden_size if rule is StockHeads.FILL else hidden_size % heads == 0

    def _placeholder(self, layers: Sequence[LayerShape], hidden_size: int) -> LayerShape:
        """What a per-layer config declares, for the stock class to build before the layers are resized."""
        declared = self._declared
        heads = next(count for count in range(declared.heads, 0, -1) if self._takes(count, hidden_size))
        # The stock class must fail on such a folder: transformers would fill empty sublayers with random weights, and
        # vLLM would cut larger tensors down to size. Both refuse an FFN that is narrower than declared.
        widths = [layer.ffn for layer in layers if layer.ffn]
        ffn = max(declared.ffn, min(widths, default=0) + 1)
        return LayerShape(math.gcd(heads, declared.kv_heads), heads, ffn)


def _shapes(model: Any) -> dict[str, torch.Size]:
    return {name: parameter.shape for name, parameter in model.named_parameters()}
