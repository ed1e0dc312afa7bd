"""Parameters and optimizer state under ZeRO-3: putting them in and taking them out, a tensor at a time."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed import utils as zero_api
from torch import Tensor, nn

from dsprune.models.source import ModelSource
from dsprune.models.weights import MOMENTS
from dsprune.parallel.world import World


def start_deepspeed() -> None:
    zero_api.logger.setLevel(logging.ERROR)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # a minute of compiling that training never uses
    deepspeed.init_distributed(verbose=False)


def load_sharded(source: ModelSource, dtype: torch.dtype, world: World, config: dict[str, Any]) -> Any:
    """The transformers model with every parameter partitioned, and never more than one of them whole."""
    partitioner = deepspeed.zero.Init(
        nn.Module(), data_parallel_group=dist.group.WORLD, config_dict_or_path=config, dtype=dtype
    )

    def partitioned(name: str) -> nn.Parameter:
        parameter = nn.Parameter(torch.empty(source.architecture.shapes[name], dtype=dtype, device=world.device))
        if world.is_main:  # DeepSpeed broadcasts from there
            parameter.data.copy_(source.weights[name])
        partitioner._convert_to_zero_parameters([parameter])
        return parameter

    model = source.assemble(partitioned, world.device)
    for block in model.get_submodule(source.architecture.family.layers):
        zero_api.set_z3_leaf_module(block, True)  # one gather a block, outside its compiled graph
    return model


def restore_masters(model: nn.Module, weights: Mapping[str, Tensor], world: World) -> None:
    """DeepSpeed copies its float32 masters from the rounded working weights. Give them their full precision."""
    for name, parameter in _trained(model):
        zero_api.safe_set_local_fp32_param(parameter, _own_part(weights[name], parameter, world))


def restore_moments(
    engine: Any, model: nn.Module, moments: Mapping[str, Mapping[str, Tensor]], steps: int, world: World
) -> None:
    for flat in engine.optimizer.fp32_partitioned_groups_flat:
        state = {moment: torch.zeros_like(flat) for moment in MOMENTS}
        engine.optimizer.optimizer.state[flat] = state | {"step": torch.tensor(float(steps), device=flat.device)}
    for name, parameter in _trained(model):
        for moment, tensors in moments.items():
            zero_api.safe_set_local_optimizer_state(parameter, _own_part(tensors[name], parameter, world), moment)


def collect(model: nn.Module, moment: str | None, world: World) -> Iterator[tuple[str, Tensor]]:
    """The trained master weights or one Adam moment, whole. Each rank is handed its share of the tensors."""
    loads = [0] * world.size
    for name, parameter in _trained(model):
        if moment:
            part = zero_api.safe_get_local_optimizer_state(parameter, moment)
        else:
            part = zero_api.safe_get_local_fp32_param(parameter)
        part = part.detach().to(world.device)
        owner = loads.index(min(loads))
        loads[owner] += parameter.ds_numel
        whole = part.new_empty(world.size, len(part)) if owner == world.rank else None
        dist.gather(part, None if whole is None else list(whole), dst=owner)
        if whole is not None:
            yield name, whole.flatten()[: parameter.ds_numel].view(parameter.ds_shape)


def _trained(model: nn.Module) -> list[tuple[str, Any]]:
    return [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]


def _own_part(whole: Tensor, parameter: Any, world: World) -> Tensor:
    size = parameter.ds_tensor.numel()
    part = whole.flatten()[world.rank * size : (world.rank + 1) * size]
    return nn.functional.pad(part.float(), (0, size - len(part)))
