"""Whole runs to each kind of goal, on a model in which some units matter more than others."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

import dsprune
from dsprune.cli import main
from dsprune.cocurve import rounds
from dsprune.cocurve.curvature import measure
from dsprune.config import parse_settings
from dsprune.goals import settle_goal
from dsprune.models.folder import open_model
from dsprune.settings_file import read_settings_file
from dsprune.units.layout import Units
from dsprune.units.selector import select
from dsprune.units.slicing import slice_model
from tests import tiny
from tests.runs.reading import held_out_kl, load, rewind, scalars

COMMON = {"seq_len": 64, "own_text": 0, "dtype": "float32"}
METHODS = {
    "cocurve": COMMON | {"method": "cocurve", "cocurve": {"step": 0.3, "refit_tokens": 4096}},
    "digs": COMMON | {"method": "digs", "tokens": 60 * 256, "batch_tokens": 256, "train.validation_tokens": 1024},
}
TARGET = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 61, "head_dim": 8}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    tiny.model(**TARGET).config.save_pretrained(folder := tmp_path_factory.mktemp("target"))
    return folder


def by_chance(trained, run):
    """The least KL of three random models of the run's shape."""
    source = open_model(str(trained))
    goal = settle_goal(parse_settings(read_settings_file(run / "config.yaml")), source.architecture)[1]
    units = goal.units(source.architecture)
    values = ((units.cost + 1) * torch.rand(units.count, generator=torch.manual_seed(seed)) for seed in range(3))
    models = (
        slice_model(source, select(units, each, goal)).load(torch.float32, torch.device("cpu")) for each in values
    )
    return min(held_out_kl(model, trained, run) for model in models)


@pytest.mark.parametrize("method", METHODS)
def test_a_target_config_is_met_exactly(trained, text, target, tmp_path, method):
    summary = dsprune.prune(trained, data=text, out=tmp_path, target_config=target, **METHODS[method])
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    shapes = [{name: each.shape for name, each in m.named_parameters()} for m in (model, tiny.model(**TARGET))]
    assert shapes[0] == shapes[1]
    assert summary["kl"] == pytest.approx(held_out_kl(model, trained, tmp_path), rel=0.15)
    assert summary.get("kl_after_cut", summary["kl"]) < 0.4 * by_chance(trained, tmp_path)
    if method == "digs":  # the gates had arrived at that shape, so the cut changed little
        assert summary["gate_sparsity_at_cut"] == pytest.approx(summary["sparsity"], abs=0.05)


@pytest.mark.parametrize("method", METHODS)
def test_a_uniform_run_and_its_milestone_are_stock_models_of_the_size_asked_for(trained, text, tmp_path, method):
    dsprune.prune(trained, data=text, out=tmp_path, params="35k", shape="uniform", milestones=0.3, **METHODS[method])
    final, _ = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("model", "milestones/30"))
    assert final.num_parameters() == pytest.approx(35_000, rel=0.02)
    assert held_out_kl(final, trained, tmp_path) < 0.4 * by_chance(trained, tmp_path)


@pytest.mark.parametrize("options", [METHODS["cocurve"], METHODS["digs"], METHODS["digs"] | {"digs.c_g": 0.01}])
def test_the_layer_that_does_least_is_the_one_that_goes(trained, text, tmp_path, options):
    small, deep = load(trained), tiny.model(num_hidden_layers=4, seed=3)
    state = {
        name.replace("layers.2", "layers.3").replace("layers.1", "layers.2"): v
        for name, v in small.state_dict().items()
    }
    deep.load_state_dict(state, strict=False)
    for projection in deep.model.layers[1].self_attn.o_proj, deep.model.layers[1].mlp.down_proj:
        projection.weight.data *= 0.02
        projection.bias.data *= 0.02
    summary = dsprune.prune(tiny.save(deep, tmp_path / "deep"), data=text, out=tmp_path / "run", layers=3, **options)
    result = AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "model")
    for ours, theirs in zip(result.model.layers, small.model.layers, strict=True):
        assert torch.cosine_similarity(ours.mlp.up_proj.weight, theirs.mlp.up_proj.weight).mean() > 0.8
    assert not summary.get("warning")


def test_a_shaped_run_resumes_exactly_and_its_settings_repeat_it(trained, text, tmp_path, capsys):
    options = METHODS["digs"] | {"params": "30k", "shape": "uniform", "hidden_size": 36, "checkpoint_every": 14}
    dsprune.prune(trained, data=text, out=tmp_path / "run", **options | {"runtime.keep_checkpoints": 9})
    rewind(tmp_path / "run", tmp_path / "resumed", 14)
    main(["prune", "--config", str(tmp_path / "run" / "config.yaml"), "--out", str(tmp_path / "resumed")])
    assert json.loads((tmp_path / "resumed" / "summary.json").read_text())["resumed_from_step"] == 14
    assert "12 of 48 hidden channels" in capsys.readouterr().out
    assert scalars(tmp_path / "resumed")["gates/sparsity"] == scalars(tmp_path / "run")["gates/sparsity"]
    assert len({(tmp_path / run / "model" / "model.safetensors").read_bytes() for run in ("run", "resumed")}) == 1


def test_the_published_protocol_refuses_other_shapes(trained, text, tmp_path):
    with pytest.raises(dsprune.UserError, match=r"use cocurve\.protocol=rounds"):
        dsprune.prune(trained, data=text, out=tmp_path / "run", layers=2, cocurve={"protocol": "published"})


def test_a_uniform_head_count_is_chosen_by_its_measured_kl(trained, text, tmp_path, monkeypatch):
    """Here the curvature claims that heads are worth nothing."""
    model = load(trained)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data *= 10
        layer.mlp.down_proj.weight.data[:, ::2] = 0

    def underrating(streamed, *arguments):
        figures = measure(streamed, *arguments)
        for layer in (each for figure in figures for each in Units(streamed.source.architecture).split(figure)):
            layer.heads[:] = 0
            layer.channels.add_(1e-9)
        return figures

    monkeypatch.setattr(rounds, "measure", underrating)
    folder, options = tiny.save(model, tmp_path / "model"), METHODS["cocurve"] | {"shape": "uniform"}
    summary = dsprune.prune(folder, data=text, out=tmp_path / "run", sparsity=0.25, **options)
    assert summary["layers"][0]["heads"] == 6
