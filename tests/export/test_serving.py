"""`--for`: the shapes that come out, and what is said and refused before a run."""

import pytest
import torch
from transformers import AutoConfig

import dsprune
from dsprune.errors import UserError
from dsprune.export import gguf
from dsprune.models.architecture import Architecture
from dsprune.models.folder import open_architecture
from dsprune.units.selector import select
from tests import tiny
from tests.test_goals import settled

SIZES = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "head_dim": 64}


def large(family="llama"):
    return Architecture(AutoConfig.for_model(family, num_attention_heads=32, num_key_value_heads=8, **SIZES))


@pytest.mark.parametrize(("runtimes", "ranks", "block"), [("gguf", 1, 256), ("vllm", 1, 128), ("vllm, gguf", 4, 512)])
def test_every_layer_splits_and_quantizes_however_little_it_is_worth(runtimes, ranks, block):
    goal = settled(large(), sparsity=0.6, runtimes=runtimes, serving_tp=ranks)[1]
    units = goal.units(goal.origin)
    values = units.cost * torch.rand(units.count, generator=torch.manual_seed(0))
    for number, layer in enumerate(units.split(values)):
        for part in layer:
            part *= (number % 5) ** 2 / 16
    mask = select(units, values, goal)
    assert units.sparsity(mask).item() == pytest.approx(0.6, abs=0.005)
    layers = units.sliced(mask).layers
    assert len(set(layers)) > 2
    for layer in layers:
        assert min(layer.heads, layer.ffn) > 0 == layer.ffn % block == 64 * layer.heads % block
        assert 0 in (layer.kv_heads % ranks, ranks % layer.kv_heads)


@pytest.mark.parametrize(("width", "runtimes"), [(128, "gguf"), (256, "gguf"), (128, "vllm")])
def test_an_ffn_of_one_block_can_still_lose_a_part(width, runtimes):
    settings, goal = settled(Architecture(tiny.model(intermediate_size=width).config), sparsity=0.4, runtimes=runtimes)
    units = goal.units(goal.origin)
    assert settings.align == width // 4
    assert units.sparsity(select(units, units.cost + 1, goal)).item() == pytest.approx(0.4, abs=0.02)


def test_a_family_that_llama_cpp_holds_in_one_shape_is_pruned_to_one():
    assert settled(large("gemma"), sparsity=0.5, runtimes="gguf")[0].shape == "uniform"
    assert settled(large("gemma"), sparsity=0.5, runtimes="vllm")[0].shape == "per-layer"


@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        ("gemma", {"runtimes": "gguf", "shape": "per-layer"}, "nearest is --shape uniform"),
        ("llama", {"runtimes": "gguf", "hidden_size": 1900}, "nearest is 1792"),
        ("llama", {"runtimes": "vllm", "serving_tp": 7}, "--serving-tp 7"),
        ("llama", {"runtimes": "vllm", "serving_tp": 10**6}, "serving.tp"),
        ("llama", {"serving_tp": 2}, "needs --for vllm"),
        ("llama", {"runtimes": "onnx"}, "'vllm' or 'gguf'"),
    ],
)
def test_what_could_not_be_served_is_refused(family, settings, words):
    with pytest.raises(UserError, match=words):
        settled(large(family), sparsity=0.5, **settings)


def test_a_model_that_llama_cpp_cannot_run_is_refused_before_the_data_is_read(tmp_path):
    dense = tiny.save(tiny.model(hidden_act="relu"), tmp_path / "dense")
    with pytest.raises(UserError, match="hidden_act"):
        dsprune.prune(dense, sparsity=0.3, runtimes="gguf", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("method", [{}, {"method": "digs", "tokens": 30 * 256, "batch_tokens": 256}])
def test_a_run_serves_the_size_that_it_stated(method, trained, text, tmp_path, capsys):
    job = {"sparsity": 0.75, "seq_len": 64, "own_text": 0, "runtimes": ["vllm", "gguf"], "serving_tp": 2} | method
    summary = dsprune.prune(trained, data=text, out=tmp_path, **job)
    stated = next(line for line in capsys.readouterr().out.splitlines() if line.split()[:2] == ["gguf", "about"])
    result = open_architecture(str(tmp_path / "model"))
    assert gguf.served(result).parameters == summary["parameters"]
    assert 1e3 * float(stated.split()[2].removesuffix("k")) == pytest.approx(summary["parameters"], rel=0.03)
    assert all(layer.heads in (2, 4, 6) and layer.ffn and layer.ffn % 8 == 0 for layer in result.layers)
