"""How llama.cpp will hold a model, from its config alone."""

from dataclasses import dataclass, replace
from functools import cached_property

from dsprune.console import short
from dsprune.errors import UserError
from dsprune.export.gguf.rotary import Rotary
from dsprune.export.gguf.targets import TARGETS, Target, has_projector
from dsprune.export.gguf.windows import layer_type, regular_pattern, sliding_layers
from dsprune.models.architecture import Architecture, LayerShape
from dsprune.models.source import ModelSource
from dsprune.units.padding import enclosing, pad_model

QUANTIZATION_BLOCK = 32  # llama.cpp quantizes no matrix whose width is not a multiple of this
TEXT_ONLY = "The GGUF holds the language model alone, without the image encoder: it takes text only."
_EMPTY = LayerShape(0, 0, 0)


@dataclass(frozen=True)
class Served:
    source: Architecture
    target: Target
    layers: list[LayerShape]  # in the file, where there may be more than the model has
    places: list[int]  # of the model's own layers among them
    window_period: int | None  # None: no layer in the file slides
    why_padded: str | None

    @property
    def name(self) -> str:
        """llama.cpp's name for the architecture."""
        return self.target.name

    @property
    def parameters(self) -> int:
        """In the file, which has no image encoder."""
        padded = self._spaced.with_layers(self.layers)
        return padded.parameters - padded.tower_parameters

    @property
    def padding(self) -> str | None:
        """A sentence for the user, if anything is padded."""
        if not self.why_padded:
            return None
        before, after = short(self.source.parameters - self.source.tower_parameters), short(self.parameters)
        sizes = f"and stays at about {after}" if before == after else f"from {before} to {after}"
        return f"The GGUF is padded with zeros {sizes} parameters: llama.cpp's {self.name} {self.why_padded}."

    @property
    def context(self) -> int:
        """The longest text on which llama.cpp computes what the model does."""
        if self.window_period is None and any(sliding_layers(self.source)):
            return min(self.source.positions, self.source.text.sliding_window)
        return self.source.positions

    @property
    def differences(self) -> list[str]:
        """Where llama.cpp will differ from transformers, as sentences for the user."""
        found = []
        if self.context < self.source.positions:
            found.append(
                f"llama.cpp's {self.name} has no sliding window, so the GGUF has a context of {self.context} tokens "
                f"(sliding_window) and not {self.source.positions}, and predicts otherwise beyond that."
            )
        if self.target.rotary and (rotary := Rotary(self.source, self.target)).depends_on_length:
            found.append(
                f"llama.cpp uses the long rotary factors whenever its context (-c) exceeds {rotary.original_context}; "
                "transformers does only once the text does."
            )
        if has_projector(self.source):
            found.append("llama.cpp resizes and tiles images by its own rules, and not by the model's processor.")
        elif self.source.family.vision:
            found.append(TEXT_ONLY)
        return found

    def padded(self, model: ModelSource) -> ModelSource:
        family = self.source.family

        def moved(name: str) -> str:
            layer, module, kind = family.parse(name)
            return f"{family.layers}.{self.places[layer]}.{module}.{kind}" if module else name

        return pad_model(replace(model, architecture=self._spaced, weights=model.weights.renamed(moved)), self.layers)

    @cached_property
    def _spaced(self) -> Architecture:
        """The source, with empty layers in the gaps between its own."""
        if self.window_period is None or len(self.layers) == len(self.places):
            return self.source
        own, places = dict(zip(self.places, self.source.layers, strict=True)), range(len(self.layers))
        spaced = self.source.with_layers([own.get(place, _EMPTY) for place in places], kept=[0] * len(places))
        spaced.text.layer_types = [layer_type(place, self.window_period) for place in places]
        return spaced


def served(architecture: Architecture) -> Served:
    """Raises a `UserError` if llama.cpp cannot express the model."""
    targets = TARGETS[architecture.config.model_type]
    able = [target for target in targets if not _obstacle(architecture, target)]
    if not able:
        cause = _obstacle(architecture, targets[0])
        raise UserError(f"This model cannot be written as GGUF: llama.cpp's {targets[0].name} {cause}.")
    target = able[0] if _fits_one_shape(architecture, able[0]) else able[-1]
    if target.per_layer:
        layers, reason = _with_stubs(architecture, target), "needs a stub for some empty sublayers"
    else:
        layers, reason = [_one_shape(architecture, target)] * len(architecture.layers), "gives all layers one shape"
        reason += ", whose heads fill the hidden size" * target.heads_fill
        if target is not targets[-1]:
            reason += f", and its {targets[-1].name}, which does not, {_obstacle(architecture, targets[-1])}"
    reasons = [reason] * (layers != architecture.layers)
    if architecture.hidden_size % QUANTIZATION_BLOCK == 0 and any(layer.ffn % QUANTIZATION_BLOCK for layer in layers):
        layers = [replace(layer, ffn=layer.ffn + -layer.ffn % QUANTIZATION_BLOCK) for layer in layers]
        reasons.append(f"quantizes only FFN widths that are multiples of {QUANTIZATION_BLOCK}")
    period, places = None, list(range(len(layers)))
    if target.window_period and any(sliding := sliding_layers(architecture)):
        period, places, depth = regular_pattern(sliding, target.window_period)
        if gaps := depth - len(layers):
            layers += layers[:1] * gaps
            reasons.append(f"needs sliding layers in a regular pattern, which takes {gaps} more that do nothing")
    return Served(architecture, target, layers, places, period, ", and ".join(reasons) or None)


def takes_per_layer(architecture: Architecture) -> bool:
    """Whether llama.cpp can hold per-layer sizes for a model with this config."""
    targets = TARGETS[architecture.config.model_type]
    return any(target.per_layer and not _obstacle(architecture, target) for target in targets)


def _obstacle(architecture: Architecture, target: Target) -> str | None:
    """What keeps this target from computing the model's function, whatever its sizes."""
    text = architecture.text
    if (activation := getattr(text, target.activation_field)) not in target.activations:
        return f"has the activation {target.activations[0]}, and {target.activation_field} is {activation!r}"
    if getattr(text, "attention_bias", False) and not target.output_biases:
        return "has no bias on the attention's output, and attention_bias is set"
    if target.tied_only and not architecture.config.tie_word_embeddings:
        return "ties the output head to the embeddings, and tie_word_embeddings is not set"
    for cap in ("attn_logit_softcapping", "final_logit_softcapping") if target.name == "gemma2" else ():
        if not getattr(text, cap):
            return f"always applies soft caps, and {cap} is not set"
    return Rotary(architecture, target).obstacle if target.rotary else None


def _fits_one_shape(architecture: Architecture, target: Target) -> bool:
    first = architecture.layers[0]
    fills = first.heads * architecture.head_dim == architecture.hidden_size
    return set(architecture.layers) == {enclosing([first])} and (fills or not target.heads_fill)


def _one_shape(architecture: Architecture, target: Target) -> LayerShape:
    shape = enclosing(architecture.layers)
    heads, spare = divmod(architecture.hidden_size, architecture.head_dim)
    if not target.heads_fill or (heads, spare) == (shape.heads, 0):
        return shape
    if spare or heads < shape.heads:
        raise UserError(
            f"This model cannot be written as GGUF: llama.cpp's {target.name} needs heads that fill the hidden size, "
            f"and {shape.heads} heads of {architecture.head_dim} cannot be padded to {architecture.hidden_size}."
        )
    return replace(shape, kv_heads=heads, heads=heads)  # only GPT-2 comes here, and it has no groups


def _with_stubs(architecture: Architecture, target: Target) -> list[LayerShape]:
    """deci skips an empty sublayer's bias too, loses the attention before an empty FFN, and needs both ends."""
    text, last, layers = architecture.text, len(architecture.layers) - 1, []
    for index, layer in enumerate(architecture.layers):
        if not layer.heads and (not target.skips_sublayers or index == 0 or getattr(text, "attention_bias", False)):
            layer = replace(layer, kv_heads=1, heads=1)
        if not layer.ffn and (layer.heads or index == last or getattr(text, "mlp_bias", False)):
            layer = replace(layer, ffn=QUANTIZATION_BLOCK)
        layers.append(layer)
    return layers
