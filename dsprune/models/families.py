"""Where each supported family keeps its units in the stock transformers modules."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto


class Space(Enum):
    """A kind of axis that pruning shortens."""

    QUERY = "query"  # query heads × head size
    KV = "kv"  # KV groups × head size
    FFN = "ffn"


class StockHeads(Enum):
    """What a stock config, or the servers that read it, ask of the number of query heads."""

    ANY = auto()
    DIVIDE = auto()  # the hidden size
    FILL = auto()  # it, since their size is derived


@dataclass(frozen=True)
class Vision:
    """An image encoder and its projector: the tower."""

    modules: tuple[str, ...]
    # The tensors that write to the residual stream, each with that axis. They belong to one module.
    exits: Mapping[str, int]
    layers: str | None = None  # None: the tower is carried along, and never run
    inputs: tuple[str, ...] = ("mlp.fc1",)
    output: str = "mlp.fc2"
    picture_axis: int = 0  # along which the inputs of several images are joined
    spatial_positions: bool = False  # an image's tokens have a row and a column

    def owns(self, name: str) -> bool:
        return name.startswith(tuple(f"{module}." for module in self.modules))

    def locate(self, name: str) -> tuple[int, int] | None:
        """The layer and axis along which this parameter loses FFN channels, if it does."""
        layer, module, kind = _parsed(name, self.layers)
        if module in self.inputs:
            return layer, 0
        return (layer, 1) if (module, kind) == (self.output, "weight") else None


@dataclass(frozen=True)
class Family:
    model_class: str
    stock_heads: StockHeads
    decoder: str = "model"
    # Inside the decoder.
    blocks: str = "layers"
    last_norm: str = "norm"
    embeddings: tuple[str, ...] = ("embed_tokens",)  # of the tokens, and then of any positions
    # Projections of a block whose rows and biases lie in a space. `a.b.c` is the next part of the fused `a.b`.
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
    # The norm before each sublayer, any on its output, and any that all heads share.
    norms: Mapping[Space, str] = field(
        default_factory=lambda: {Space.QUERY: "input_layernorm", Space.FFN: "post_attention_layernorm"}
    )
    post_norms: Mapping[Space, str] = field(default_factory=dict)
    head_norms: tuple[str, ...] = ()
    norm_offset: float = 0  # added to a norm's weight
    scaled_embeddings: bool = False  # by the root of the hidden size
    transposed: bool = False  # projections are stored as inputs × outputs
    ffn_field: str = "intermediate_size"
    renames: Mapping[str, str] = field(default_factory=dict)  # patterns in the names that published files use
    published: Mapping[str, str] = field(default_factory=dict)  # the way back, for the starts of names
    vision: Vision | None = None

    @property
    def layers(self) -> str:
        return f"{self.decoder}.{self.blocks}"

    @property
    def final_norm(self) -> str:
        return f"{self.decoder}.{self.last_norm}"

    @property
    def vocabulary_tables(self) -> tuple[str, str]:
        return f"{self.decoder}.{self.embeddings[0]}.weight", "lm_head.weight"

    @property
    def tables(self) -> list[str]:
        return [*(f"{self.decoder}.{table}.weight" for table in self.embeddings), "lm_head.weight"]

    @property
    def stream_norms(self) -> list[str]:
        return [*self.norms.values(), *self.post_norms.values()]

    def matrices(self, space: Space) -> int:
        return [*self.inputs.values(), *self.outputs.values()].count(space)

    def readers(self, space: Space) -> list[str]:
        """The input projections of the attention (QUERY) or of the FFN."""
        return [path for path, own in self.inputs.items() if (own is Space.FFN) == (space is Space.FFN)]

    def parse(self, name: str) -> tuple[int, str, str]:
        """A block parameter's layer, module and own name. For any other the module is empty."""
        return _parsed(name, self.layers)

    def locate(self, name: str) -> tuple[int, Space, int] | None:
        """The layer, space and axis along which the parameter of this name loses heads or channels, if it does."""
        layer, module, kind = self.parse(name)
        if module in self.inputs:
            return layer, self.inputs[module], 0
        if module in self.outputs and kind == "weight":
            return layer, self.outputs[module], 1
        return None

    def hidden_axis(self, name: str) -> int | None:
        """The parameter's axis that lies in the residual stream, if one does."""
        _, module, kind = self.parse(name)
        if name in self.tables or (module in self.inputs and kind == "weight"):
            return 1
        if module in (*self.outputs, *self.stream_norms) or name.startswith(f"{self.final_norm}."):
            return 0
        return self.vision.exits.get(name) if self.vision else None


def _parsed(name: str, layers: str | None) -> tuple[int, str, str]:
    if not layers or not name.startswith(f"{layers}."):
        return -1, "", name
    layer, _, inside = name.removeprefix(f"{layers}.").partition(".")
    module, _, kind = inside.rpartition(".")
    return int(layer), module, kind


_QK_NORMS = "self_attn.q_norm", "self_attn.k_norm"
_GEMMA = Family("GemmaForCausalLM", StockHeads.DIVIDE, norm_offset=1, scaled_embeddings=True)
_GEMMA2 = replace(
    _GEMMA,
    model_class="Gemma2ForCausalLM",
    norms={Space.QUERY: "input_layernorm", Space.FFN: "pre_feedforward_layernorm"},
    post_norms={Space.QUERY: "post_attention_layernorm", Space.FFN: "post_feedforward_layernorm"},
)
_GEMMA3 = replace(_GEMMA2, model_class="Gemma3ForCausalLM", head_norms=_QK_NORMS)
_SMOLVLM = Family(
    "Idefics3ForConditionalGeneration",
    StockHeads.DIVIDE,
    decoder="model.text_model",
    vision=Vision(
        ("model.vision_model", "model.connector"),
        exits={"model.connector.modality_projection.proj.weight": 0},
        layers="model.vision_model.encoder.layers",
        picture_axis=1,
    ),
)


def _fused_attention(module: str) -> dict[str, Space]:
    return {f"{module}.q": Space.QUERY, f"{module}.k": Space.KV, f"{module}.v": Space.KV}


FAMILIES = {
    "llama": Family("LlamaForCausalLM", StockHeads.DIVIDE),
    "mistral": Family("MistralForCausalLM", StockHeads.ANY),
    "qwen2": Family("Qwen2ForCausalLM", StockHeads.FILL),
    "qwen3": Family("Qwen3ForCausalLM", StockHeads.ANY, head_norms=_QK_NORMS),
    "gemma": _GEMMA,
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA3,
    "gemma3": replace(
        _GEMMA3,
        model_class="Gemma3ForConditionalGeneration",
        decoder="model.language_model",
        renames={
            r"^language_model\.model\.": "model.language_model.",
            r"^language_model\.lm_head\.": "lm_head.",
            r"^(model\.)?vision_tower\.(vision_model\.)?": "model.vision_tower.",
            r"^multi_modal_projector\.": "model.multi_modal_projector.",
        },
        published={
            "model.language_model.": "language_model.model.",
            "lm_head.": "language_model.lm_head.",
            "model.vision_tower.": "vision_tower.vision_model.",
            "model.multi_modal_projector.": "multi_modal_projector.",
        },
        vision=Vision(
            ("model.vision_tower", "model.multi_modal_projector"),
            exits={"model.multi_modal_projector.mm_input_projection_weight": 1},
        ),
    ),
    "ministral": Family("MinistralForCausalLM", StockHeads.ANY),
    "phi3": Family(
        "Phi3ForCausalLM",
        StockHeads.FILL,
        inputs=_fused_attention("self_attn.qkv_proj")
        | {"mlp.gate_up_proj.gate": Space.FFN, "mlp.gate_up_proj.up": Space.FFN},
    ),
    "gpt2": Family(
        "GPT2LMHeadModel",
        StockHeads.FILL,
        decoder="transformer",
        blocks="h",
        last_norm="ln_f",
        embeddings=("wte", "wpe"),
        inputs=_fused_attention("attn.c_attn") | {"mlp.c_fc": Space.FFN},
        outputs={"attn.c_proj": Space.QUERY, "mlp.c_proj": Space.FFN},
        norms={Space.QUERY: "ln_1", Space.FFN: "ln_2"},
        transposed=True,
        ffn_field="n_inner",
    ),
    "qwen2_5_vl": Family(
        "Qwen2_5_VLForConditionalGeneration",
        StockHeads.FILL,
        decoder="model.language_model",
        renames={r"^model\.(?!language_model|visual)": "model.language_model.", r"^visual\.": "model.visual."},
        published={"model.language_model.": "model.", "model.visual.": "visual."},
        vision=Vision(
            ("model.visual",),
            exits={"model.visual.merger.mlp.2.weight": 0, "model.visual.merger.mlp.2.bias": 0},
            layers="model.visual.blocks",
            inputs=("mlp.gate_proj", "mlp.up_proj"),
            output="mlp.down_proj",
            spatial_positions=True,
        ),
    ),
    "idefics3": _SMOLVLM,
    "smolvlm": replace(_SMOLVLM, model_class="SmolVLMForConditionalGeneration"),
}
