"""DeepSpeed's JSON: the settings that the user's implies, and completing it for the engine."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dsprune.config import Settings, parse_settings
from dsprune.errors import UserError, blaming
from dsprune.models.architecture import Architecture
from dsprune.parallel.ds_file import DECAYS, MONITORS, read_ds_config
from dsprune.parallel.world import World

_PACKAGE = Path(__file__).parents[1]
_SHIPPED = next(filter(Path.is_dir, [_PACKAGE / "ds_configs", _PACKAGE.parent / "ds_configs"]))  # wheel, or checkout

_SAME_AS_SETTING = {
    "gradient_clipping": "train.clip",
    "train_micro_batch_size_per_gpu": "micro_batch",
    "optimizer.params.lr": "train.lr",
    "optimizer.params.betas": "train.betas",
    "optimizer.params.eps": "train.eps",
    "optimizer.params.weight_decay": "train.weight_decay",
    "scheduler.params.warmup_max_lr": "train.lr",
    "scheduler.params.warmup_num_steps": "train.warmup_steps",
}
_NOT_FOR_THE_ENGINE = ("optimizer", "scheduler", "fp16", "train_batch_size", *MONITORS)  # dsprune sees to these
_NO_LIMIT = 10**15


def adopt_ds_config(settings: Settings, seq_len: int, ranks: int) -> Settings:
    """Take over what the user's JSON fixes. It may repeat a setting, but not contradict it."""
    values = read_ds_config(settings.ds_config)
    implied = [(key, name, values[key]) for key, name in _SAME_AS_SETTING.items() if key in values]
    if "bf16.enabled" in values:
        implied.append(("bf16.enabled", "dtype", "bfloat16" if values["bf16.enabled"] else "float32"))
    if "scheduler.type" in values:
        implied.append(("scheduler.type", "train.lr_decay", DECAYS[values["scheduler.type"]]))
    with blaming(str(settings.ds_config)):
        if "train_batch_size" in values:
            implied.append(("train_batch_size", "batch_tokens", int(values["train_batch_size"]) * seq_len))
        micro_batch = values.get("train_micro_batch_size_per_gpu", settings.micro_batch)
        if micro_batch and (accumulation := values.get("gradient_accumulation_steps")):
            tokens = int(micro_batch) * int(accumulation) * ranks * seq_len
            implied.append(("gradient_accumulation_steps", "batch_tokens", tokens))
    for key, name, value in implied:
        try:
            settings = settings.with_defaults({name: value})
            value = parse_settings(settings.given() | {name: value}).given()[name]  # in the type that it is kept in
        except UserError as error:
            raise UserError(f"{settings.ds_config}: {key}: {error}") from error
        if (given := settings.given()[name]) != value:
            raise UserError(
                f'{settings.ds_config}: {key} makes {name} {value}, but it is set to {given}. Write "auto".'
            )
    return settings


def accumulation_steps(settings: Settings, ranks: int) -> int:
    return -(-settings.batch_tokens // (settings.seq_len * settings.micro_batch * ranks))


def ds_values(settings: Settings, kind: str) -> dict[str, Any]:
    """The user's, laid over those shipped for this kind of device."""
    return read_ds_config(_SHIPPED / ("cpu.json" if kind == "cpu" else "zero3.json")) | read_ds_config(
        settings.ds_config
    )


def engine_config(settings: Settings, architecture: Architecture, world: World) -> dict[str, Any]:
    block = (architecture.parameters - architecture.embedding_parameters) // len(architecture.layers)
    block //= world.tensor.size
    values = {
        "zero_optimization.reduce_bucket_size": block,
        "zero_optimization.stage3_prefetch_bucket_size": block,
        "zero_optimization.stage3_param_persistence_threshold": 10 * architecture.hidden_size,
        "zero_optimization.stage3_max_reuse_distance": 0 if settings.runtime.frugal else _NO_LIMIT,
        "zero_optimization.stage3_max_live_parameters": _NO_LIMIT,  # the prefetch bucket is the limit
        "zero_optimization.overlap_comm": world.data.size > 1,
        "zero_optimization.contiguous_gradients": world.data.size > 1,  # alone, the bucket is only one more copy
        "zero_optimization.memory_efficient_linear": world.data.size > 1 or bool(settings.runtime.frugal),
        "timers.throughput.enabled": False,  # it waits for the GPU twice in every micro-batch
        **ds_values(settings, world.device.type),
        "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW needs no compiler
        "train_micro_batch_size_per_gpu": settings.micro_batch,
        "gradient_accumulation_steps": accumulation_steps(settings, world.data.size),
        "gradient_clipping": settings.train.clip,
        "bf16.enabled": settings.dtype == "bfloat16",
    }
    return {name: section for name, section in _nested(values).items() if name not in _NOT_FOR_THE_ENGINE}


def monitor_configs(settings: Settings) -> dict[str, Any]:
    """DeepSpeed's settings for each monitor that is enabled."""
    from deepspeed.monitor.config import get_monitor_config

    configs = get_monitor_config(_nested(read_ds_config(settings.ds_config)))
    return {name: getattr(configs, name) for name in MONITORS if getattr(configs, name).enabled}


def check_engine_config(settings: Settings, architecture: Architecture, world: World) -> None:
    """Let DeepSpeed judge the user's settings now, not after the models are loaded."""
    if settings.ds_config:
        from deepspeed import DeepSpeedConfig  # seconds to import, and seldom needed this early

        from dsprune.parallel.zero import process_groups

        with blaming(settings.ds_config):
            DeepSpeedConfig(engine_config(settings, architecture, world), process_groups(world))
            monitor_configs(settings)


def _nested(values: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in values.items():
        *sections, name = key.split(".")
        parent = tree
        for section in sections:
            parent = parent.setdefault(section, {})
        parent[name] = value
    return tree
