"""What each of llama.cpp's architectures computes, and which of them can stand for a family."""

from dataclasses import dataclass, replace

from dsprune.models.architecture import Architecture

SILU = "silu", "swish"
# llama.cpp has only the tanh form. The exact one differs from it by less than its half-precision table does.
GELU = "gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu"


@dataclass(frozen=True)
class Target:
    name: str
    activations: tuple[str, ...] = SILU
    activation_field: str = "hidden_act"  # in config.json
    per_layer: bool = False  # it reads a list of sizes
    skips_sublayers: bool = False  # a size of 0 is allowed, in some places
    heads_fill: bool = False  # heads × head size must be the hidden size
    tied_only: bool = False
    output_biases: bool = False
    fused: tuple[str, ...] = ()  # "attention": Q over K over V. "ffn": gate over up
    rotary: bool = True
    adjacent_pairs: bool = False  # it rotates channels 2i and 2i + 1, where transformers pairs a head's two halves
    frequency_tables: bool = False  # it reads a divisor for each rotary frequency
    window_period: int | None = None  # by default, every layer but each nth slides. None: no layer does
    # At the depth of the largest published model, it scales attention by hidden size / heads and not by head size.
    largest_depth: int | None = None


_LLAMA = Target("llama", output_biases=True, adjacent_pairs=True, frequency_tables=True)
_DECI = replace(_LLAMA, name="deci", per_layer=True, skips_sublayers=True)
_QWEN2 = Target("qwen2", heads_fill=True)
_GEMMA3 = Target("gemma3", GELU, "hidden_activation", window_period=6, largest_depth=62)
_GPT2 = Target(
    "gpt2", GELU, "activation_function", heads_fill=True, output_biases=True, fused=("attention",), rotary=False
)

# By `model_type`: the family's own architecture, and then any that computes the same with per-layer sizes.
TARGETS: dict[str, tuple[Target, ...]] = {
    "llama": (_LLAMA, _DECI),
    "mistral": (_LLAMA, _DECI),
    "ministral": (_LLAMA, _DECI),
    "idefics3": (_LLAMA, _DECI),
    "smolvlm": (_LLAMA, _DECI),
    "qwen2": (_QWEN2, _DECI),
    "qwen2_5_vl": (_QWEN2, _DECI),  # on text, its three rotary positions are equal
    "qwen3": (Target("qwen3"), Target("openelm", per_layer=True, tied_only=True, fused=("attention",))),
    "phi3": (Target("phi3", heads_fill=True, fused=("attention", "ffn"), frequency_tables=True), _DECI),
    "gemma": (Target("gemma", GELU, tied_only=True),),
    "gemma2": (Target("gemma2", GELU, "hidden_activation", tied_only=True, window_period=2, largest_depth=46),),
    "gemma3_text": (_GEMMA3,),
    "gemma3": (_GEMMA3,),
    "gpt2": (_GPT2,),
}
PROJECTORS = {"idefics3": "idefics3", "smolvlm": "idefics3", "gemma3": "gemma3"}  # all have a SigLIP encoder


def has_projector(architecture: Architecture) -> bool:
    """Whether the model has an image encoder that can be written."""
    config = architecture.config
    return config.model_type in PROJECTORS and config.vision_config.hidden_act in GELU
