"""From the settings to a goal, or to a refusal that names the nearest."""

import re

import pytest
from transformers import AutoConfig

from dsprune.config import parse_settings
from dsprune.errors import UserError
from dsprune.goals import settle_goal
from dsprune.models.architecture import Architecture, LayerShape
from dsprune.units.selector import select
from tests import tiny

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
LLAMA_3B = {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28, "num_attention_heads": 24}


def settled(origin, **settings):
    return settle_goal(parse_settings({"model": "MODEL", "out": "run"} | settings), origin)


def small(family="llama", **changes):
    return Architecture(tiny.model(family, **{"num_hidden_layers": 6} | changes).config)


def result_of(goal):
    units = goal.units(goal.origin)
    return units.sliced(select(units, units.cost + 1, goal))


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
@pytest.mark.parametrize("shape", [{}, {"shape": "uniform"}, {"layers": 5}, {"hidden_size": 40, "shape": "uniform"}])
def test_params_counts_the_whole_model(family, shape):
    origin = small(family)
    asked = round(0.7 * origin.parameters)
    result = result_of(settled(origin, params=asked, **shape)[1])
    assert result.stock_skeleton().num_parameters() == pytest.approx(asked, rel=0.015)


def test_depth_or_width_alone_removes_nothing_else_unless_a_stock_config_needs_it():
    origin = small("qwen2")
    assert result_of(settled(origin, layers=4)[1]).layers == origin.layers[:4]
    assert result_of(settled(origin, hidden_size=32)[1]).layers == origin.layers
    assert result_of(settled(origin, hidden_size=32, shape="uniform")[1]).layers == [LayerShape(2, 4, 88)] * 6


def test_an_8b_model_takes_the_shape_of_a_3b(tmp_path):
    large, target = (AutoConfig.for_model("llama", num_key_value_heads=8, **each) for each in (LLAMA_8B, LLAMA_3B))
    target.to_json_file(tmp_path / "3b.json")
    settings, goal = settled(Architecture(large), target_config=tmp_path / "3b.json")
    result = result_of(goal)
    assert result.shapes == Architecture(target).shapes
    assert not result.is_per_layer
    (tmp_path / "3b.json").unlink()
    assert settle_goal(parse_settings(settings.flat()), goal.origin)[1] == goal  # as from the run's config.yaml


@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        ("llama", {}, "goal is missing"),
        ("llama", {"sparsity": 0.3, "params": "90k"}, "two goals"),
        ("llama", {"params": "1B"}, "Nothing would be removed"),
        ("llama", {"sparsity": 0.2, "layers": 3}, "with 3 layers.* the nearest is 0.5"),
        ("llama", {"layers": 7}, "The nearest is 6"),
        ("llama", {"hidden_size": 64}, "more than it has. The nearest is 48"),
        ("qwen2", {"hidden_size": 35}, "times the head size is the hidden size. The nearest is 32"),
        ("qwen2", {"hidden_size": 40, "shape": "uniform"}, "The nearest is (32|48)"),
        ("gpt2", {"sparsity": 0.8, "shape": "uniform"}, "the nearest is 0.47"),
        ("llama", {"layers": 3, "milestones": [0.25]}, "0.25 cannot .* the nearest is 0.(1667|3333)"),
        ("llama", {"layers": 3, "milestones": [0.6]}, "below the sparsity, 0.5"),
        ("llama", {"sparsity": 0.3, "images.prune_tower": True}, "no image encoder"),
        ("llama", {"target_config": "x", "layers": 2}, "nothing for --layers to decide"),
        ("llama", {"target_config": "x", "shape": "per-layer"}, "nothing for --shape per-layer"),
    ],
)
def test_a_goal_that_cannot_be_met_is_refused(family, settings, words):
    with pytest.raises(UserError, match=words):
        settled(small(family), **settings)


@pytest.mark.parametrize(
    ("sizes", "nearest"),
    [
        (
            {"num_hidden_layers": 9, "intermediate_size": 99},
            "6 layers, a hidden size of 48, 6 heads of 8 in 2 .* of 88",
        ),
        ({"num_attention_heads": 2, "head_dim": 16}, "4 heads of 8 in 2 KV groups"),
        ({"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 8}, "4 heads of 8 in 2 KV groups"),
    ],
)
def test_a_target_that_cannot_be_cut_names_the_nearest(sizes, nearest, tmp_path):
    tiny.model(**sizes).config.save_pretrained(tmp_path)
    with pytest.raises(UserError, match=f"The nearest is .*{nearest}"):
        settled(small(), target_config=tmp_path)


@pytest.mark.parametrize(
    ("key", "value", "others"),
    [
        ("sparsity", 0.00001, {}),
        ("sparsity", 0.99999, {}),
        ("sparsity", 0.02, {"align": 88, "shape": "uniform"}),
        ("params", 5000, {}),
        ("params", 5000, {"shape": "uniform"}),
        ("params", 120_000, {"layers": 3}),
    ],
)
def test_the_nearest_is_then_accepted(key, value, others):
    with pytest.raises(UserError, match="cannot be reached") as refusal:
        settled(small(), **{key: value}, **others)
    nearest = re.search(r"the nearest is ([\d.e-]+)\. ", str(refusal.value))[1]
    assert 0 < settled(small(), **{key: nearest}, **others)[1].sparsity < 1


def test_layers_of_different_sizes_are_chosen_so_that_the_size_is_met():
    origin = small().with_layers([LayerShape(2, 6, 88), LayerShape(1, 1, 8), LayerShape(2, 6, 88)])
    with pytest.raises(UserError, match="--layers needs --sparsity or --params"):
        settled(origin, layers=2)
    goal = settled(origin, layers=2, sparsity=0.2)[1]
    units = goal.units(origin)
    values = units.cost + 1
    units.layers(values)[1] = 99
    assert units.sparsity(select(units, values, goal)).item() == pytest.approx(0.2, abs=0.005)
