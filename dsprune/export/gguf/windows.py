"""Sliding windows. llama.cpp has them for Gemma alone, and there only in a regular pattern."""

from collections.abc import Sequence
from typing import NamedTuple

from dsprune.models.architecture import Architecture

_ALL_LAYERS_OR_NONE = "mistral", "phi3"


class Pattern(NamedTuple):
    period: int
    places: list[int]
    depth: int


def sliding_layers(architecture: Architecture) -> list[bool]:
    text, depth = architecture.text, len(architecture.layers)
    if not getattr(text, "sliding_window", None) or text.model_type in ("llama", "gemma", "gpt2"):
        return [False] * depth
    if text.model_type in _ALL_LAYERS_OR_NONE:
        return [True] * depth
    return [kind == "sliding_attention" for kind in text.layer_types]


def layer_type(place: int, period: int) -> str:
    return "sliding_attention" if _slides(place, period) else "full_attention"


def _slides(place: int, period: int) -> bool:
    return (place + 1) % period != 0


def regular_pattern(sliding: Sequence[bool], usual_period: int) -> Pattern:
    """The one with the fewest layers that holds these in order. llama.cpp aborts unless it has both kinds."""
    places = {period: _places(sliding, period) for period in [usual_period, *range(2, len(sliding) + 2)]}
    patterns = (Pattern(period, own, max(period, own[-1] + 1)) for period, own in places.items())
    return min(patterns, key=lambda pattern: pattern.depth)


def _places(sliding: Sequence[bool], period: int) -> list[int]:
    places, place = [], 0
    for kind in sliding:
        while _slides(place, period) != kind:
            place += 1
        places.append(place)
        place += 1
    return places
