"""A model's structure, without its weights."""

import copy
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import torch
import transformers

from dsprune.models import modeling_sliced
from dsprune.models.families import FAMILIES, Space


@dataclass(frozen=True)
class LayerShape:
    kv_heads: int
    heads: int
    ffn: int


class Architecture:
    def __init__(self, config: Any) -> None:
        self.config = config
        self.family = FAMILIES[config.model_type]
        self.hidden_size: int = config.hidden_size
        self.head_dim: int = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self.is_per_layer = hasattr(config, "layer_shapes")
        self._stock_shape = LayerShape(config.num_key_value_heads, config.num_attention_heads, config.intermediate_size)
        self.layers = (
            [LayerShape(**shape) for shape in config.layer_shapes]
            if self.is_per_layer
            else [self._stock_shape] * config.num_hidden_layers
        )

    def with_layers(self, layers: Sequence[LayerShape]) -> "Architecture":
        config = copy.deepcopy(self.config)
        config.layer_shapes = [asdict(layer) for layer in layers]
        sliced = f"Sliced{self.family.class_prefix}"
        config.architectures = [f"{sliced}ForCausalLM"]
        config.auto_map = {
            "AutoModel": f"modeling_sliced.{sliced}Model",
            "AutoModelForCausalLM": f"modeling_sliced.{sliced}ForCausalLM",
        }
        if all(layer.ffn in (0, config.intermediate_size) for layer in layers):
            # The stock class must fail on this folder, not fill its empty sublayers with random weights.
            config.intermediate_size += 1
        return Architecture(config)

    def skeleton(self) -> Any:
        """The transformers model on the meta device. Code in the model's own folder is never run."""
        name = f"{self.family.class_prefix}ForCausalLM"
        model_class = getattr(modeling_sliced, f"Sliced{name}") if self.is_per_layer else getattr(transformers, name)
        with torch.device("meta"):
            return model_class(copy.deepcopy(self.config)).eval()

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        """Every parameter's shape; tied ones appear once."""
        return {name: parameter.shape for name, parameter in self.skeleton().named_parameters()}

    @cached_property
    def parameters(self) -> int:
        return sum(shape.numel() for shape in self.shapes.values())

    @property
    def block_parameters(self) -> int:
        """Those of which sparsity is a share."""
        return sum(map(self.matrix_parameters, self.layers))

    def parameters_at(self, sparsity: float) -> float:
        return self.parameters - sparsity * self.block_parameters

    def matrix_parameters(self, layer: LayerShape) -> int:
        rows = {
            Space.KV: layer.kv_heads * self.head_dim,
            Space.QUERY: layer.heads * self.head_dim,
            Space.FFN: layer.ffn,
        }
        return self.hidden_size * sum(count * self.family.matrices(space) for space, count in rows.items())

    @property
    def embedding_parameters(self) -> int:
        return self.config.vocab_size * self.hidden_size * (1 if self.config.tie_word_embeddings else 2)
