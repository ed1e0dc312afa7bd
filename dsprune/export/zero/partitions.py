"""Putting ZeRO's flat partitions together again, as lazy float32 tensors under the names that the training gave them.

Stages 1 and 2 lay a group's parameters end to end and cut that among the ranks. Stage 3 cuts each parameter among the
ranks, and a rank lays its pieces end to end.
"""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsprune.console import say
from dsprune.errors import UserError, blaming
from dsprune.export.pickles import StoredTensor, load_saved
from dsprune.export.stitching import Run, stitched
from dsprune.export.zero.files import of_every_rank, rank_files, split_model
from dsprune.export.zero.steps import check_one_step, mixed_steps
from dsprune.models.weights import Tensors

_UNPARTITIONED = "mp_rank_00_model_states.pt"  # below stage 3
_SAMPLE = 256  # elements of each parameter in each rank's file, to compare with the working weights


class Parameter(NamedTuple):
    shape: torch.Size
    runs: list[Run]  # of its elements


def read_parameters(tag: Path) -> tuple[Tensors, dict[str, str]]:
    """And for each tied name, the one under which its tensor is found."""
    stage3 = rank_files(tag, "model")
    if stage3 and (tag / _UNPARTITIONED).exists():
        raise UserError(f"{tag} has the files of two runs: {_UNPARTITIONED}, and those of ZeRO stage 3.")
    path = stage3[min(stage3)] if stage3 else tag / _UNPARTITIONED
    with blaming(f"{path} is not the model state of a DeepSpeed checkpoint"):
        state = load_saved(path)
        _check_is_whole(state, path)
        if stage3:
            found = _frozen_in_pieces(tag, state) | _stage3_masters(tag, state)
        else:
            found = _working_weights(state) | _masters(tag, state)
        ties = dict(state.get("shared_params") or {})
    # A tied name's own entry is the rounded working copy.
    found = {name: parameter for name, parameter in found.items() if ties.get(name) not in found}

    def rows(name: str, start: int, stop: int) -> Tensor:
        shape, runs = found[name]
        width = shape[1:].numel()
        return stitched(runs, start * width, stop * width).view(stop - start, *shape[1:])

    return Tensors({name: parameter.shape for name, parameter in found.items()}, rows), ties


def _check_is_whole(state: Mapping[str, Any], path: Path) -> None:
    if state.get("ds_autoep_layers") or state.get("autoep_layers") or state.get("num_experts"):
        raise split_model(path, "a mixture of experts")
    if state["module"] is None:
        raise split_model(path, "pipeline parallelism")
    if state.get("checkpoint_parallel_dimensions", {}).get("tp_degree", state.get("mp_world_size", 1)) > 1:
        raise split_model(path, "model parallelism")


def _working_weights(state: Mapping[str, Any]) -> dict[str, Parameter]:
    """Below stage 3 every weight is here, in the training's type. The frozen ones are nowhere else."""
    return {
        name: Parameter(torch.Size(tensor.shape), [_run(tensor)])
        for name, tensor in state["module"].items()
        if isinstance(tensor, StoredTensor) and name not in state.get("buffer_names", ())
    }


def _masters(tag: Path, state: Mapping[str, Any]) -> dict[str, Parameter]:
    if not rank_files(tag, "optim"):
        say(f"{tag} has no ZeRO optimizer files, so its weights are read in the precision that they were trained in.")
        return {}
    optimizers, found = _optimizers(tag, "single_partition_of_fp32_groups"), {}
    gaps = next(iter(optimizers.values())).get("param_alignment_paddings")
    for group, shapes in enumerate(state["param_shapes"]):
        flat = [_run(optimizer["single_partition_of_fp32_groups"][group]) for optimizer in optimizers.values()]
        start, end, starts = 0, 0, {}
        for at, (name, shape) in enumerate(shapes.items()):
            starts[name], end = start, start + math.prod(shape)
            found[name] = Parameter(torch.Size(shape), [Run(partial(stitched, flat), start, end - start)])
            start = end + (gaps[group][at] if gaps else 0)
        # The end may be padded, so that each rank has an even number.
        if not end <= (held := _length(flat)) < start + 2 * len(optimizers):
            raise _wrong_size(tag, held, end)
        _check_against_working(dict(zip(optimizers, flat, strict=True)), starts, state["module"], tag / _UNPARTITIONED)
    return found


def _check_against_working(
    partitions: Mapping[Path, Run], starts: Mapping[str, int], module: Mapping[str, Any], module_path: Path
) -> None:
    """At any one step, the working weights are the masters rounded. `starts` are places in the group's flat tensor."""
    offset = 0
    for path, partition in partitions.items():
        for name, start in starts.items():
            if not isinstance(working := module.get(name), StoredTensor):
                continue
            first, last = max(start, offset), min(start + working.numel, offset + partition.length)
            if first < last:
                stop = min(first + _SAMPLE, last)
                master = partition.read(first - offset, stop - offset).to(working.dtype).float()
                if not torch.allclose(master, _run(working).read(first - start, stop - start), 0, 0, equal_nan=True):
                    raise mixed_steps(path, module_path, f"they hold different values for {name}")
        offset += partition.length


def _stage3_masters(tag: Path, state: Mapping[str, Any]) -> dict[str, Parameter]:
    if not state["param_shapes"]:  # an engine with no optimizer
        return {}
    optimizers = _optimizers(tag, "fp32_flat_groups").values()
    flats = [list(map(_run, optimizer["fp32_flat_groups"])) for optimizer in optimizers]
    readers, found, start = [partial(stitched, flat) for flat in flats], {}, 0
    for shapes in state["param_shapes"]:
        for name, shape in shapes.items():
            piece = -(-math.prod(shape) // len(flats))
            found[name] = Parameter(torch.Size(shape), [Run(read, start, piece) for read in readers])
            start += piece
    if wrong := [flat for flat in flats if _length(flat) != start]:
        raise _wrong_size(tag, _length(wrong[0]) * len(flats), start * len(flats))
    return found


def _frozen_in_pieces(tag: Path, state: Mapping[str, Any]) -> dict[str, Parameter]:
    states = {path: load_saved(path) for path in of_every_rank(tag, "model", state["dp_world_size"])}
    check_one_step(states)
    found = {name: Parameter(torch.Size(shape), []) for name, shape in (state.get("frozen_param_shapes") or {}).items()}
    for path in states if found else ():
        with blaming(f"{path} lacks a part of the frozen parameter"):
            pieces = states[path]["frozen_param_fragments"]
            for name, parameter in found.items():
                if not isinstance(pieces[name], StoredTensor):
                    raise UserError(f"{path}: {name} is quantized, or otherwise not a plain floating-point tensor.")
                if pieces[name].numel < parameter.shape.numel() / len(states):
                    raise KeyError(name)
                parameter.runs.append(_run(pieces[name]))
    return found


def _optimizers(tag: Path, masters: str) -> dict[Path, dict[str, Any]]:
    """Each rank's state. Its tensors, Adam's moments among them, stay on disk."""

    def load(path: Path) -> tuple[dict[str, Any], int]:
        with blaming(f"{path} is not the optimizer state of a ZeRO checkpoint"):
            optimizer = load_saved(path)["optimizer_state_dict"]
            if not all(isinstance(flat, StoredTensor) for flat in optimizer.get(masters) or [None]):
                raise UserError(f"{path} has no master weights of this ZeRO stage. Were they offloaded to NVMe?")
            counts = optimizer["partition_count"]
            return optimizer, max(counts) if isinstance(counts, list) else counts

    if not (present := rank_files(tag, "optim")):
        raise UserError(f"{tag} has no *_optim_states.pt, and under ZeRO stage 3 the weights are in those files.")
    first = present[min(present)]
    ranks, optimizers = load(first)[1], {}
    for path in of_every_rank(tag, "optim", ranks):
        optimizer, stated = load(path)
        if stated != ranks:
            raise UserError(f"{path} is from a run on {stated} ranks, and {first.name} from one on {ranks}.")
        optimizers[path] = optimizer
    check_one_step(optimizers)
    return optimizers


def _run(tensor: StoredTensor) -> Run:
    """Of its elements in order."""
    if tensor.numel and tensor.strides != torch.empty(tensor.shape, device="meta").stride():
        return Run(lambda start, stop: tensor.read().flatten()[start:stop].float(), 0, tensor.numel)
    flat = tensor._replace(shape=(tensor.numel,), strides=(1,))
    return Run(lambda start, stop: flat.narrow(0, start, stop).read().float(), 0, tensor.numel)


def _length(runs: Iterable[Run]) -> int:
    return sum(run.length for run in runs)


def _wrong_size(tag: Path, held: int, needed: int) -> UserError:
    return UserError(
        f"The optimizer files in {tag} hold {held:,} master weights where its model states list {needed:,}. "
        "They are from different runs, or the weights were offloaded to NVMe."
    )
