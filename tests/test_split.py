"""Dividing tensors over ranks, storing the pieces, and reading any rows back."""

import itertools
import random

import pytest
import torch
from safetensors.torch import load_file

from dsprune.distill.pieces import Pieces
from dsprune.models.architecture import Architecture, LayerShape
from dsprune.models.families import Space
from dsprune.models.weights import Tensors, write_files
from dsprune.parallel.split import Split, piece
from tests import tiny

SHAPES = [LayerShape(3, 6, 85), LayerShape(1, 2, 1), LayerShape(0, 0, 7), LayerShape(2, 2, 0)]


@pytest.fixture(scope="module")
def stock():
    return Architecture(tiny.model(num_hidden_layers=4, num_key_value_heads=3).config)


@pytest.mark.parametrize(("data_ranks", "tp"), [(1, 1), (3, 1), (1, 2), (2, 3), (11, 4)])
def test_any_rows_come_back_from_any_layout(stock, tmp_path, data_ranks, tp):
    architecture, rng = stock.with_layers(SHAPES), random.Random(0)
    whole = {name: torch.randn(shape) for name, shape in architecture.shapes.items()}
    split = Split(architecture, tp, vocabulary=260)
    pieces = Pieces(data_ranks, tp, split.divisions)
    for data_rank, tensor_rank in itertools.product(range(data_ranks), range(tp)):
        share = split.share(Tensors.held(whole), tensor_rank)
        parts = [(name, share.flat(name, *piece(share[name].numel(), data_rank, data_ranks))) for name in share]
        dtypes = dict.fromkeys(whole, torch.float32)
        pieces.write(tmp_path / "weights", data_rank * tp + tensor_rank, share.shapes, dtypes, parts)
    stored = sum(tensor.numel() for path in tmp_path.iterdir() for tensor in load_file(path).values())
    assert stored == architecture.parameters
    read = pieces.read(tmp_path / "weights", architecture.shapes)
    for name, tensor in whole.items():
        assert torch.equal(read[name], tensor)
        start, stop = sorted(rng.choices(range(len(tensor) + 1), k=2))
        assert torch.equal(read.rows(name, start, stop), tensor[start:stop])


@pytest.mark.parametrize("tp", [2, 3, 8])
def test_ranks_stay_balanced_after_any_slicing(tp):
    rng, stock = random.Random(tp), Architecture(tiny.model(num_hidden_layers=30, num_key_value_heads=3).config)
    groups = [rng.randint(0, 3) for _ in range(30)]
    split = Split(stock.with_layers([LayerShape(n, n * rng.randint(1, 2), rng.randint(0, 88)) for n in groups]), tp)
    loads = [
        sum(shape.numel() for name, shape in split.shapes(rank).items() if "proj.weight" in name) for rank in range(tp)
    ]
    assert max(loads) - min(loads) <= stock.matrix_parameters(LayerShape(1, 2, 0))
    for layer in split.layers:
        for space, unit in (Space.FFN, 1), (Space.KV, stock.head_dim):
            sizes = [stop - start for start, stop in itertools.pairwise(layer[space])]
            assert max(sizes) - min(sizes) <= unit


def test_streamed_files_are_safetensors_whatever_the_order(tmp_path):
    tensors = {"odd": torch.randn(3).bfloat16(), "wide": torch.randn(5, 4), "none": torch.empty(0, 2)}
    contents = {tmp_path / "file": {name: tensor.to("meta") for name, tensor in tensors.items()}}
    write_files(contents, [("wide", tensors["wide"][:2]), ("odd", tensors["odd"]), ("wide", tensors["wide"][2:])])
    torch.testing.assert_close(load_file(tmp_path / "file"), tensors, atol=0, rtol=0)
    with pytest.raises(ValueError, match="odd did not arrive"):
        write_files(contents, [("wide", tensors["wide"])])
