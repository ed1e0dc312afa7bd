"""Megatron-LM stores its arguments in a checkpoint. They tell what the tensors' shapes cannot."""

import math
from pathlib import Path

from dsprune.errors import UserError
from dsprune.export.megatron.features import Features
from dsprune.export.pickles import Inert, load_saved


def check_arguments(folder: Path, model: Features) -> None:
    """Refuse a config under which the weights would compute something else than they were trained to."""
    common = load_saved(path) if (path := folder / "common.pt").exists() else None
    arguments = common.get("args") if isinstance(common, dict) else None
    if not isinstance(arguments, Inert) or not isinstance(arguments.state, dict):
        return
    epsilon = "norm_epsilon" if "norm_epsilon" in arguments.state else "layernorm_epsilon"
    expected = {epsilon: model.config["layernorm_epsilon"], "swiglu": model.config["activation_func"] == "silu"}
    if "rotary_base" in model.model:
        expected |= {name: model.model[name] for name in ("rotary_base", "rotary_percent")}
        expected["rotary_interleaved"] = False
        expected["use_rope_scaling"] = model.model.get("rope_scaling", False)
        expected["rotary_seq_len_interpolation_factor"] = model.model.get("seq_len_interpolation_factor", 1)
        if expected["use_rope_scaling"]:
            expected["rope_scaling_factor"] = model.model["rope_scaling_factor"]
    for name, value in expected.items():
        if isinstance(trained := arguments.state.get(name), int | float) and not math.isclose(trained, value):
            raise UserError(
                f"{folder} was trained with {name} {trained}, but the config implies {value}. --like must name a "
                "model whose config is that of the training."
            )
