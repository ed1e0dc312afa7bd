"""What is written beside the weights means what the source meant, to every reader, and tells nothing private."""

import codecs
import json
import logging

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from dsprune import export_model
from dsprune.errors import UserError
from dsprune.models.architecture import Architecture, LayerShape
from dsprune.models.folder import open_architecture, open_model
from dsprune.report.history import History
from tests import tiny, tiny_vision
from tests.models.folders import IDS, edit_json, our_logits, pruned, read_json, stock_logits, tensors

SIZES = {"hidden_size": 48, "intermediate_size": 88, "num_hidden_layers": 3, "num_attention_heads": 6}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64}
LONG = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
GEMMA3 = {"rope_theta": 2e5, "rope_local_base_freq": 3e3, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
# As transformers 4 wrote them.
OLDER = {
    "llama": {"rope_theta": 5e5, "rope_scaling": LLAMA3},
    "phi3": {"rope_theta": 2e4, "rope_scaling": LONG, "original_max_position_embeddings": 64},
    "gemma3_text": GEMMA3,
}


@pytest.fixture
def folder(tmp_path):
    return tiny.save(tiny.model(), tmp_path / "source")


def narrower(fields, layer=None):
    source = Architecture.from_fields(fields)
    return source.with_layers([layer or LayerShape(2, 6, 80)] * 3).fields()


@pytest.mark.parametrize("family", OLDER)
def test_the_sources_config_is_edited_and_not_rewritten(family):
    fields = (
        {"model_type": family, "num_key_value_heads": 2, "torch_dtype": "bfloat16", "own": 1} | SIZES | OLDER[family]
    )
    written = narrower(fields)
    assert written.pop("architectures")
    assert written == fields | {"intermediate_size": 80}


@pytest.mark.parametrize("family", OLDER)
def test_a_config_that_transformers_5_wrote_gains_the_older_spelling(family):
    config = AutoConfig.for_model(family, dtype="bfloat16", **SIZES, **json.loads(json.dumps(OLDER[family])))
    written = narrower(json.loads(config.to_json_string()))
    assert {key: written[key] for key in OLDER[family]} == OLDER[family]
    assert written["torch_dtype"] == "bfloat16"


def test_a_size_that_was_implied_is_stated_once_it_no_longer_is():
    written = narrower({"model_type": "llama"} | SIZES, LayerShape(3, 3, 88))
    assert (written["head_dim"], written["num_attention_heads"]) == (8, 3)


@pytest.mark.filterwarnings("ignore:`rope_scaling` is deprecated")
@pytest.mark.parametrize("nested", [False, True])
def test_a_language_models_sizes_are_edited_wherever_the_source_has_them(nested):
    text = SIZES | {"num_key_value_heads": 2, "rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}}
    fields = {"model_type": "qwen2_5_vl", "vision_config": {"depth": 1, "out_hidden_size": 48}} | text
    written = narrower(fields | {"text_config": text} if nested else fields)
    edited = text | {"intermediate_size": 80}
    assert written.pop("architectures")
    assert written == fields | edited | ({"text_config": edited} if nested else {})


@pytest.mark.parametrize("family", ["gemma3", "qwen2_5_vl"])
def test_tensors_keep_their_published_names(family, tmp_path):
    source = tiny.save(tiny.model(family) if family == "gemma3" else tiny_vision.model(family), tmp_path / "source")
    names = {name.replace("vision_tower.vision_model.", "vision_tower.") for name in tensors(source)}
    written = tensors(pruned(source, tmp_path / "out"))
    assert written.keys() == {name.replace("vision_tower.", "vision_tower.vision_model.") for name in names}


def test_the_export_of_a_released_checkpoint_states_rope_theta(released, tmp_path):
    export_model(released / "stopped-recover", tmp_path / "out", pad="stock")
    written = read_json(tmp_path / "out" / "config.json")
    assert (written["rope_theta"], written["torch_dtype"]) == (10000, "float32")


def test_mistral_with_layer_types_is_the_model_that_transformers_loads(tmp_path):
    source = tiny.save(tiny.model("mistral"), tmp_path / "source")
    all_sliding = stock_logits(source)
    edit_json(source / "config.json", layer_types=["full_attention", "sliding_attention", "full_attention"])
    assert not torch.allclose(stock_logits(source), all_sliding, atol=1e-2)
    torch.testing.assert_close(our_logits(source), stock_logits(source))
    written = read_json(pruned(source, tmp_path / "out", without_layer=0) / "config.json")
    assert (written["model_type"], written["architectures"]) == ("mistral", ["MistralForCausalLM"])
    assert written["layer_types"] == ["sliding_attention", "full_attention"]


def test_gemma_2_loads_with_its_cap_by_default(tmp_path):
    out = pruned(tiny.save(tiny.model("gemma2"), tmp_path / "source"), tmp_path / "out")
    assert read_json(out / "config.json")["_attn_implementation"] == "eager"
    torch.testing.assert_close(stock_logits(out), stock_logits(out, attn_implementation="eager"))


def test_what_training_left_is_not_passed_on(folder, tmp_path):
    edit_json(folder / "config.json", use_cache=False, attn_implementation="flash_attention_2", return_dict=False)
    edit_json(folder / "generation_config.json", use_cache=False)
    loaded = AutoModelForCausalLM.from_pretrained(pruned(folder, tmp_path / "out"))
    assert loaded(IDS).past_key_values is not None
    assert loaded.generation_config.use_cache is not False


def test_nothing_private_is_passed_on(folder, tmp_path):
    edit_json(folder / "config.json", _name_or_path="secret/base", trained_on="/home/secret/data.jsonl")
    edit_json(folder / "tokenizer_config.json", name_or_path="secret", vocab_file="../secret/v", pad_token="/a/b")
    processor = {"image_processor": {"_name_or_path": "C:\\secret\\a", "size": 3}}
    (folder / "processor_config.json").write_text(json.dumps(processor))
    for stray in "tokenizer_notes.txt", "chat_template.jinja.bak", "old_processor_config.json":
        (folder / stray).write_text("secret")
    (folder / "tokenizer.model").write_bytes(b"pieces")
    out = pruned(folder, tmp_path / "out")
    assert not [path.name for path in out.iterdir() if b"secret" in path.read_bytes()]
    assert read_json(out / "tokenizer_config.json")["pad_token"] == "/a/b"
    assert read_json(out / "processor_config.json") == {"image_processor": {"size": 3}}
    assert (out / "tokenizer.model").read_bytes() == b"pieces"


@pytest.mark.parametrize("name", ["/home/secret/base", "../secret/base", "secret/base"])
def test_a_history_names_no_folder(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "secret" / "base").mkdir(parents=True)
    history = History.of(name, "mask", {"data": ["/home/secret/a.jsonl"], "kl": 1})
    assert history == History("base", False, "mask", {"data": [], "kl": 1, "teacher": "base"})


def test_a_per_layer_folder_serves_pipelines_and_classifiers_quietly(folder, tmp_path, caplog, monkeypatch):
    out = pruned(folder, tmp_path / "quiet", uniform=False)
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    # As in a process that has neither imported dsprune nor been warned before.
    monkeypatch.setattr(logging.getLogger("transformers.integrations.heterogeneity.configuration_utils"), "filters", [])
    monkeypatch.setattr(logging.Logger, "warning_once", logging.Logger.warning)
    generator = transformers.pipeline("text-generation", out, trust_remote_code=True)
    assert not [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]
    assert generator("Ada", max_new_tokens=2)[0]["generated_text"].startswith("Ada")
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(out, trust_remote_code=True)
    torch.testing.assert_close(classifier.model(IDS)[0], generator.model.model(IDS)[0])
    assert classifier(IDS).logits.shape == (1, 2)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"intermediate_size": 10**9}, "intermediate_size 1,000,000,000, and dsprune takes from 1 to 1,048,576"),
        ({"num_hidden_layers": 10**6}, "from 1 to 512"),
        ({"num_attention_heads": 0}, "num_attention_heads 0"),
        ({"num_labels": 10**9}, "num_labels"),
        ({"model_type": "gemma3", "text_config": {"num_hidden_layers": 10**9}}, "from 1 to 512"),
        ({"layer_shapes": [{"heads": 1, "kv_heads": 1, "ffn": 10**9}]}, "ffn 1,000,000,000"),
        ({"num_hidden_layers": 500, "intermediate_size": 10**6}, "the limit is 16,777,216"),
        ({"notes": " " * 2**24}, "larger than 16 MiB"),
        ({"hidden_act": "SILU"}, "does not know the value 'SILU'"),
        ({"sliced_format_version": 2}, "newer dsprune"),
    ],
)
def test_a_config_beyond_the_limits_or_unknown_is_refused(changes, words, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | SIZES | changes))
    with pytest.raises(UserError, match=words):
        open_architecture(str(tmp_path))


def test_a_config_saved_with_a_byte_order_mark_gives_the_same_model(folder, tmp_path):
    expected, path = open_model(str(folder)).architecture.fields(), folder / "config.json"
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    export_model(folder, tmp_path / "out")
    assert read_json(tmp_path / "out" / "config.json") == expected
