"""Decoders whose layers each have their own head counts and FFN width, as listed in `config.layer_shapes`.

`Sliced<Name>` is the stock transformers class `<Name>` with its projections resized. `config.vision_ffn_widths`, where
present, lists the FFN widths of an image encoder. `per_layer_config` repeats the head counts for vLLM.

This file is copied into every per-layer model folder, so it depends on torch and transformers alone.
"""

import copy
import logging
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

VERSION = tuple(map(int, transformers.__version__.split(".")[:2]))
if VERSION < (4, 57):
    raise ImportError("This model needs transformers 4.57 or later.")

# Layers are sized from `layer_shapes`, so the warning that comes with parsing a `per_layer_config` does not apply.
logging.getLogger("transformers.integrations.heterogeneity.configuration_utils").addFilter(
    lambda record: not record.getMessage().startswith("Reading global config value")
)

FORMAT_VERSION = 1  # of the config's own entries
OUTPUTS = "o_proj", "down_proj", "c_proj", "fc2"
AUTO_CLASSES = {
    "AutoModel": modeling_auto.MODEL_MAPPING_NAMES,
    "AutoModelForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "AutoModelForImageTextToText": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "AutoModelForSequenceClassification": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "AutoModelForTokenClassification": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    "AutoModelForQuestionAnswering": modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
}


class OutputBias(nn.Module):
    """What is left of an output projection that has no inputs."""

    def __init__(self, projection: Any) -> None:
        super().__init__()
        self.bias = projection.bias

    def forward(self, hidden_states: torch.Tensor) -> torch.Tensor:
        zeros = torch.zeros_like(hidden_states)
        return zeros if self.bias is None else zeros + self.bias


class EmptyMLP(nn.Module):
    def __init__(self, sublayer: nn.Module) -> None:
        super().__init__()
        self.output = _named(sublayer, *OUTPUTS)
        self.add_module(self.output, OutputBias(getattr(sublayer, self.output)))

    def forward(self, hidden_states: torch.Tensor) -> Any:
        return getattr(self, self.output)(hidden_states)


class EmptyAttention(EmptyMLP):
    def __init__(self, attention: Any) -> None:
        super().__init__(attention)
        self.layer_idx = attention.layer_idx

    def forward(self, hidden_states: torch.Tensor, **kwargs: Any) -> Any:
        cache = kwargs.get("cache", kwargs.get("past_key_values"))
        if cache is not None:
            # Positions and masks are derived from the cache's length at some layer, which may be this one.
            placeholder = hidden_states.new_zeros(hidden_states.shape[0], 1, hidden_states.shape[1], 1)
            cache.update(placeholder, placeholder, self.layer_idx)
        return super().forward(hidden_states), None


class OwnHeads:
    """The model's config, with one layer's number of heads. A later change of attention kernel still reaches it."""

    shared: Any = None  # while a copy is being made

    def __init__(self, config: Any, heads: int) -> None:
        self.shared, self.num_attention_heads = config, heads

    def __getattr__(self, name: str) -> Any:
        return getattr(self.shared, name)


def set_head_counts(attention: Any, heads: int, kv_heads: int) -> None:
    counts = {"num_heads": heads, "num_key_value_heads": kv_heads, "num_key_value_groups": heads // kv_heads}
    for name, count in (counts | {"split_size": heads * attention.head_dim}).items():
        if hasattr(attention, name):
            setattr(attention, name, count)
    if hasattr(attention, "qkv_proj"):  # it asks the config where its queries end
        attention.config = OwnHeads(attention.config, heads)


def resize(sublayer: nn.Module, width: int, kv: int = 0) -> None:
    """`width` is that of an FFN, or of all query heads together."""
    rows = dict.fromkeys(["q_proj", "gate_proj", "up_proj", "c_fc", "fc1"], width)
    rows |= {"k_proj": kv, "v_proj": kv, "gate_up_proj": 2 * width}
    rows |= dict.fromkeys(["qkv_proj", "c_attn"], width + 2 * kv)
    old: Any
    for name, old in list(sublayer.named_children()):
        if name in rows or name in OUTPUTS:
            linear = isinstance(old, nn.Linear)
            outputs, inputs = old.weight.shape if linear else old.weight.shape[::-1]
            outputs, inputs = (rows[name], inputs) if name in rows else (outputs, width)
            new = nn.Linear(inputs, outputs, old.bias is not None) if linear else type(old)(outputs, inputs)
            sublayer.add_module(name, new)


def suit_vllm(attention: Any) -> None:
    if hasattr(attention, "qkv_proj"):  # vLLM finds where its queries end only once for each class
        attention.__class__ = type(type(attention).__name__, (type(attention),), {})
    if hasattr(attention, "c_proj"):  # GPT-2 flattens vLLM's tokens, which it takes for heads
        attention.c_proj.register_forward_pre_hook(lambda output, inputs: inputs[0].reshape(1, -1, output.nx))


def reshape_layer(layer: Any, heads: int, kv_heads: int, ffn: int) -> None:
    attention = getattr(layer, name := _named(layer, "self_attn", "attn"))
    if heads:
        resize(attention, heads * attention.head_dim, kv_heads * attention.head_dim)
        set_head_counts(attention, heads, kv_heads)
        if attention.config._attn_implementation == "vllm":
            suit_vllm(attention)
    else:
        layer.add_module(name, EmptyAttention(attention))
        layer.add_module(_named(layer, "input_layernorm", "ln_1"), nn.Identity())
    if ffn:
        resize(layer.mlp, ffn)
    else:
        layer.mlp = EmptyMLP(layer.mlp)
        layer.add_module(_named(layer, "pre_feedforward_layernorm", "post_attention_layernorm", "ln_2"), nn.Identity())


def declare_heads(config: Any) -> None:
    """Have the config save each layer's heads as `per_layer_config`, from which vLLM sizes its attention and cache.

    The entry is kept as plain data. While transformers acts on it, it warns of every stock layer that it builds, and
    refuses Gemma 3's scaled rotary embeddings.
    """
    text = config.get_text_config()
    text.per_layer_config = None
    shared = text.num_attention_heads, getattr(text, "num_key_value_heads", text.num_attention_heads)
    layers = {
        str(index): {"num_attention_heads": shape["heads"]}
        | ({"num_key_value_heads": shape["kv_heads"]} if hasattr(text, "num_key_value_heads") else {})
        for index, shape in enumerate(config.layer_shapes)
        if shape["heads"] and (shape["heads"], shape["kv_heads"]) != shared
    }
    if layers:
        # Or vLLM would derive it from each layer's own count.
        text.head_dim = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        vars(text).update(per_layer_config=layers, allow_global_per_layer_attribute_access=True)


def declare_classes(config: Any, model_class: str) -> None:
    """Have every Auto class that knows the family find its sliced form here."""
    config.architectures, config.sliced_format_version = [f"Sliced{model_class}"], FORMAT_VERSION
    known = {auto: names[config.model_type] for auto, names in AUTO_CLASSES.items() if config.model_type in names}
    config.auto_map = {auto: f"modeling_sliced.Sliced{name}" for auto, name in known.items()}
    config.auto_map["AutoConfig"] = f"modeling_sliced.{type(config).__name__}"  # so that this file is imported first


class PerLayerShapes:
    """Mixed into a stock model, with or without its output head."""

    def __init__(self, config: transformers.PretrainedConfig) -> None:  # vLLM checks this type
        if getattr(config.get_text_config(), "is_heterogeneous", False):
            declare_heads(config := copy.deepcopy(config))  # vLLM still reads the original
        super().__init__(config)  # type: ignore[call-arg]

    def post_init(self: Any) -> None:
        base = self.base_model
        decoder = getattr(base, "language_model", getattr(base, "text_model", base))
        for layer, shape in zip(
            getattr(decoder, _named(decoder, "layers", "h")), self.config.layer_shapes, strict=True
        ):
            reshape_layer(layer, **shape)
        if widths := getattr(self.config, "vision_ffn_widths", None):
            layers = base.visual.blocks if hasattr(base, "visual") else base.vision_model.encoder.layers
            for layer, width in zip(layers, widths, strict=True):
                resize(layer.mlp, width)
        super().post_init()  # type: ignore[misc]


def _named(module: nn.Module, *names: str) -> str:
    return next(name for name in names if hasattr(module, name))


def __getattr__(name: str) -> type:
    """Classes are made when asked for, so that only one family is imported."""
    if name.startswith("Sliced"):
        globals()[name] = _sliced_class(getattr(transformers, name.removeprefix("Sliced")))
    elif name.endswith("Config"):  # transformers finds a config's tokenizer and processor by this name
        globals()[name] = _subclass(name, getattr(transformers, name))
    else:
        raise AttributeError(name)
    return globals()[name]


def _sliced_class(stock: Any) -> type:
    if VERSION < (5, 0) and stock.__name__.startswith("Gemma3"):
        raise ImportError("This model needs transformers 5.17 or later, since version 4 lays Gemma 3 out otherwise.")
    sliced = _subclass(f"Sliced{stock.__name__}", PerLayerShapes, stock)
    # A pipeline complains of any class that its task does not list. No real config is of this key's class.
    key = _subclass(f"{sliced.__name__}Key", stock.config_class)
    for auto, names in AUTO_CLASSES.items():
        if stock.__name__ in names.values():
            getattr(transformers, auto)._model_mapping.register(key, sliced)
    return sliced


def _subclass(name: str, *bases: type) -> type:
    return type(name, bases, {"__module__": __name__})
