import argparse
import json
import pickle
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from dsprune.errors import UserError
from dsprune.export import megatron
from dsprune.export.hf import export_hf
from dsprune.export.megatron.shapes import tensor_parallel_sizes
from dsprune.models.architecture import Architecture, LayerShape
from dsprune.models.folder import open_model
from dsprune.units.layout import Units
from dsprune.units.slicing import slice_model
from tests import ranks, tiny
from tests.export.megatron_ranks import IDS, load_and_save
from tests.units.masks import random_mask

FAMILIES = "llama", "mistral", "qwen2", "qwen3", "phi3", "gemma", "gpt2"
PLAIN = {"attention_bias": False, "mlp_bias": False}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8192, "rope_theta": 5e4}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 1e3}
CASES = {
    **{family: (family, {}) for family in FAMILIES},
    **{f"{family}-sliced": (family, {}) for family in FAMILIES},
    "plain-sliced": ("llama", PLAIN | {"tie_word_embeddings": False}),
    "three-groups": ("llama", PLAIN | {"num_key_value_heads": 3}),
    "one-group": ("llama", {"num_key_value_heads": 1, "attention_bias": False, "hidden_act": "relu"}),
    "untied-gemma": ("gemma", {"tie_word_embeddings": False, "attention_bias": False}),
    "staged": ("mistral", {"num_hidden_layers": 4, "tie_word_embeddings": False}),
    "exact-gelu": ("gpt2", {"activation_function": "gelu"}),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0}}),
    "llama3": ("llama", {"rope_parameters": LLAMA3, "max_position_embeddings": 2**18}),
    "yarn-sliced": ("qwen2", {"rope_parameters": YARN, "max_position_embeddings": 2048}),
    "yarn-stated": ("llama", {"rope_parameters": YARN | {"attention_factor": 1.4, "truncate": False}}),
}
SAVED = "llama", "mistral", "gpt2", "gemma", "qwen3-sliced", "plain-sliced"
TRAINED = "llama", "three-groups", "plain-sliced", "one-group"


def source(folder, name, dtype=torch.float32):
    family, changes = CASES[name]
    model = open_model(str(tiny.save(tiny.model(family, **changes).to(dtype), folder)))
    if not name.endswith("sliced"):
        return model
    empty = [(0, "attention"), (2, "ffn")]
    return slice_model(model, random_mask(Units(model.architecture), 5, empty))


def stock_logits(model):
    with torch.no_grad():
        return model.load(torch.float32, torch.device("cpu"))(IDS).logits


def assert_same(found, expected):
    assert found.architecture.layers == expected.architecture.layers
    assert found.dtype == expected.dtype
    for name, tensor in expected.weights.items():
        assert found.weights[name].dtype == tensor.dtype
        assert torch.equal(found.weights[name], tensor), name


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("megatron")


@pytest.fixture(scope="module")
def models(root):
    made = {
        name: source(root / "hf" / name, name, torch.bfloat16 if name == "staged" else torch.float32) for name in CASES
    }
    for name, model in made.items():
        megatron.write(model, root / "megatron" / name)
    return made


@pytest.fixture(scope="module")
def logits(root, models):
    ranks.run(2, root / "log", load_and_save, root, list(models), SAVED, TRAINED)
    return load_file(root / "logits")


@pytest.fixture
def export(root, models, tmp_path):
    """One to damage."""
    return shutil.copytree(root / "megatron" / "llama", tmp_path / "export")


@pytest.mark.parametrize("name", CASES)
def test_gpt_model_gives_the_logits_of_transformers_at_tp_1_and_2(models, logits, name):
    expected = stock_logits(models[name])
    for tp in 1, 2:
        torch.testing.assert_close(logits[f"{name} {tp}"][..., :263], expected, atol=2e-5, rtol=0)


def test_the_padded_vocabulary_has_no_probability_whole_or_in_shares(models, logits):
    expected = stock_logits(models["llama"])
    for tp in 1, 2:
        probabilities = logits[f"llama {tp}"].softmax(-1)
        assert probabilities.shape[-1] == 512
        assert not probabilities[..., 263:].any()
    losses = torch.nn.functional.cross_entropy(expected.transpose(1, 2), IDS, reduction="none")
    torch.testing.assert_close(logits["llama loss"], losses, atol=2e-5, rtol=0)


def test_a_vocabulary_that_the_ranks_divide_is_not_padded(tmp_path):
    megatron.write(open_model(str(tiny.save(tiny.model(vocab_size=262), tmp_path / "hf"))), tmp_path / "out")
    assert json.loads((tmp_path / "out/megatron.json").read_text())["gpt_model"]["vocab_size"] == 262


def test_the_released_export_comes_back_and_goes_out_again(released, tmp_path):
    expected = open_model(str(released / "calibrated" / "model"))
    assert_same(back := megatron.read(released / "megatron", None), expected)
    megatron.write(back, tmp_path / "again")
    assert_same(megatron.read(tmp_path / "again", None), expected)


@pytest.mark.parametrize("change", [{"rotary_base": 500000}, {"norm_epsilon": 1e-5}, {"use_rope_scaling": True}])
def test_a_config_that_contradicts_the_trainings_arguments_is_refused(export, models, change):
    arguments = {"rotary_base": 10000, "norm_epsilon": 1e-6, "swiglu": True, "rope_scaling_factor": 8.0}
    torch.save({"args": argparse.Namespace(**arguments)}, export / "common.pt")
    assert_same(megatron.read(export, None), models["llama"])
    torch.save({"args": argparse.Namespace(**arguments | change)}, export / "common.pt")
    with pytest.raises(UserError, match=f"was trained with {next(iter(change))}"):
        megatron.read(export, None)


@pytest.mark.parametrize("name", CASES)
def test_an_export_reads_back_exactly(root, models, name):
    assert megatron.holds(root / "megatron" / name)
    assert not megatron.holds(root / "hf" / name)
    assert_same(megatron.read(root / "megatron" / name, None), models[name])


@pytest.mark.parametrize(("name", "dtype"), [("gemma-sliced", torch.bfloat16), ("phi3-sliced", torch.float16)])
def test_the_round_trip_gives_the_same_files_from_many_chunks(tmp_path, monkeypatch, name, dtype):
    monkeypatch.setattr("dsprune.models.weights.RUN_ELEMENTS", 1000)
    export_hf(source(tmp_path / "dense", name, dtype), tmp_path / "before")
    megatron.write(open_model(str(tmp_path / "before")), tmp_path / "megatron")
    export_hf(megatron.read(tmp_path / "megatron", None), tmp_path / "after")
    before, after = (
        {path.name: path.read_bytes() for path in (tmp_path / each).iterdir()} for each in ("before", "after")
    )
    assert before == after


def test_empty_sublayers_are_left_out_unless_they_keep_a_bias(models):
    plain, biased = (megatron.served(models[name].architecture) for name in ("plain-sliced", "llama-sliced"))
    assert (plain[0].heads, plain[2].ffn) == (0, 0)
    assert (biased[0].kv_heads, biased[2].ffn) == (1, 8)


@pytest.mark.parametrize(
    ("tp", "shape", "sizes"),
    [
        (1, LayerShape(3, 9, 1536), [1, 3]),
        (2, LayerShape(4, 12, 1536), [1, 2, 4]),
        (8, LayerShape(4, 16, 1536), [1, 2, 4, 8, 16]),
    ],
)
def test_heads_are_padded_only_as_far_as_the_ranks_need(tp, shape, sizes):
    smol = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 1536}
    layers = megatron.served(Architecture(AutoConfig.for_model("llama", num_hidden_layers=2, **smol)), tp)
    assert layers == [shape] * 2
    assert tensor_parallel_sizes(layers, 64, 49152) == sizes


def test_no_key_is_missing_and_only_transformer_engines_are_spare(root, logits):
    for keys in json.loads((root / "keys.json").read_text()).values():
        assert not keys["absent"]
        assert keys["unused"]
        assert all(key.endswith("layernorm._extra_state") for key in keys["unused"])


@pytest.mark.parametrize("name", [*SAVED, "staged"])
def test_what_megatron_saved_at_tp_2_or_in_two_stages_reads_back(root, models, logits, name):
    assert megatron.holds(root / "saved" / name)
    back = megatron.read(root / "saved" / name, str(root / "megatron" / name))
    if name == "gemma":  # Megatron has rounded the folded weights
        torch.testing.assert_close(dict(back.weights), dict(models[name].weights), atol=2e-7, rtol=0)
    else:
        assert_same(back, models[name])


@pytest.mark.parametrize(("name", "is_live"), [("llama", False), ("three-groups", False), ("plain-sliced", True)])
def test_a_trained_checkpoint_keeps_its_padding_only_if_that_is_in_use(root, models, logits, tmp_path, name, is_live):
    export_hf(models[name], tmp_path / "like")
    export_hf(megatron.read(root / "trained" / name, str(tmp_path / "like")), tmp_path / "back")
    back, own = open_model(str(tmp_path / "back")), models[name].architecture
    assert back.architecture.layers == (megatron.served(own) if is_live else own.layers)
    torch.testing.assert_close(stock_logits(back), logits[f"{name} trained"][..., :263], atol=2e-5, rtol=0)
    assert (stock_logits(back) - stock_logits(models[name])).abs().max() > 0.01


def test_a_trained_bias_that_the_family_lacks_is_refused(root, logits):
    with pytest.raises(UserError, match=r"training has changed .*linear_qkv\.bias"):
        megatron.read(root / "trained" / "one-group", str(root / "hf" / "one-group"))


def test_the_latest_iteration_of_a_training_run_is_read(root, models, logits, tmp_path):
    shutil.copytree(root / "saved" / "llama", tmp_path / "iter_0000007")
    tracker, like = tmp_path / "latest_checkpointed_iteration.txt", str(root / "hf" / "llama")
    tracker.write_text("7\n")
    assert megatron.holds(tmp_path)
    assert_same(megatron.read(tmp_path, like), models["llama"])
    tracker.write_text("8")
    with pytest.raises(UserError, match="iter_0000008, which is missing"):
        megatron.read(tmp_path, like)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 2}, r"holds decoder\.layers\.2"),
        ({"num_hidden_layers": 4}, "Layer 3 .* has 0 heads"),
        ({"intermediate_size": 90}, "cannot hold"),
        ({"vocab_size": 600}, "word_embeddings.weight has the shape"),
        ({"tie_word_embeddings": False}, "lacks the tensor output_layer.weight"),
        (PLAIN, r"holds .*\.bias"),
        (None, "with --like"),
    ],
)
def test_a_config_that_does_not_match_is_refused(root, logits, tmp_path, changes, message):
    tiny.model(**changes or {}).config.save_pretrained(tmp_path)
    with pytest.raises(UserError, match=message):
        megatron.read(root / "saved" / "llama", changes and str(tmp_path))


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gemma2", {}, "each sublayer's output"),
        ("gemma3_text", {}, "each sublayer's output"),
        ("gemma3", {}, "image encoder"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("llama", {"hidden_act": "mish"}, "mish"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic rope"),
        ("llama", {"rope_parameters": LLAMA3 | {"high_freq_factor": 8.0}}, "high_freq_factor 8"),
    ],
)
def test_what_gpt_model_cannot_compute_is_refused(family, changes, cause):
    with pytest.raises(UserError, match=cause):
        megatron.served(Architecture(tiny.model(family, **changes).config))


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("__0_0.distcp", None, "distcp is missing"),
        ("__0_0.distcp", lambda data: data[: len(data) // 2], "distcp is cut off"),
        ("__0_0.distcp", lambda data: bytes(len(data)), "distcp is missing, cut off or not what torch.save"),
        (".metadata", None, r"\.metadata is missing"),
        (".metadata", lambda data: data[:-100], r"\.metadata is missing, cut off"),
        (".metadata", lambda _: pickle.dumps([1]), "not the index"),
        ("metadata.json", lambda data: data.replace(b"torch_dist", b"zarr"), "zarr format"),
        ("megatron.json", lambda data: data.replace(b'version": 1', b'version": 2'), "format version 2"),
    ],
)
def test_damage_is_named(export, file, damage, message):
    path = export / file
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    assert megatron.holds(export)
    with pytest.raises(UserError, match=message):
        megatron.read(export, None)


def test_the_index_is_not_run(export, models, tmp_path):
    class Touching:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    index = pickle.loads((export / ".metadata").read_bytes())
    (export / ".metadata").write_bytes(pickle.dumps(replace(index, planner_data=Touching())))
    assert_same(megatron.read(export, None), models["llama"])
    assert not (tmp_path / "touched").exists()


def test_the_check_runs_gpt_model_on_weights_rounded_as_served(tmp_path):
    model = source(tmp_path / "hf", "qwen2-sliced")
    model = model.stored_as(torch.bfloat16)
    notes = " ".join(megatron.write(model, tmp_path / "out"))
    assert "Zeros pad the layers" in notes
    assert "sizes: 1, 2" in notes
    assert "GPTModel gives the same logits" in megatron.check(model, tmp_path / "out")


def test_the_check_notices_other_weights_and_another_function(export, models, monkeypatch):
    model = models["llama"]
    other = replace(model, weights=model.weights.changed({"model.norm.weight": lambda part: part + 1e-6}))
    with pytest.raises(UserError, match=r"model\.norm\.weight reads back"):
        megatron.check(other, export)
    described = json.loads((export / "megatron.json").read_text())
    described["gpt_model"]["rotary_base"] *= 2
    (export / "megatron.json").write_text(json.dumps(described))
    with pytest.raises(UserError, match="logits that differ"):
        megatron.check(model, export)
    monkeypatch.setattr("dsprune.export.megatron.checking.memory_bytes", lambda *_: 1000)
    assert "GPTModel was not run" in megatron.check(model, export)
