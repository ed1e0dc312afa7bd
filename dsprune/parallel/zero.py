"""Parameters and optimizer state under ZeRO-3. A rank puts in and takes out its own pieces, and sees no others."""

import logging
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import deepspeed
import torch
from deepspeed import utils as zero_api
from deepspeed.runtime.utils import combine_grad_norm_groups
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch import Tensor, nn

from dsprune.models.weights import MOMENTS, Tensors
from dsprune.parallel.split import piece
from dsprune.parallel.tensor import ModelShare
from dsprune.parallel.world import World


def start_deepspeed() -> None:
    zero_api.logger.setLevel(logging.ERROR)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # a minute of compiling that training never uses
    zero_api.nvtx.enable_nvtx = False  # thousands of calls a micro-batch, for a profiler that is not there
    deepspeed.init_distributed(verbose=False)


def process_groups(world: World) -> Any:
    """What DeepSpeed calls the mpu. It is not shown the tensor-parallel group: see `start_engine`."""
    return SimpleNamespace(
        get_data_parallel_group=lambda: world.data.group,
        get_data_parallel_world_size=lambda: world.data.size,
        get_data_parallel_rank=lambda: world.data.rank,
        get_model_parallel_group=lambda: None,
        get_model_parallel_world_size=lambda: world.tensor.size,
        get_model_parallel_rank=lambda: world.tensor.rank,
    )


def load_sharded(share: ModelShare, dtype: torch.dtype, world: World, config: dict[str, Any]) -> Any:
    """The transformers model with every parameter partitioned."""
    partitioner = deepspeed.zero.Init(
        nn.Module(),
        data_parallel_group=world.data.group,
        mpu=process_groups(world),
        config_dict_or_path=config,
        dtype=dtype,
    )

    def partitioned(name: str) -> nn.Parameter:
        shape = share.weights.shapes[name]
        parameter: Any = nn.Parameter(torch.empty(shape, dtype=dtype, device=world.device), shape.numel() > 0)
        start, stop = piece(parameter.numel(), world.data.rank, world.data.size)
        parameter.data.view(-1)[start:stop] = share.weights.flat(name, start, stop)
        partitioner._convert_to_deepspeed_param(parameter)
        parameter.partition()
        parameter.all_gather_coalesced = partial(_gather_all_but_empty, parameter.all_gather_coalesced)
        # The gradient's norm counts these on every rank, and the others on the team's first.
        parameter.tensor_model_parallel = name in share.split.divisions
        parameter.gradient_copies = share.gradient_copies(name)
        return parameter

    model = share.assemble(partitioned, world.device)
    for block in model.get_submodule(share.architecture.family.layers):
        zero_api.set_z3_leaf_module(block, True)  # one gather a block, outside its compiled graph
    return model


def _gather_all_but_empty(gather: Callable[..., Any], parameters: list[Any], *args: Any, **options: Any) -> Any:
    """A rank's share of a tensor may be empty. DeepSpeed wants it in its lists all the same, but cannot gather it."""
    empty, others = [each for each in parameters if not each.ds_numel], [each for each in parameters if each.ds_numel]
    if not empty:
        return gather(others, *args, **options)
    handles = [gather(others, *args, **options)] if others else []
    for parameter in empty:
        parameter.ds_status = ZeroParamStatus.INFLIGHT

    def wait(**how: Any) -> None:
        while handles:
            handles.pop().wait(**how)
        while empty:
            parameter = empty.pop()
            parameter.data, parameter.ds_status = parameter.data.view(parameter.ds_shape), ZeroParamStatus.AVAILABLE

    return SimpleNamespace(wait=wait)


def start_engine(module: nn.Module, optimizer: torch.optim.Optimizer, config: dict[str, Any], world: World) -> Any:
    engine = deepspeed.initialize(model=module, optimizer=optimizer, config=config, mpu=process_groups(world))[0]
    team, own_norms = world.tensor, engine.optimizer._get_norm_groups
    copied = [parameter for _, parameter in _trained(module) if not parameter.tensor_model_parallel]

    def team_norms() -> list[Tensor]:
        """The engine calls this between reducing the gradients and using them."""
        grads = [zero_api.safe_get_local_grad(parameter) for parameter in copied]
        # Even where the copies' gradients are equal but for rounding, that would let them drift apart.
        agreed = team.add_up(torch.cat(grads))
        for parameter, grad in zip(copied, agreed.split([len(grad) for grad in grads]), strict=True):
            zero_api.safe_set_local_grad(parameter, grad / parameter.gradient_copies)
        # DeepSpeed would reduce over the team once for each of its sub-groups, and unequal shares have unequally many.
        own = combine_grad_norm_groups(own_norms())  # on the CPU if the optimizer is
        return [team.add_up(own.to(world.device, torch.float64).square()).sqrt().to(own)]

    if team.size > 1:
        engine.optimizer._get_norm_groups = team_norms
    if world.data.size == 1:  # averaging over one rank would copy every gradient four times
        engine.optimizer._DeepSpeedZeroOptimizer_Stage3__avg_scatter_grads = _own_gradients
    if world.data.size == 1 and engine.zero_max_reuse_distance() and not engine.optimizer.offload_param:
        _stay_gathered(engine)
    return engine


def _own_gradients(parameters: list[Any], _: torch.dtype) -> list[Tensor]:
    return [parameter.grad.flatten() for parameter in parameters]


@torch.no_grad()
def _stay_gathered(engine: Any) -> None:
    """With one shard, a gathered weight is a view of that shard, and sees the optimizer's steps."""
    engine.optimizer.parameter_offload._remove_module_hooks()
    engine.optimizer._partition_all_parameters()  # those that DeepSpeed has gathered may be copies
    parameters = list(engine.module.parameters())
    parameters[0].all_gather_coalesced(parameters).wait()
    engine.optimizer._partition_all_parameters = lambda: None


def restore_masters(model: nn.Module, weights: Tensors, world: World) -> None:
    """DeepSpeed copies its float32 masters from the rounded working weights. Give them their full precision."""
    for name, parameter in _trained(model):
        zero_api.safe_set_local_fp32_param(parameter, _padded_piece(weights, name, parameter, world))


def restore_moments(engine: Any, model: nn.Module, moments: Mapping[str, Tensors], steps: int, world: World) -> None:
    for flat in engine.optimizer.fp32_partitioned_groups_flat:
        state = {moment: torch.zeros_like(flat) for moment in MOMENTS}
        engine.optimizer.optimizer.state[flat] = state | {"step": torch.tensor(float(steps), device=flat.device)}
    for name, parameter in _trained(model):
        for moment, tensors in moments.items():
            zero_api.safe_set_local_optimizer_state(parameter, _padded_piece(tensors, name, parameter, world), moment)


def own_pieces(model: nn.Module, moment: str | None, world: World) -> Iterator[tuple[str, Tensor]]:
    """Of the trained master weights, or of one Adam moment."""
    for name, parameter in _trained(model):
        start, stop = piece(parameter.ds_numel, world.data.rank, world.data.size)
        if moment:
            yield name, zero_api.safe_get_local_optimizer_state(parameter, moment)[: stop - start]
        else:
            yield name, zero_api.safe_get_local_fp32_param(parameter)[: stop - start]


def _trained(model: nn.Module) -> list[tuple[str, Any]]:
    return [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]


def _padded_piece(tensors: Tensors, name: str, parameter: Any, world: World) -> Tensor:
    part = tensors.flat(name, *piece(parameter.ds_numel, world.data.rank, world.data.size))
    return nn.functional.pad(part.float(), (0, parameter.ds_tensor.numel() - len(part)))
