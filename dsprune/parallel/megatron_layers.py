"""Putting megatron-core's parallel layers into a stock transformers model.

A sublayer's norm hands its output to the team, the input projections are column-parallel, and the row-parallel output
projection adds the ranks' results up: one collective each way, however many input projections there are. With sequence
parallelism the residual stream between the sublayers is a rank's run of the flattened tokens.
"""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dsprune.models.families import Family, Space
from dsprune.models.modeling_sliced import set_head_counts
from dsprune.parallel.split import Split
from dsprune.parallel.team import Team

with warnings.catch_warnings(action="ignore"):  # about Transformer Engine and Apex, which these layers do not use
    from megatron.core import ModelParallelConfig, tensor_parallel


class ColumnLinear(tensor_parallel.ColumnParallelLinear):
    __repr__ = nn.Module.__repr__  # megatron's divides by the rank's width, which may be zero

    def forward(self, hidden: Tensor) -> Tensor:
        return super().forward(hidden)[0]


class RowLinear(tensor_parallel.RowParallelLinear):
    __repr__ = nn.Module.__repr__

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features.flatten(0, -2) if self.sequence_parallel else features)[0]


class NoHeads(nn.Module):
    """Attention on a rank that has none of the layer's heads, and still takes part in its collectives."""

    def __init__(self, attention: Any, inputs: list[str], norms: list[str], output: str) -> None:
        super().__init__()
        self._inputs, self._norms, self._output, self._head_dim = inputs, norms, output, attention.head_dim
        for name, child in attention.named_children():
            self.add_module(name, child)

    def forward(self, hidden_states: Tensor, **_: Any) -> tuple[Tensor, None]:
        features = torch.cat([self.get_submodule(name)(hidden_states) for name in self._inputs], dim=-1)
        for name in self._norms:  # which need a gradient here too, if only of zeros
            features = self.get_submodule(name)(features.unflatten(-1, (0, self._head_dim))).flatten(-2)
        return self.get_submodule(self._output)(features), None


def parallelize(model: Any, split: Split, team: Team, seq_len: int | None) -> None:
    """Change a model on the meta device. `seq_len` turns sequence parallelism on."""
    family = split.architecture.family
    blocks = model.get_submodule(family.layers)
    enter = partial(_enter_team, team=team, seq_len=seq_len)
    with torch.device("meta"):
        _split_vocabulary(model, split, team)
        for index, block in enumerate(blocks):
            for path, space in family.outputs.items():
                if split.layers[index][space][-1]:
                    columns = {each: split.columns(index, each, team.rank) for each in Space}
                    _split_sublayer(block, path, family, columns, space, team, bool(seq_len))
                    block.get_submodule(family.norms[space]).register_forward_hook(enter)
    model.get_submodule(family.final_norm).register_forward_hook(enter)
    if seq_len:
        blocks[0].register_forward_pre_hook(partial(_take_own_tokens, team=team))
        if not torch.cuda.is_available():
            torch.cuda.current_device = lambda: "cpu"  # type: ignore[assignment,return-value]  # megatron allocates there


def _split_sublayer(
    block: Any, output: str, family: Family, columns: dict[Space, slice], space: Space, team: Team, by_tokens: bool
) -> None:
    def declared(space: Space) -> int:
        """Megatron divides this by the team's size, so each rank can have another."""
        return (columns[space].stop - columns[space].start) * team.size

    inner, _, output_name = output.partition(".")
    for path in family.readers(space):
        old = block.get_submodule(path)
        options = _options(team) | {"bias": old.bias is not None, "disable_grad_reduce": True}
        block.set_submodule(path, ColumnLinear(old.in_features, declared(family.inputs[path]), **options))
    old = block.get_submodule(output)
    options = _options(team, by_tokens) | {"bias": old.bias is not None, "input_is_parallel": True}
    block.set_submodule(output, RowLinear(declared(space), old.out_features, skip_bias_add=False, **options))
    if space is Space.QUERY:
        attention = block.get_submodule(inner)
        if declared(space):
            set_head_counts(
                attention, *(declared(each) // team.size // attention.head_dim for each in (space, Space.KV))
            )
        else:
            inputs, norms = (
                [path.partition(".")[2] for path in paths] for paths in (family.readers(space), family.head_norms)
            )
            block.set_submodule(inner, NoHeads(attention, inputs, norms, output_name))


def _split_vocabulary(model: Any, split: Split, team: Team) -> None:
    rows, head = split.vocabulary.span(team.rank), model.get_output_embeddings()
    tied = head.weight is model.get_input_embeddings().weight
    table = tensor_parallel.VocabParallelEmbedding(
        (rows.stop - rows.start) * team.size, split.architecture.hidden_size, **_options(team)
    )
    table.vocab_start_index, table.vocab_end_index = rows.start, rows.stop
    if split.architecture.family.scaled_embeddings:
        table.register_forward_hook(partial(_scale_embeddings, scale=split.architecture.hidden_size**0.5))
    if (padding := model.get_input_embeddings().padding_idx) is not None:
        table.register_forward_hook(partial(_hold_padding_row, padding=padding))
    model.set_input_embeddings(table)
    head.weight = table.weight if tied else nn.Parameter(torch.empty_like(table.weight))  # read by the fused loss


def _options(team: Team, sequence_parallel: bool = False) -> dict[str, Any]:
    config = ModelParallelConfig(
        tensor_model_parallel_size=team.size,
        sequence_parallel=sequence_parallel,
        use_cpu_initialization=True,
        perform_initialization=False,
    )
    return {"config": config, "init_method": None, "tp_group": team.group}


def _scale_embeddings(_table: nn.Module, _inputs: Any, embedded: Tensor, scale: float) -> Tensor:
    return embedded * torch.tensor(scale).to(embedded.dtype)  # rounded first, as the stock table's is


def _hold_padding_row(_table: nn.Module, inputs: tuple[Tensor], embedded: Tensor, padding: int) -> Tensor:
    """The stock table gives it no gradient. Where the row is zeros, the norms would send a huge one."""
    return embedded.where(inputs[0][..., None] != padding, embedded.detach())


def _enter_team(_norm: nn.Module, _inputs: Any, hidden: Tensor, team: Team, seq_len: int | None) -> Tensor:
    if seq_len:
        return tensor_parallel.gather_from_sequence_parallel_region(hidden, group=team.group).unflatten(
            0, (-1, seq_len)
        )
    return tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group=team.group)


def _take_own_tokens(_block: nn.Module, inputs: tuple[Any, ...], team: Team) -> tuple[Any, ...]:
    hidden, *others = inputs
    return tensor_parallel.scatter_to_sequence_parallel_region(hidden.flatten(0, 1), group=team.group), *others
