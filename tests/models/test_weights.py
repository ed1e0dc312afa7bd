"""Tensors are found under the names that people save them with, and keep their types."""

import json

import pytest
import torch
from safetensors.torch import save_file

import dsprune
from dsprune.errors import UserError
from dsprune.export import hf, hf_check
from dsprune.models.folder import open_model
from dsprune.stock_check import check_against_stock
from tests import tiny
from tests.every_family import JOB
from tests.models.folders import CPU, edit_json, edit_tensors, our_logits, pruned, read_json, stock_logits, tensors

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"
RENAMES = {
    "only the head": lambda name: HEAD if name == TABLE else name,
    "no prefix": lambda name: name.removeprefix("model."),
    "compiled": lambda name: f"_orig_mod.{name}",
    "blocks compiled": lambda name: name.replace(".mlp.", "._orig_mod.mlp."),
    "wrapped twice": lambda name: f"module.base_model.model.{name}",
}


@pytest.fixture
def folder(tmp_path):
    return tiny.save(tiny.model(), tmp_path / "source")


def mixed(name, tensor):
    return tensor if "embed" in name or name.endswith("2.input_layernorm.weight") else tensor.bfloat16()


def types(folder):
    return {name: tensor.dtype for name, tensor in tensors(folder).items()}


@pytest.mark.parametrize("rename", RENAMES)
def test_tensors_are_found_under_other_names(folder, rename, capsys):
    expected = stock_logits(folder)
    edit_tensors(folder, lambda stored: {RENAMES[rename](name): each for name, each in stored.items()})
    torch.testing.assert_close(our_logits(folder), expected)
    check_against_stock(str(folder), open_model(str(folder)), CPU)
    assert not capsys.readouterr().out


def test_a_head_that_differs_from_its_tied_table_is_untied(folder, tmp_path, capsys):
    edit_tensors(folder, lambda stored: stored | {HEAD: stored[TABLE].flip(0)})
    dsprune.export_model(folder, tmp_path / "out")
    assert "so they are untied" in capsys.readouterr().out
    assert read_json(tmp_path / "out" / "config.json")["tie_word_embeddings"] is False
    torch.testing.assert_close(stock_logits(tmp_path / "out"), stock_logits(folder, tie_word_embeddings=False))


def test_another_tasks_head_is_left_out_with_a_note(folder, capsys):
    edit_tensors(folder, lambda stored: stored | {"v_head.summary.weight": torch.ones(1, 48)})
    torch.testing.assert_close(our_logits(folder), stock_logits(folder))
    assert "v_head.summary.weight" in capsys.readouterr().out


@pytest.mark.parametrize("chosen", ["a", "b"])
def test_the_index_decides_between_copies(folder, chosen, capsys):
    expected, stored, norm = stock_logits(folder), tensors(folder), "model.norm.weight"
    (folder / "model.safetensors").unlink()
    other = {"a": "b", "b": "a"}[chosen]
    save_file({norm: stored[norm]}, folder / f"{chosen}.safetensors")
    save_file(stored | {norm: 2 * stored[norm]}, folder / f"{other}.safetensors")
    places = dict.fromkeys(stored, f"{other}.safetensors") | {norm: f"{chosen}.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    torch.testing.assert_close(our_logits(folder), expected)
    check_against_stock(str(folder), open_model(str(folder)), CPU)
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda stored: stored | {"model.layers.3.input_layernorm.weight": torch.ones(48)}, "holds model.layers.3"),
        (lambda stored: {name: each for name, each in stored.items() if name != TABLE}, f"lacks the tensor {TABLE}"),
        (lambda stored: stored | {TABLE: stored[TABLE].to(torch.int8)}, "is quantized"),
        (lambda stored: {f"{who}.{key}": stored[key].clone() for key in stored for who in "ab"}, "more than one model"),
    ],
)
def test_weights_that_are_not_the_configs_are_refused(folder, change, words):
    edit_tensors(folder, change)
    with pytest.raises(UserError, match=words):
        open_model(str(folder))


@pytest.mark.parametrize("stated", ["float32", "bfloat16"])
def test_each_tensor_keeps_its_type_when_layers_go(folder, stated, tmp_path):
    edit_tensors(folder, lambda stored: {name: mixed(name, each) for name, each in stored.items()})
    edit_json(folder / "config.json", dtype=stated)
    out = pruned(folder, tmp_path / "out", without_layer=0)
    wide = {name for name, dtype in types(out).items() if dtype != torch.bfloat16}
    assert wide == {TABLE, "model.layers.1.input_layernorm.weight"}
    assert torch.equal(tensors(out)[TABLE], tensors(folder)[TABLE])
    assert read_json(out / "config.json")["dtype"] == stated
    assert "exact" in dsprune.export_model(out, tmp_path / "again")["checked"]
    torch.testing.assert_close(tensors(tmp_path / "again"), tensors(out), atol=0, rtol=0)


def test_types_and_spelling_last_through_rounds_training_and_checkpoints(folder, text, tmp_path):
    edit_tensors(folder, lambda stored: {name: mixed(name, each) for name, each in stored.items()})
    edit_json(folder / "config.json", ["rope_parameters", "dtype"], rope_theta=5e5, torch_dtype="bfloat16")
    job = {key: JOB[key] for key in ("own_text", "seq_len", "batch_tokens", "dtype")}
    job |= {"cocurve": {"curvature_tokens": 200, "refit_tokens": 200}, "train": {"validation_tokens": 192}}
    run = tmp_path / "run"
    dsprune.prune(
        folder,
        method="cocurve",
        sparsity=0.2,
        milestones=[0.1],
        shape="uniform",
        tokens=3840,
        data=text,
        out=run,
        **job,
    )
    for result in run / "model", run / "milestones" / "10":
        assert types(result) == types(folder)
        written = read_json(result / "config.json")
        assert written["rope_theta"] == 5e5
        assert written.keys() == read_json(folder / "config.json").keys()


def test_an_export_is_checked_against_the_uncast_source(folder, tmp_path):
    model = open_model(str(folder)).stored_as(torch.bfloat16)
    hf.write(model, tmp_path / "rounded")
    assert "rounded" in hf_check.check(model, tmp_path / "rounded")
    # Large biases that cancel in float32, and not in bfloat16.
    biases = {"model.layers.0.self_attn.o_proj.bias": 1001.9, "model.layers.0.mlp.down_proj.bias": -1002.1}
    edit_tensors(folder, lambda stored: stored | {name: torch.full((48,), size) for name, size in biases.items()})
    model = open_model(str(folder)).stored_as(torch.bfloat16)
    hf.write(model, tmp_path / "spoilt")
    with pytest.raises(UserError, match="Rounding the weights"):
        hf_check.check(model, tmp_path / "spoilt")
