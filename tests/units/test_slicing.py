import json
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from dsprune.export.hf import export_hf
from dsprune.models.folder import open_model
from dsprune.units.gating import GatedModel
from dsprune.units.layout import Units
from dsprune.units.slicing import slice_model
from tests import launch, tiny
from tests.units.masks import random_mask

CPU = torch.device("cpu")
IDS = torch.randint(4, 260, (2, 19), generator=torch.Generator().manual_seed(0))
EMPTY = [
    (),
    [(0, "attention"), (2, "ffn")],
    [(1, "attention"), (1, "ffn")],
    [(layer, "attention") for layer in range(3)],
    [(layer, "ffn") for layer in range(3)],
]


@pytest.fixture(scope="module", params=["llama", "mistral", "qwen2"])
def folder(request, tmp_path_factory):
    return tiny.save(tiny.model(request.param), tmp_path_factory.mktemp(request.param))


def masked_by_hand(folder, units, gates):
    """Stock transformers with the gates multiplied into the output columns."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    for layer, own in zip(model.model.layers, units.split(gates), strict=True):
        heads = (own.groups[:, None] * own.heads).flatten()
        layer.self_attn.o_proj.weight.data *= heads.repeat_interleave(layer.self_attn.head_dim)
        layer.mlp.down_proj.weight.data *= own.channels
    return model


def gated(source, gates):
    model = source.load(torch.float32, CPU)
    GatedModel(model, Units(source.architecture)).set(gates)
    return model


@pytest.mark.parametrize(("seed", "empty"), list(enumerate(EMPTY)))
@torch.no_grad()
def test_sliced_equals_masked_with_and_without_the_cache(folder, seed, empty, tmp_path):
    source = open_model(str(folder))
    units = Units(source.architecture)
    mask, gates = (
        random_mask(units, seed, empty),
        torch.rand(units.count, generator=torch.Generator().manual_seed(seed)),
    )
    units.layers(gates)[:] = units.width(gates)[:] = 1
    reference = masked_by_hand(folder, units, mask * gates)
    export_hf(slice_model(source, mask, gates), tmp_path / "sliced")
    sliced = AutoModelForCausalLM.from_pretrained(tmp_path / "sliced", trust_remote_code=True)

    expected = reference(IDS, use_cache=False).logits
    torch.testing.assert_close(gated(source, mask * gates)(IDS).logits, expected, atol=2e-5, rtol=0)
    torch.testing.assert_close(sliced(IDS, use_cache=False).logits, expected, atol=2e-5, rtol=0)
    padding = torch.ones_like(IDS)
    padding[0, :3] = 0
    for options in {}, {"num_beams": 2}, {"cache_implementation": "static"}:
        options |= {"min_new_tokens": 9, "max_new_tokens": 9, "output_logits": True, "return_dict_in_generate": True}
        ours, theirs = (model.generate(IDS, attention_mask=padding, **options) for model in (sliced, reference))
        assert torch.equal(ours.sequences, theirs.sequences)
        torch.testing.assert_close(torch.stack(ours.logits), torch.stack(theirs.logits), atol=5e-5, rtol=0)
    matrices = [p.numel() for name, p in sliced.named_parameters() if p.ndim == 2 and ".layers." in name]
    assert sum(matrices) == units.kept_cost(mask)


@torch.no_grad()
def test_a_narrower_model_equals_the_stock_one_with_silenced_channels(folder):
    """With zeros in the other channels, a stock norm differs from the narrow one only by a constant."""
    source = open_model(str(folder))
    units = Units(source.architecture)
    mask = torch.ones(units.count, dtype=torch.bool)
    kept = units.width(mask)
    kept[torch.randperm(48, generator=torch.Generator().manual_seed(0))[:16]] = False
    reference = AutoModelForCausalLM.from_pretrained(folder)
    reference.model.embed_tokens.weight *= kept
    for name, module in reference.named_modules():
        if name.endswith("norm"):
            module.weight *= (32 / 48) ** 0.5
            module.variance_epsilon *= 32 / 48
        if name.endswith(("o_proj", "down_proj")):
            module.register_forward_hook(lambda _module, _inputs, output: output * kept)
    narrow = slice_model(source, mask).load(torch.float32, CPU)
    torch.testing.assert_close(narrow(IDS).logits, reference(IDS).logits, atol=2e-5, rtol=0)


@torch.no_grad()
def test_a_sliced_model_can_be_sliced_again_without_running_its_code(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("dsprune.export.hf.FILE_BYTES", 30_000)
    source = open_model(str(folder))
    units = Units(source.architecture)
    first = random_mask(units, 1, EMPTY[1])
    export_hf(slice_model(source, first), tmp_path / "once")
    assert (tmp_path / "once" / "model.safetensors.index.json").exists()
    (tmp_path / "once" / "modeling_sliced.py").write_text("raise SystemExit('the folder ran')")
    once = open_model(str(tmp_path / "once"))
    second = random_mask(Units(once.architecture), 2)
    both = torch.zeros(units.count)
    both[torch.arange(units.count)[first][second]] = 1
    twice = slice_model(once, second).load(torch.float32, CPU)
    torch.testing.assert_close(twice(IDS).logits, masked_by_hand(folder, units, both)(IDS).logits, atol=2e-5, rtol=0)


def test_the_stock_class_refuses_a_folder_that_only_lacks_sublayers(folder, tmp_path):
    source = open_model(str(folder))
    units = Units(source.architecture)
    mask = torch.ones(units.count, dtype=torch.bool)
    units.split(mask)[1].channels[:] = False
    export_hf(slice_model(source, mask), tmp_path / "sliced")
    with pytest.raises(RuntimeError):
        AutoModelForCausalLM.from_pretrained(tmp_path / "sliced")


def test_unequal_groups_are_refused(folder):
    units = Units(open_model(str(folder)).architecture)
    mask = torch.ones(units.count, dtype=torch.bool)
    units.split(mask)[1].heads[0, 0] = False
    with pytest.raises(ValueError, match="layer 1"):
        units.sliced(mask)


def test_the_export_generates_where_dsprune_cannot_be_imported(trained, tmp_path):
    source = open_model(str(trained))
    units = Units(source.architecture)
    mask = random_mask(units, 3, EMPTY[1])
    export_hf(slice_model(source, mask), tmp_path / "sliced")
    script = """
import sys
sys.modules["dsprune"] = sys.modules["deepspeed"] = None
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer
prompt = AutoTokenizer.from_pretrained("sliced")("Ada sees", return_tensors="pt")
AutoModel.from_pretrained("sliced", trust_remote_code=True)(**prompt)
model = AutoModelForCausalLM.from_pretrained("sliced", trust_remote_code=True)
print(model.generate(**prompt, max_new_tokens=12).tolist())
"""
    printed = json.loads(launch.run(sys.executable, "-c", script, cwd=tmp_path).stdout.splitlines()[-1])
    prompt = tiny.tokenizer()("Ada sees", return_tensors="pt")
    assert printed == masked_by_hand(trained, units, mask.float()).generate(**prompt, max_new_tokens=12).tolist()
