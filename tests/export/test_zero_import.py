import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from dsprune.errors import UserError
from dsprune.export import zero
from dsprune.export.hf import export_hf
from dsprune.export.pickles import StoredTensor, load_saved
from tests import ranks, tiny
from tests.export.zero_ranks import Training, train_each

SMALL = {"sub_group_size": 9000, "stage3_prefetch_bucket_size": 10**4, "stage3_param_persistence_threshold": 50}
TRAININGS = {
    "1": Training(1, frozen="layers.1.mlp", goes_on=True),
    "1-bf16": Training(1, "bf16", "gpt2", config={"data_types": {"grad_accum_dtype": "fp32"}}),  # another optimizer
    "2-bf16": Training(
        2, "bf16", frozen="layers.0", zero={"parameter_alignment": True}, sizes={"intermediate_size": 85}, goes_on=True
    ),
    "round-robin": Training(2, "bf16", zero={"round_robin_gradients": True}),
    "2": Training(2, family="qwen3", wrapped=True),
    "2-fp16": Training(2, "fp16", frozen="norm"),
    "3": Training(3, family="phi3", frozen="embed_tokens", zero=SMALL),
    "3-bf16": Training(3, "bf16", frozen="mlp.up_proj", wrapped=True, zero=SMALL, goes_on=True),
    "3-fp16": Training(3, "fp16", frozen="norm", zero=SMALL),
    "0": Training(0),
    "adapter": Training(2, adapter=True),
}
RANKS = 3  # which does not divide the biases
TAG = "global_step1"
OPTIMIZER, MODEL = (f"zero_pp_rank_1_mp_rank_00_{kind}_states.pt" for kind in ("optim", "model"))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("zero")
    ranks.run(RANKS, root / "log", train_each, root, TRAININGS)
    return root


def copy(root, name, tmp_path):
    return shutil.copytree(root / name, tmp_path / "a" / "checkpoint")


def assert_gathered(model, root, name):
    found, expected = model.stock_weights, load_file(root / f"{name}.safetensors")
    assert set(found) == set(expected)
    for key, tensor in expected.items():
        assert torch.equal(torch.cat([part for _, part in found.in_runs([key])]), tensor), key


@pytest.mark.parametrize("name", [name for name in TRAININGS if name not in ("adapter", "round-robin")])
def test_the_weights_are_those_that_the_engine_gathers(root, monkeypatch, name):
    if name.endswith("fp16") and not (root / name).exists():
        pytest.skip("DeepSpeed does not train in fp16 on this processor")
    monkeypatch.setattr("dsprune.models.weights.RUN_ELEMENTS", 1000)
    assert zero.holds(root / name)
    model = zero.read(root / name, None)
    assert_gathered(model, root, name)
    trained = model.weights[list(model.weights)[-4]]
    assert not torch.equal(trained, trained.half().float())  # the masters, and not the working weights
    assert not (root / "touched").exists()


def test_parameters_that_the_optimizer_has_shuffled_or_spaced_out_are_found(root):
    spaced = load_saved(root / "2-bf16" / TAG / f"bf16_{OPTIMIZER}")["optimizer_state_dict"]
    assert any(map(any, spaced["param_alignment_paddings"]))
    # With round_robin_gradients, DeepSpeed's safe_get_full_fp32_param returns other parameters' values.
    found = zero.read(root / "round-robin", None).weights
    for key, tensor in load_file(root / "round-robin-working.safetensors").items():
        assert torch.equal(found[key].bfloat16(), tensor), key


def test_the_import_loads_in_transformers(root, tmp_path):
    export_hf(zero.read(root / "3-bf16", None), tmp_path / "hf")
    (tmp_path / "hf" / "latest").write_text(TAG)
    assert not zero.holds(tmp_path / "hf")
    loaded = dict(AutoModelForCausalLM.from_pretrained(tmp_path / "hf").named_parameters())
    torch.testing.assert_close(loaded, load_file(root / "3-bf16.safetensors"), atol=0, rtol=0)
    assert not torch.equal(loaded["model.norm.weight"], tiny.model().model.norm.weight.bfloat16().float())
    assert AutoTokenizer.from_pretrained(tmp_path / "hf").eos_token == "</s>"


@pytest.mark.parametrize("name", ["2-bf16", "3"])
def test_only_the_weights_that_are_asked_for_are_read(root, monkeypatch, name):
    read, counts = StoredTensor.read, []
    monkeypatch.setattr(StoredTensor, "read", lambda tensor: counts.append(tensor.numel) or read(tensor))
    model = zero.read(root / name, None)
    assert max(counts) <= 256  # samples, which tell types and steps
    counts.clear()
    assert sum(tensor.numel() for tensor in model.weights.values()) == sum(counts)


def test_the_step_and_the_config_are_found(root, tmp_path):
    folder = copy(root, "2-bf16", tmp_path)
    assert_gathered(zero.read(folder / TAG, None), root, "2-bf16")
    (folder / "latest").write_bytes(f"\ufeff{TAG}\r\n".encode())
    shutil.copytree(root / "1" / TAG, folder / "global_step2")
    assert_gathered(zero.read(folder, None), root, "2-bf16")
    (folder / "latest").write_text("global_step3")
    with pytest.raises(UserError, match="latest names 'global_step3'"):
        zero.read(folder, None)
    (folder / "latest").unlink()
    with pytest.raises(UserError, match="Name one of its folders"):
        zero.read(folder, None)
    shutil.rmtree(folder / "global_step2")
    (folder / "config.json").unlink()
    assert zero.holds(folder)
    with pytest.raises(UserError, match="with --like"):
        zero.read(folder, None)
    assert_gathered(zero.read(folder, str(root / "2-bf16")), root, "2-bf16")


def test_below_stage_3_the_working_weights_stand_in_for_deleted_optimizer_files(root, tmp_path, capsys):
    folder = copy(root, "2-bf16", tmp_path)
    for path in folder.rglob("*_optim_states.pt"):
        path.unlink()
    found = zero.read(folder, None).weights
    for key, tensor in load_file(root / "2-bf16.safetensors").items():
        assert torch.equal(found[key], tensor.bfloat16().float())
    assert "no ZeRO optimizer files" in capsys.readouterr().out


def cut(path):
    path.write_bytes(path.read_bytes()[:-3000])


def beside(name):
    return lambda path: shutil.copyfile(path, path.with_name(name))


@pytest.mark.parametrize(
    ("name", "file", "damage", "message"),
    [
        ("1", OPTIMIZER, Path.unlink, f"lacks {OPTIMIZER}: the files of 1 of its {RANKS} ranks"),
        ("1", f"zero_pp_rank_{RANKS - 1}_*", Path.unlink, f"lacks zero_pp_rank_{RANKS - 1}_"),
        ("3", "zero_pp_rank_0_*optim*", Path.unlink, "lacks zero_pp_rank_0_mp_rank_00_optim"),
        ("3", "*optim*", Path.unlink, "the weights are in those files"),
        ("3-bf16", MODEL, Path.unlink, f"lacks {MODEL}"),
        ("1", "mp_rank*", Path.unlink, "no such folder beside it has"),
        ("1", OPTIMIZER, cut, f"{OPTIMIZER} is missing, cut off"),
        ("3-bf16", MODEL, cut, f"{MODEL} is missing, cut off"),
        ("3", OPTIMIZER, lambda path: path.write_bytes(b""), f"{OPTIMIZER} is missing, cut off"),
        ("1", "mp_rank*", lambda path: torch.save([], path), "not the model state"),
        ("1", OPTIMIZER, beside(OPTIMIZER.replace("_1_", f"_{RANKS}_")), "left from another run"),
        ("1", OPTIMIZER, beside(f"bf16_{OPTIMIZER}"), "different runs"),
        ("1", OPTIMIZER, beside("mp_rank_01_model_states.pt"), "mp_rank_01.* model parallelism"),
        ("1", OPTIMIZER, beside("layer_01-model_states.pt"), "pipeline parallelism"),
        ("1", OPTIMIZER, beside("layer_0_expert_1_mp_rank_00_model_states.pt"), "mixture of experts"),
        ("adapter", "", None, "LoRA adapters, such as .*lora_A"),
    ],
)
def test_damage_is_named(root, tmp_path, name, file, damage, message):
    folder = copy(root, name, tmp_path)
    for path in list((folder / TAG).glob(file)) if file else ():
        damage(path)
    with pytest.raises(UserError, match=message):
        zero.read(folder, None)


@pytest.mark.parametrize(("name", "other"), [("2", "1"), ("3", "3-bf16")])
def test_a_rank_from_another_run_is_refused(root, tmp_path, name, other):
    folder = copy(root, name, tmp_path)
    shutil.copyfile(next((root / other / TAG).glob(f"*{OPTIMIZER}")), folder / TAG / OPTIMIZER)
    with pytest.raises(UserError, match="different runs"):
        zero.read(folder, None)


@pytest.mark.parametrize(
    ("name", "file", "evidence"),
    [
        ("1", OPTIMIZER, "its step is 2, and not 1"),
        ("1", "mp_rank_00_model_states.pt", "different values for"),
        ("2-bf16", f"bf16_{OPTIMIZER}", "its step is 2, and not 1"),
        ("2-bf16", "mp_rank_00_model_states.pt", "different values for"),
        ("3-bf16", f"bf16_{OPTIMIZER}", "its step is 2, and not 1"),
        ("3-bf16", MODEL, "its global_steps is 2, and not 1"),
    ],
)
def test_a_file_from_another_step_is_refused(root, tmp_path, name, file, evidence):
    folder = copy(root, name, tmp_path)
    shutil.copyfile(root / f"{name}-later" / "global_step2" / file, folder / TAG / file)
    with pytest.raises(UserError, match=f"{file} .*from different steps.*{evidence}"):
        zero.read(folder, None)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vocab_size": 260}, r"embed_tokens.weight has the shape \[263, 48\]"),
        ({"num_hidden_layers": 2}, r"holds model\.layers\.2"),
        ({"num_hidden_layers": 4}, r"lacks the tensor model\.layers\.3"),
    ],
)
def test_a_config_that_does_not_match_is_refused(root, tmp_path, changes, message):
    config = json.loads((root / "3-bf16" / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(UserError, match=message):
        zero.read(root / "3-bf16", str(tmp_path))


def test_views_and_parameters_are_read_and_other_objects_left_inert(tmp_path):
    whole = torch.randn(6, 7).bfloat16()
    marked = torch.randn(3).half()
    marked.ds_id = 1
    tensors = [whole[2:5, 1:], whole.T, torch.nn.Parameter(whole[3].clone()), marked, whole[:0], whole[1, 1]]
    torch.save({"tensors": tensors, "path": tmp_path, "set": {1}}, tmp_path / "file")
    loaded = load_saved(tmp_path / "file")
    torch.testing.assert_close([tensor.read() for tensor in loaded["tensors"]], tensors, atol=0, rtol=0)
    assert loaded["path"].origin.endswith("PosixPath")
