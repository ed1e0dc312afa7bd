"""Sliding windows. llama.cpp has them for Gemma alone, and there only in a regular pattern."""

from collections.abc import Sequence

from dsprune.models.architecture import Architecture

_ALL_LAYERS_OR_NONE = "mistral", "phi3"


def sliding_layers(architecture: Architecture) -> list[bool]:
    text, depth = architecture.text, len(architecture.layers)
    if not getattr(text, "sliding_window", None) or text.model_type in ("llama", "gemma", "gpt2"):
        return [False] * depth
    if text.model_type in _ALL_LAYERS_OR_NONE:
        return [True] * depth
    return [kind == "sliding_attention" for kind in text.layer_types]


def slides(place: int, period: int) -> bool:
    return (place + 1) % period != 0


def regular_pattern(sliding: Sequence[bool], usual_period: int) -> tuple[int, list[int]]:
    """The period that leaves the fewest gaps between these layers, and each layer's place under it."""
    periods = [usual_period, *range(2 if any(sliding) else 1, len(sliding) + 2)]
    return min(((period, _places(sliding, period)) for period in periods), key=lambda pattern: pattern[1][-1])


def _places(sliding: Sequence[bool], period: int) -> list[int]:
    places, place = [], 0
    for kind in sliding:
        while slides(place, period) != kind:
            place += 1
        places.append(place)
        place += 1
    return places
