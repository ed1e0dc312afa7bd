"""Reading a DeepSpeed JSON as DeepSpeed would, but without the seconds that importing it takes."""

import difflib
import importlib.util
import io
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import hjson
from pydantic import TypeAdapter

from dsprune.config import flatten
from dsprune.errors import UserError, blaming

MAX_BYTES = 2**18
MONITORS = {"tensorboard": "tensorboard", "csv_monitor": "csv", "wandb": "wandb", "comet": "comet_ml"}  # and modules
DECAYS = {"WarmupLR": "none", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}

_COUNTS = "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps"
_VALUES = f"""{_COUNTS} gradient_clipping communication_data_type prescale_gradients gradient_predivide_factor
zero_allow_untested_optimizer zero_force_ds_cpu_optimizer steps_per_print wall_clock_breakdown memory_breakdown
dump_state disable_allgather"""
_SECTIONS = """bf16 fp16 optimizer scheduler zero_optimization data_types activation_checkpointing aio checkpoint timers
flops_profiler comms_logger"""
_SUPPORTED = {*_VALUES.split(), *_SECTIONS.split(), *MONITORS}
# These would bypass the gates, or change the model, its data or its layout.
_UNSUPPORTED = """amp autotuning compile compression_training curriculum_learning data_efficiency eigenvalue elasticity
expert_parallel hybrid_engine pipeline progressive_layer_drop quantize_training sequence_parallel_size sparse_attention
sparse_gradients tensor_parallel torch_autocast weight_quantization"""
_ALSO_WITHOUT_PREFIX = """prefetch_bucket_size param_persistence_threshold model_persistence_threshold
max_live_parameters max_reuse_distance gather_16bit_weights_on_model_save module_granularity_threshold
use_all_reduce_for_fetch_params allgather_sequential"""
_ALIASES = {f"zero_optimization.{name}": f"zero_optimization.stage3_{name}" for name in _ALSO_WITHOUT_PREFIX.split()}
_OLD_OFFLOADS = {"cpu_offload": "offload_optimizer", "cpu_offload_param": "offload_param"}
_BOOLEAN = TypeAdapter(bool)  # DeepSpeed takes "false" and 0 too


def read_ds_config(path: str | Path | None) -> dict[str, Any]:
    """The values that the file fixes, by dotted key and under one name each. "auto" and null fix nothing."""
    if path is None:
        return {}
    with blaming(f"Cannot read the DeepSpeed config {path}"):
        tree = _parse(Path(path))
        values = _unique([_usual(key, value) for key, value in flatten(tree) if value not in ("auto", None)])
    for cause in _faults(values):
        raise UserError(f"{path}: {cause}")
    if tree and not _SUPPORTED & {_section(_usual(key, None)[0]) for key in tree}:
        raise UserError(f"{path} has none of the DeepSpeed settings that dsprune supports.")
    return {key: value for key, value in values.items() if _section(key) in _SUPPORTED}


def _parse(path: Path) -> Mapping[str, Any]:
    """DeepSpeed reads Hjson, which allows comments and trailing commas."""
    with path.open("rb") as file:
        if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES // 1024} KiB.")
    text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    if not text.strip() or not isinstance(tree := hjson.loads(text, object_pairs_hook=_unique), dict):
        raise ValueError("it should hold one JSON object.")
    return tree


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    for key in (key for key, value in pairs if value is not values[key] and value != values[key]):
        raise ValueError(f"{key} is given twice, with different values.")
    return values


def _usual(key: str, value: Any) -> tuple[str, Any]:
    section, dot, rest = key.partition(".")
    if section == "zero_optimization" and rest in _OLD_OFFLOADS:
        return f"{section}.{_OLD_OFFLOADS[rest]}.device", "cpu" if _as_boolean(key, value) else "none"
    if rest == "enabled":
        value = _as_boolean(key, value)
    return _ALIASES.get(key) or ("bf16" if section == "bfloat16" else section) + dot + rest, value


def _as_boolean(key: str, value: Any) -> bool:
    try:
        return _BOOLEAN.validate_python(value)
    except ValueError:
        raise ValueError(f"{key} must be true or false.") from None


def _faults(values: dict[str, Any]) -> Iterator[str]:
    """DeepSpeed ignores a section that it does not know. So do we, unless it looks like a misspelling."""
    for key, value in values.items():
        section = _section(key)
        is_off = not values.get(f"{section}.enabled", value) or (section, value) == ("sequence_parallel_size", 1)
        if section in _UNSUPPORTED.split() and not is_off:
            yield f"{section} is not a DeepSpeed setting that dsprune supports."
        if key in _COUNTS.split() and not (str(value).isdecimal() and int(value)):
            yield f'{key} must be a positive whole number, or "auto".'
        if key in _SUPPORTED and key not in _VALUES.split():
            yield f"{key} must be an object, with its settings in braces."
    for section in {*map(_section, values)}.difference(_SUPPORTED, _UNSUPPORTED.split()):
        if section[:1].isalpha() and (hint := _hint(section)):
            yield f"{section} is not a DeepSpeed setting.{hint}"
    if str(values.get("zero_optimization.stage", 3)) != "3":
        yield "zero_optimization.stage must be 3."
    if values.get("fp16.enabled"):
        yield "fp16 is not supported; use bf16, or neither for float32."
    if str(values.get("optimizer.type", "adam")).lower() not in ("adam", "adamw", "fusedadam"):
        yield "the optimizer must be Adam or AdamW."
    if str(values.get("scheduler.type", "WarmupLR")) not in DECAYS:
        yield f"the scheduler must be one of {', '.join(DECAYS)}."
    if values.get("data_types.grad_accum_dtype", "fp32") not in ("fp32", "float32", "bf16", "bfloat16"):
        yield "data_types.grad_accum_dtype must be fp32 or bf16."
    if any(value == "nvme" for key, value in values.items() if key.endswith(".device")):
        yield "offload to NVMe is not supported; use cpu."
    for monitor, module in MONITORS.items():
        if values.get(f"{monitor}.enabled") and not importlib.util.find_spec(module):
            yield f"the {monitor} monitor is enabled, but its package is missing. Run `pip install {module}`."


def _section(key: str) -> str:
    return key.partition(".")[0]


def _hint(section: str) -> str:
    matches = difflib.get_close_matches(section.lower(), _SUPPORTED, 1, cutoff=0.75)
    return "".join(f" Did you mean {name}?" for name in matches)
