"""GGUF files of small models, in the real llama.cpp beside stock transformers."""

import gguf
import pytest
import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from dsprune.errors import UserError
from dsprune.export.gguf import check, llama_cpp, served, takes_per_layer, write
from dsprune.export.gguf.checking import relative_error
from dsprune.export.gguf.rotary import Rotary
from dsprune.export.hf import export_hf
from dsprune.models import weights
from dsprune.models.architecture import LayerShape
from dsprune.models.families import FAMILIES
from dsprune.units.padding import pad_model
from tests import tiny
from tests.export.gguf_models import cut, needs_llama_cpp, opened

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LINEAR = {"rope_type": "linear", "factor": 4.0}
SLIDING, FULL = "sliding_attention", "full_attention"
NO_BIASES = {"attention_bias": False, "mlp_bias": False}
# In llama.cpp: a uniform model, and one with per-layer sizes.
NAMES = dict.fromkeys(["llama", "mistral", "ministral", "idefics3", "smolvlm"], ("llama", "deci"))
NAMES |= dict.fromkeys(["qwen2", "qwen2_5_vl"], ("qwen2", "deci")) | {"phi3": ("phi3", "deci")}
NAMES |= {name: (name.removesuffix("_text"),) * 2 for name in FAMILIES if name not in NAMES}


def rope(settings, **others):
    return {"rope_parameters": {"rope_theta": 500.0} | settings | others, "max_position_embeddings": 256}


def longrope(partial):
    short = [1.1, 1.5, 2.0, 2.5][: int(4 * partial)]
    settings = {"rope_type": "longrope", "short_factor": short, "long_factor": [3 * each for each in short]}
    lengths = {"max_position_embeddings": 4096, "original_max_position_embeddings": 256}
    return rope(settings, original_max_position_embeddings=256) | lengths | {"partial_rotary_factor": partial}


def stock(model, folder):
    """Through a Hugging Face folder, so that nothing of the GGUF export is in the comparison."""
    export_hf(model, folder / "hf")
    auto = getattr(transformers, model.architecture.auto_class)
    return auto.from_pretrained(folder / "hf", trust_remote_code=True, attn_implementation="eager", dtype=torch.float32)


@torch.no_grad()
def error_in_llama_cpp(model, path, tokens=64, context=256):
    ids, found = llama_cpp.predictions(path, " ".join(tiny.sentences(9)).replace("É", "E")[:tokens], context)
    assert len(ids) == tokens
    return relative_error(found, stock(model, path.parent)(input_ids=ids[None]).logits[0])


def assert_same_function(model, folder, name, **options):
    notes = write(model, folder / "model.gguf")
    assert served(model.architecture).name == name
    assert error_in_llama_cpp(model, folder / "model.gguf", **options) < 1e-3
    return " ".join(notes)


@needs_llama_cpp
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_uniform_and_per_layer(family, tmp_path):
    model = opened(tmp_path / "source", family)
    notes = assert_same_function(model, tmp_path / "source", NAMES[family][0])
    assert "padded" not in notes
    assert ("language model alone" in notes) == bool(model.architecture.family.vision)
    sliced = cut(model, empty=[(0, "attention"), (2, "ffn")], hidden_size=40)
    assert "padded with zeros" in assert_same_function(sliced, tmp_path, NAMES[family][1])
    assert takes_per_layer(model.architecture) == (NAMES[family][1] == "deci")
    held = sum(
        tensor.n_elements for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors if "rope" not in tensor.name
    )
    assert served(sliced.architecture).parameters == held


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "changes", "per_layer", "name"),
    [
        ("llama", rope(LLAMA3), False, "llama"),
        ("llama", rope(LLAMA3), True, "deci"),
        ("llama", rope(LINEAR), True, "deci"),
        ("llama", rope({"rope_type": "dynamic", "factor": 2.0}), False, "llama"),
        ("llama", rope(YARN, attention_factor=1.5), True, "deci"),
        ("qwen2", rope(YARN), False, "qwen2"),
        ("qwen2", rope(YARN, beta_fast=4, beta_slow=0.5), False, "deci"),
        ("qwen3", rope(YARN) | {"tie_word_embeddings": True}, True, "openelm"),
        ("gemma2", rope(LINEAR), False, "gemma2"),
        ("gemma2", {"num_hidden_layers": 46, "intermediate_size": 8, "initializer_range": 0.02}, False, "gemma2"),
        ("gemma3_text", {"rope_scaling": LINEAR, "final_logit_softcapping": 2.0}, False, "gemma3"),
        ("gemma3_text", {"tie_word_embeddings": False, "layer_types": [FULL] * 3}, False, "gemma3"),
        ("gemma2", {"layer_types": [FULL] * 3}, False, "gemma2"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False}, False, "gpt2"),
    ],
)
def test_settings_that_change_the_function(family, changes, per_layer, name, tmp_path):
    model = opened(tmp_path / "source", family, **changes)
    assert "padded" not in assert_same_function(cut(model) if per_layer else model, tmp_path, name)


@needs_llama_cpp
@pytest.mark.parametrize(("name", "tokens", "context"), [("phi3", 300, 512), ("deci", 300, 512), ("deci", 64, 256)])
def test_longrope_on_part_of_each_head(name, tokens, context, tmp_path):
    model = opened(tmp_path / "source", "phi3", **longrope(0.5))
    model = cut(model) if name == "deci" else model
    assert "long rotary factors" in assert_same_function(model, tmp_path, name, tokens=tokens, context=context)


@needs_llama_cpp
@pytest.mark.parametrize(("dropped", "places"), [([0], [0, 1, 2, 4, 5]), ([1, 2, 3, 4, 5], [0])])
def test_gemma_keeps_each_layers_window_when_layers_are_dropped(dropped, places, tmp_path):
    model = opened(tmp_path / "source", "gemma3_text", num_hidden_layers=6, layer_types=[SLIDING, SLIDING, FULL] * 2)
    sliced = cut(model, without_layers=dropped)
    assert "1 more that do nothing" in assert_same_function(sliced, tmp_path, "gemma3")
    assert served(sliced.architecture).places == places


@needs_llama_cpp
def test_a_window_that_llama_cpp_lacks_limits_the_context(tmp_path):
    model = opened(tmp_path / "source", "mistral", sliding_window=32)
    assert "context of 32 tokens" in assert_same_function(model, tmp_path, "llama", tokens=32)
    assert gguf.GGUFReader(tmp_path / "model.gguf").fields["llama.context_length"].contents() == 32
    assert "logits within" in check(model, tmp_path / "model.gguf")


@needs_llama_cpp
@pytest.mark.parametrize(
    ("family", "changes", "sizes"),
    [
        ("llama", NO_BIASES, ["stubs", "no attention", "neither", "attention", "ffn only stub"]),
        ("llama", {}, ["stubs", "attention stub", "stubs", "attention", "stubs"]),
        ("qwen3", {"tie_word_embeddings": True}, ["stubs", "attention stub", "stubs", "attention", "stubs"]),
    ],
)
def test_empty_sublayers_also_in_cached_decoding(family, changes, sizes, tmp_path):
    empty = [(layer, "attention") for layer in (0, 1, 2, 4)] + [(layer, "ffn") for layer in (0, 2, 3, 4)]
    model = cut(opened(tmp_path / "source", family, num_hidden_layers=5, initializer_range=0.3, **changes), empty=empty)
    own, plan = model.architecture.layers, served(model.architecture)
    shapes = {
        "stubs": LayerShape(1, 1, 32),
        "no attention": own[1],
        "attention stub": LayerShape(1, 1, own[1].ffn),
        "neither": LayerShape(0, 0, 0),
        "attention": LayerShape(own[3].kv_heads, own[3].heads, 32),
        "ffn only stub": LayerShape(0, 0, 32),
    }
    assert plan.layers == [shapes[size] for size in sizes]
    assert_same_function(model, tmp_path, plan.name)
    words = tiny.tokenizer()
    prompt = words("Ada sees", return_tensors="pt").input_ids
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf", trust_remote_code=True)
    generated = loaded.generate(prompt, max_new_tokens=12, do_sample=False)[0, prompt.shape[1] :]
    byte = {symbol: value for value, symbol in bytes_to_unicode().items()}
    expected = bytes(byte[symbol] for symbol in words.convert_ids_to_tokens(generated))
    assert len(set(expected)) > 3
    assert llama_cpp.greedy_text(tmp_path / "model.gguf", "Ada sees", 12) == expected


@needs_llama_cpp
@pytest.mark.parametrize(("kind", "stored", "error"), [("Q8_0", "Q8_0", 0.03), ("Q4_K_M", "Q4_K", 0.3)])
def test_a_per_layer_file_quantizes(kind, stored, error, tmp_path):
    sizes = {"hidden_size": 256, "num_attention_heads": 8, "head_dim": 64, "intermediate_size": 256}
    model = opened(tmp_path / "source", dtype=torch.bfloat16, initializer_range=0.02, **sizes | NO_BIASES)
    sliced = cut(model, empty=[(1, "attention")])
    model = pad_model(sliced, [LayerShape(2, 8, 256), LayerShape(0, 0, 512), LayerShape(3, 12, 256)])
    assert write(model, tmp_path / "model.gguf") == []
    llama_cpp.run("llama-quantize", tmp_path / "model.gguf", tmp_path / "small.gguf", kind, 1)
    types = {tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "small.gguf").tensors}
    assert {stored} <= types <= {stored, "Q6_K", "F32"}
    assert error_in_llama_cpp(model, tmp_path / "small.gguf") < error


@needs_llama_cpp
def test_odd_ffn_widths_are_padded_so_that_they_quantize(tmp_path):
    model = cut(opened(tmp_path / "source", hidden_size=64, num_attention_heads=4, head_dim=32))
    assert "multiples of 32" in " ".join(write(model, tmp_path / "model.gguf"))
    llama_cpp.run("llama-quantize", tmp_path / "model.gguf", tmp_path / "small.gguf", "Q8_0", 1)
    assert error_in_llama_cpp(model, tmp_path / "small.gguf") < 0.05


@needs_llama_cpp
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_matrices_keep_their_type_and_pass_the_check(dtype, tmp_path):
    model = cut(opened(tmp_path / "source", "gemma2", dtype=dtype))
    write(model, tmp_path / "model.gguf")
    tensors = gguf.GGUFReader(tmp_path / "model.gguf").tensors
    name = "BF16" if dtype is torch.bfloat16 else "F16"
    assert {(len(tensor.shape), tensor.tensor_type.name) for tensor in tensors} == {(1, "F32"), (2, name)}
    assert "logits within" in check(model, tmp_path / "model.gguf")


@needs_llama_cpp
@pytest.mark.parametrize(
    ("part", "wrong", "changes"),
    [
        ("channel_order", None, {"dtype": torch.bfloat16}),
        ("channel_order", None, {"initializer_range": 0.02}),  # whose attention is nearly even
        ("tables", {}, {"dtype": torch.bfloat16} | rope(LLAMA3)),
    ],
)
def test_the_check_catches_a_wrong_conversion(part, wrong, changes, tmp_path, monkeypatch):
    model = opened(tmp_path / "source", **changes)
    monkeypatch.setattr(Rotary, part, lambda _: wrong)
    write(model, tmp_path / "model.gguf")
    with pytest.raises(UserError, match="predicts otherwise"):
        check(model, tmp_path / "model.gguf")


def test_without_llama_cpp_the_check_reads_the_file_back(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    model, path = opened(tmp_path / "source"), tmp_path / "model.gguf"
    write(model, path)
    assert "not on PATH" in check(model, path)
    with pytest.raises(UserError, match="differs from the model in token_embd"):
        check(opened(tmp_path / "other", seed=1), path)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(UserError, match=r"cut off .* output_norm"):
        check(model, path)


def test_runs_that_end_inside_a_head_give_the_same_file(tmp_path, monkeypatch):
    model = cut(opened(tmp_path / "source", "phi3", **longrope(0.5)))
    write(model, tmp_path / "whole.gguf")
    monkeypatch.setattr(weights, "RUN_ELEMENTS", 5 * 48)
    write(model, tmp_path / "runs.gguf")
    assert (tmp_path / "runs.gguf").read_bytes() == (tmp_path / "whole.gguf").read_bytes()


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("gpt2", {"activation_function": "relu"}, "activation_function is 'relu'"),
        ("qwen3", {"attention_bias": True}, "attention_bias is set"),
        ("qwen3", rope(LLAMA3), "'llama3' scaling"),
        ("gemma", {"tie_word_embeddings": False}, "tie_word_embeddings"),
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping"),
        ("gemma3_text", {"rope_parameters": {SLIDING: LINEAR | {"rope_theta": 1e4}, FULL: {}}}, "of sliding layers"),
    ],
)
def test_what_llama_cpp_cannot_express_is_refused_before_writing(family, changes, words, tmp_path):
    model = opened(tmp_path / "source", family, **changes)
    assert not takes_per_layer(model.architecture)
    with pytest.raises(UserError, match=words):
        write(model, tmp_path / "model.gguf")
    assert not (tmp_path / "model.gguf").exists()
