"""Rotary position embeddings, in llama.cpp's terms."""

import math
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from dsprune.export.gguf.targets import Target
from dsprune.models.architecture import Architecture

_PLAIN = "default", "dynamic"  # the latter changes only beyond the model's context
_AT_REST = 1e30  # a frequency divided by this turns nothing


class Rotary:
    def __init__(self, architecture: Architecture, target: Target) -> None:
        self._text, self._target, self._head_dim = architecture.text, target, architecture.head_dim
        given = self._text.rope_parameters
        self._settings: dict[str, Any] = given.get("full_attention") or given
        self._sliding: dict[str, Any] | None = given.get("sliding_attention")
        self.kind: str = self._settings.get("rope_type", "default")
        share = self._settings.get("partial_rotary_factor", 1) if self._text.model_type == "phi3" else 1
        self._turning = int(self._head_dim * share)
        # The architectures that pair adjacent channels turn whole heads, so a table has to hold the rest still.
        self._width = self._head_dim if target.adjacent_pairs else self._turning

    @property
    def obstacle(self) -> str | None:
        if self._sliding and (kind := self._sliding.get("rope_type", "default")) not in _PLAIN:
            return f"cannot scale the rotary embedding of sliding layers (rope_parameters has {kind!r})"
        known = (*_PLAIN, "linear") if self._sliding else (*_PLAIN, "linear", "yarn", "llama3", "longrope")
        if self.kind not in known or (self._needs_tables and not self._target.frequency_tables):
            return f"cannot express the {self.kind!r} scaling in rope_parameters"
        return None

    @property
    def original_context(self) -> int:
        return self._settings["original_max_position_embeddings"]

    @property
    def depends_on_length(self) -> bool:
        """Whether short and long texts within the model's context are turned by different frequencies."""
        if self.kind != "longrope" or self._text.max_position_embeddings <= self.original_context:
            return False
        return self._settings["short_factor"] != self._settings["long_factor"]

    def metadata(self) -> dict[str, Any]:
        keys: dict[str, Any] = {"dimension_count": self._width, "freq_base": float(self._settings["rope_theta"])}
        if self._sliding:
            keys["freq_base_swa"] = float(self._sliding["rope_theta"])
        gain = self._gain
        if self.kind == "longrope":
            keys |= {"scaling.type": self.kind, "scaling.original_context_length": self.original_context}
        elif self.kind in ("linear", "yarn") and not self._needs_tables:
            factor = self._settings["factor"] or self._text.max_position_embeddings / self.original_context
            keys |= {"scaling.type": self.kind, "scaling.factor": float(factor)}
            if self.kind == "yarn":
                keys["scaling.original_context_length"] = self.original_context
                gain /= 1 + 0.1 * math.log(factor)  # llama.cpp applies this much by itself
        if not math.isclose(gain, 1):
            keys["scaling.attn_factor"] = gain
        return {f"rope.{key}": value for key, value in keys.items()}

    def tables(self) -> dict[str, Tensor]:
        if self.kind == "longrope":
            return {
                "rope_factors_long.weight": self._divisors(self.original_context + 1),
                "rope_factors_short.weight": self._divisors(),
            }
        return {"rope_freqs.weight": self._divisors()} if self._needs_tables else {}

    def channel_order(self) -> Tensor | None:
        """Of a query or key head, if llama.cpp's is not that of transformers."""
        if not self._target.adjacent_pairs:
            return None
        pairs = torch.arange(self._turning).view(2, -1).T.flatten()
        return torch.cat([pairs, torch.arange(self._turning, self._head_dim)])

    def query_scales(self) -> Tensor:
        """For each channel of a head. They undo the gain on queries and keys in channels that a table holds still."""
        scales = torch.ones(self._head_dim)
        scales[self._turning : self._width] = self._gain**-2
        return scales

    @property
    def _needs_tables(self) -> bool:
        get = self._settings.get
        usual_ramp = (get("beta_fast") or 32, get("beta_slow") or 1, get("truncate", True)) == (32, 1, True)
        unusual = self.kind in ("llama3", "longrope") or (self.kind == "yarn" and not usual_ramp)
        return unusual or self._turning < self._width

    @property
    def _gain(self) -> float:
        """What the scaling multiplies queries and keys by."""
        return float(ROPE_INIT_FUNCTIONS[self.kind](self._text)[1]) if self.kind in ("yarn", "longrope") else 1.0

    def _divisors(self, length: int | None = None) -> Tensor:
        """They turn llama.cpp's plain frequencies into those that transformers uses for a text of this length."""
        if self.kind in _PLAIN:
            wanted = self._plain_frequencies(self._turning)
        else:
            wanted = ROPE_INIT_FUNCTIONS[self.kind](self._text, seq_len=length)[0]
        divisors = torch.full((self._width // 2,), _AT_REST)
        divisors[: len(wanted)] = self._plain_frequencies(self._width)[: len(wanted)] / wanted
        return divisors

    def _plain_frequencies(self, width: int) -> Tensor:
        return self._settings["rope_theta"] ** -(torch.arange(0, width, 2, dtype=torch.float64) / width)
