"""What must hold for every family, on small models with biases, awkward sizes and padded vocabularies."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from dsprune.errors import UserError
from dsprune.export import reference
from dsprune.export.hf import export_hf
from dsprune.models.families import FAMILIES
from dsprune.models.folder import open_model
from dsprune.models.tokenizer import open_tokenizer
from dsprune.units.gating import GatedModel, gate_inputs
from dsprune.units.goal import Goal
from dsprune.units.layout import Units
from dsprune.units.padding import pad_model, stock_layer, unpad_model
from dsprune.units.selector import select
from dsprune.units.slicing import slice_model
from tests import tiny, tiny_vision
from tests.every_family import save_any
from tests.units.masks import random_mask

CUTS = {
    "heads and channels": {},
    "empty sublayers": {"empty": [(0, "attention"), (2, "ffn")]},
    "a layer and width": {"without_layers": [1], "hidden_size": 40},
    "everything": {"empty": [(1, "ffn"), (2, "attention")], "without_layers": [0], "hidden_size": 24},
}


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    return save_any(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def inputs(folder):
    if not (folder / "preprocessor_config.json").exists():
        return {"input_ids": torch.randint(4, 260, (2, 19), generator=torch.Generator().manual_seed(0))}
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]}]
    return tiny_vision.stock_inputs(folder, messages, [tiny_vision.drawing(0)[0]], prompt=True)


def load(folder, trust=False):
    is_vision = "vision_config" in json.loads((folder / "config.json").read_text())
    auto = transformers.AutoModelForImageTextToText if is_vision else transformers.AutoModelForCausalLM
    model, found = auto.from_pretrained(
        folder, trust_remote_code=trust, attn_implementation="eager", output_loading_info=True
    )
    assert not any(found.values())
    return model


def masked(folder, gates):
    """The stock model, under gates."""
    model, units = load(folder), Units(open_model(str(folder)).architecture)
    GatedModel(model, units).set(gates.float())
    vision = units.architecture.family.vision
    for layer, own in enumerate(units.vision(gates)):
        gate_inputs(model.get_submodule(f"{vision.layers}.{layer}.{vision.output}")).gate = own
    return model


def assert_alike(ours, theirs, inputs):
    torch.testing.assert_close(ours(**inputs).logits, theirs(**inputs).logits, atol=5e-5, rtol=0)
    options = {"min_new_tokens": 8, "max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (model.generate(**inputs, **options) for model in (ours, theirs))
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(torch.stack(ours.logits), torch.stack(theirs.logits), atol=1e-4, rtol=0)


@torch.no_grad()
def test_gates_at_one_are_the_stock_model(folder, inputs):
    assert_alike(masked(folder, torch.ones(Units(open_model(str(folder)).architecture).count)), load(folder), inputs)


@pytest.mark.parametrize(("seed", "cut"), list(enumerate(CUTS)))
@torch.no_grad()
def test_sliced_equals_masked_and_the_export_generates_the_same(folder, inputs, seed, cut, tmp_path):
    source = open_model(str(folder))
    units = Units(source.architecture)
    mask, gates = random_mask(units, seed, **CUTS[cut]), torch.rand(units.count, generator=torch.manual_seed(seed))
    units.layers(gates)[:] = units.width(gates)[:] = 1
    export_hf(slice_model(source, mask, gates), tmp_path / "sliced")
    exported = load(tmp_path / "sliced", trust=True)
    assert_alike(exported, masked(folder, mask * gates), inputs)
    again = open_model(str(tmp_path / "sliced"))
    assert again.architecture.parameters == exported.num_parameters()
    assert again.architecture.block_parameters == pytest.approx(units.kept_cost(mask).item())
    torch.testing.assert_close(dict(again.weights), dict(slice_model(source, mask, gates).weights))


@pytest.mark.parametrize(("layers", "hidden_size", "sparsity"), [(3, 48, 0.4), (2, 32, 0.75)])
@torch.no_grad()
def test_a_uniform_export_needs_no_remote_code(folder, inputs, layers, hidden_size, sparsity, tmp_path):
    source = open_model(str(folder))
    origin = source.architecture
    goal = Goal(origin, sparsity, 1, layers, hidden_size, uniform=True, vision=bool(origin.vision_ffn))
    units = goal.units(origin)
    mask = select(units, (units.cost + 1) * torch.rand(units.count, generator=torch.manual_seed(0)), goal)
    assert units.sparsity(mask).item() == pytest.approx(sparsity, abs=0.005)
    export_hf(slice_model(source, mask), tmp_path / "uniform")
    assert not list((tmp_path / "uniform").glob("*.py"))
    assert not {"auto_map", "layer_shapes"} & json.loads((tmp_path / "uniform" / "config.json").read_text()).keys()
    assert_alike(load(tmp_path / "uniform"), masked(folder, mask), inputs)


@torch.no_grad()
def test_padding_to_a_stock_config_changes_nothing_and_can_be_undone(folder, inputs, tmp_path):
    source = open_model(str(folder))
    mask = random_mask(Units(source.architecture), 5, **CUTS["empty sublayers"])
    sliced = slice_model(source, mask)
    own = sliced.architecture
    tower = [max(own.vision_ffn, default=0)] * len(own.vision_ffn)
    export_hf(pad_model(sliced, [stock_layer(own)] * len(own.layers), tower), tmp_path / "padded")
    assert not list((tmp_path / "padded").glob("*.py"))
    assert_alike(stock := load(tmp_path / "padded"), masked(folder, mask), inputs)
    back = unpad_model(open_model(str(tmp_path / "padded")), own)
    torch.testing.assert_close(dict(back.weights), dict(sliced.weights), atol=0, rtol=0)
    ids = torch.arange(10, 29)[None]
    torch.testing.assert_close(reference.logits(sliced, ids), stock(input_ids=ids).logits, atol=5e-5, rtol=0)


def test_gpt2_is_read_as_it_was_first_published(tmp_path):
    folder = tiny.save(tiny.model("gpt2"), tmp_path)
    expected = {name: tensor.clone() for name, tensor in open_model(str(folder)).weights.items()}
    old = {
        name.removeprefix("transformer."): each.clone()
        for name, each in load_file(folder / "model.safetensors").items()
    }
    save_file(old | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}, folder / "model.safetensors")
    torch.testing.assert_close(dict(open_model(str(folder)).weights), expected)


def test_an_added_token_with_no_embedding_is_plain_text(tmp_path):
    words = tiny.tokenizer()
    words.add_special_tokens({"additional_special_tokens": ["<image_soft_token>"]})
    opened = open_tokenizer(str(tiny.save(tiny.model("gemma3_text", vocab_size=260), tmp_path, words)))
    assert max(opened.get_vocab().values()) == 259
    assert opened.encode("<s><image_soft_token>") == tiny.tokenizer().encode("<s><image_soft_token>")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"model_type": "mixtral"}, "'mixtral' model. Supported: llama, .*gpt2, qwen2_5_vl"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "sets add_cross_attention"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "Only causal"),
    ],
)
def test_other_models_are_refused_by_name(fields, words, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(UserError, match=words):
        open_model(str(tmp_path))
