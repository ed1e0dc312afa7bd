"""Where each supported family keeps its units in the stock transformers modules."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum


class Space(Enum):
    """A kind of axis that pruning shortens."""

    QUERY = "query"  # query heads × head size
    KV = "kv"  # KV groups × head size
    FFN = "ffn"


@dataclass(frozen=True)
class Family:
    class_prefix: str
    layers: str = "model.layers"
    # Projections of a layer whose rows and biases lie in a space.
    inputs: Mapping[str, Space] = field(
        default_factory=lambda: {
            "self_attn.q_proj": Space.QUERY,
            "self_attn.k_proj": Space.KV,
            "self_attn.v_proj": Space.KV,
            "mlp.gate_proj": Space.FFN,
            "mlp.up_proj": Space.FFN,
        }
    )
    # Projections whose columns do. Gates multiply what enters them.
    outputs: Mapping[str, Space] = field(
        default_factory=lambda: {"self_attn.o_proj": Space.QUERY, "mlp.down_proj": Space.FFN}
    )
    # The norm before each sublayer.
    norms: Mapping[Space, str] = field(
        default_factory=lambda: {Space.QUERY: "input_layernorm", Space.FFN: "post_attention_layernorm"}
    )
    final_norm: str = "model.norm"
    vocabulary_tables: tuple[str, ...] = ("model.embed_tokens.weight", "lm_head.weight")

    def matrices(self, space: Space) -> int:
        return [*self.inputs.values(), *self.outputs.values()].count(space)

    def locate(self, name: str) -> tuple[int, Space, int] | None:
        """The layer, space and axis along which the parameter of this name is pruned, if it is."""
        if not name.startswith(f"{self.layers}."):
            return None
        layer, _, inside = name.removeprefix(f"{self.layers}.").partition(".")
        module, _, kind = inside.rpartition(".")
        if module in self.inputs:
            return int(layer), self.inputs[module], 0
        if module in self.outputs and kind == "weight":
            return int(layer), self.outputs[module], 1
        return None


FAMILIES = {"llama": Family("Llama"), "mistral": Family("Mistral"), "qwen2": Family("Qwen2")}
