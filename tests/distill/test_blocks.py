"""Each device's attention and compiled graphs against the stock model, all on the CPU."""

from functools import partial

import pytest
import torch

from dsprune.models.folder import open_model
from dsprune.parallel import attention, blocks
from dsprune.units.gating import GatedModel
from dsprune.units.layout import Units
from dsprune.units.slicing import slice_model
from tests import tiny

CPU = torch.device("cpu")


@pytest.mark.parametrize(("device", "packed"), [("cpu", True), ("cuda", True), ("cuda", False)])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_attention_equals_the_stock_kernel(family, device, packed, monkeypatch):
    monkeypatch.setattr(attention, "_LEAST_PART", 6)
    model, ids = tiny.model(family), torch.randint(260, (2, 20))
    positions = torch.stack([torch.arange(20), torch.arange(20) % (11 if packed else 20)])
    model.set_attn_implementation("eager")
    expected = model(ids, position_ids=positions, use_cache=False).logits
    attention.choose_attention(model, torch.device(device), torch.bfloat16, 20)
    assert model.config._attn_implementation.startswith("dsprune_")
    torch.testing.assert_close(model(ids, position_ids=positions, use_cache=False).logits, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(("whole_blocks", "most_graphs"), [(False, 4), (True, 2)], ids=["as a CPU", "as a GPU"])
def test_layers_of_many_shapes_share_a_few_graphs(whole_blocks, most_graphs, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "_SYMBOLIC_BLOCKS", ["cpu"] * whole_blocks)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    dense = open_model(str(tiny.save(tiny.model("mistral", num_hidden_layers=6, sliding_window=None), tmp_path)))
    mask = torch.ones((units := Units(dense.architecture)).count, dtype=torch.bool)
    for number, layer in enumerate(units.split(mask)):
        layer.channels[: 5 * number + 1] = layer.heads[:, : number % 2] = False
    sliced, ids = slice_model(dense, mask), torch.randint(260, (2, 20))
    gates, grads = torch.rand(int(mask.sum())).requires_grad_(), []
    torch._dynamo.reset()
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    for policy in "never", "always":
        model = sliced.load(torch.float32, CPU).requires_grad_()
        attention.choose_attention(model, torch.device("cuda" if whole_blocks else "cpu"), torch.bfloat16, 20)
        blocks.compile_blocks(model.model.layers, sliced.architecture, 1, CPU, policy)
        GatedModel(model, Units(sliced.architecture), layers=False, width=False).set(gates)
        grads.append(torch.autograd.grad(model(ids, labels=ids, use_cache=False).loss, [gates, *model.parameters()]))
    torch.testing.assert_close(*grads)
    assert 0 < torch._dynamo.utils.counters["stats"]["unique_graphs"] - before <= most_graphs
