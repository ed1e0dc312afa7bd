"""Adapters, against what peft computes with them and what its own merge gives."""

import shutil
import sys

import peft
import pytest
import torch
from peft import LoraConfig

from dsprune import export_model
from dsprune.errors import UserError
from dsprune.models.folder import fetch_description, open_architecture, open_model
from dsprune.models.identity import fingerprint
from dsprune.models.tokenizer import open_tokenizer
from dsprune.stock_check import check_against_stock
from tests import tiny, tiny_vision
from tests.models.folders import CPU, IDS, edit_json, edit_tensors, our_logits, stock_logits, tensors

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
ALL, TABLES = {"target_modules": "all-linear"}, ["embed_tokens", "lm_head"]
PATTERNS = {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"model.layers.1.mlp.up_proj": 40}}
# The llama is tied, and the mistral is not.
ADAPTERS = {
    "rsLoRA, patterns, biases": ("llama", LoraConfig(use_rslora=True, bias="all", **PATTERNS, **ALL)),
    "own biases": ("llama", LoraConfig(lora_bias=True, layers_to_transform=[1])),
    "DoRA": ("mistral", LoraConfig(use_dora=True, target_modules=["v_proj", *TABLES])),
    "embeddings": ("mistral", LoraConfig(target_modules=TABLES)),
    "saved head": ("llama", LoraConfig(modules_to_save=["lm_head", "norm"])),
    "saved table": ("gemma", LoraConfig(modules_to_save=["embed_tokens"])),
    "kept tied": ("llama", LoraConfig(modules_to_save=["embed_tokens"], ensure_weight_tying=True)),
    "some tokens": ("llama", LoraConfig(trainable_token_indices=[int(IDS[0, 0]), 262])),
    "fused": ("phi3", LoraConfig(**ALL)),
    "Conv1D": ("gpt2", LoraConfig(use_dora=True, fan_in_fan_out=True, **ALL)),
    "IA3": ("llama", peft.IA3Config()),
    "LoHa": ("llama", peft.LoHaConfig(target_modules=["q_proj"])),
    "LoKr": ("llama", peft.LoKrConfig(target_modules=["o_proj"])),
}


def adapt(model, config, folder, tokens=None):
    """Saves the model in `base`, and in `adapter` one whose every parameter has moved."""
    tiny.save(model, folder / "base", tiny.tokenizer(tiny.CHAT_TEMPLATE))
    if tokens:
        model.resize_token_embeddings(tokens, mean_resizing=False)
    model.name_or_path = str(folder / "base")
    tuned = peft.get_peft_model(model, config).eval()
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    tuned.save_pretrained(folder / "adapter")
    return tuned


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    with torch.no_grad():
        return folder, adapt(tiny.model(), LoraConfig(**ALL), folder)(IDS).logits


@pytest.fixture
def adapter(saved, tmp_path):
    shutil.copytree(saved[0], tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "adapter" / CONFIG, base_model_name_or_path=str(tmp_path / "base"))
    return tmp_path / "adapter"


@pytest.mark.parametrize("kind", ADAPTERS)
@torch.no_grad()
def test_an_adapter_is_merged_as_peft_merges_it(kind, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("dsprune.models.merging.BLOCK_ELEMENTS", 48 * 50)
    family, config = ADAPTERS[kind]
    expected = adapt(tiny.model(family), config, tmp_path).merge_and_unload()
    model = open_model(name := str(tmp_path / "adapter"))
    torch.testing.assert_close(dict(model.stock_weights), dict(expected.named_parameters()))
    assert open_architecture(name).parameters == expected.num_parameters()
    check_against_stock(name, model, CPU)
    assert "cannot run" not in capsys.readouterr().out


@torch.no_grad()
def test_lora_on_a_tied_table_leaves_the_head_as_it_was_in_training(tmp_path):
    tuned = adapt(tiny.model(), LoraConfig(target_modules=["embed_tokens"]), tmp_path)
    export_model(tmp_path / "adapter", tmp_path / "out")
    torch.testing.assert_close(stock_logits(tmp_path / "out"), tuned(IDS).logits)


@pytest.mark.parametrize("family", ["llama", "mistral"])
@torch.no_grad()
def test_an_adapter_brings_its_larger_vocabulary_and_its_tokenizer(family, tmp_path):
    tuned = adapt(tiny.model(family, vocab_size=260), LoraConfig(), tmp_path, tokens=261)
    words, name = tiny.tokenizer("{{ 'own' }}"), str(tmp_path / "adapter")
    words.add_tokens(["<tool>"])
    words.save_pretrained(name)
    export_model(name, tmp_path / "out")
    torch.testing.assert_close(stock_logits(tmp_path / "out"), tuned(IDS).logits)
    assert open_architecture(name).parameters == tuned.merge_and_unload().num_parameters()
    for opened in open_tokenizer(name), open_tokenizer(str(tmp_path / "out")):
        assert (opened.encode("<tool>"), opened.chat_template) == ([260], "{{ 'own' }}")


@torch.no_grad()
def test_an_adapter_of_a_vision_language_model_is_found_under_older_names(tmp_path, capsys):
    config = LoraConfig(target_modules=["q_proj", "qkv", "up_proj"])
    expected = adapt(tiny_vision.model("qwen2_5_vl"), config, tmp_path).merge_and_unload()
    (tmp_path / "base" / "preprocessor_config.json").write_text("{}")
    check_against_stock(name := str(tmp_path / "adapter"), open_model(name), CPU)
    assert not capsys.readouterr().out

    def older(name):
        return name.replace("model.language_model.", "model.").replace("model.visual.", "visual.")

    edit_tensors(tmp_path / "adapter", lambda stored: {older(key): each for key, each in stored.items()}, WEIGHTS)
    torch.testing.assert_close(dict(open_model(name).stock_weights), dict(expected.named_parameters()))
    assert (fetch_description(name) / "preprocessor_config.json").is_file()


def test_base_and_adapter_in_one_folder_give_a_result_without_adapter_files(adapter, saved, tmp_path, capsys):
    shutil.copytree(tmp_path / "base", adapter, dirs_exist_ok=True)
    shutil.rmtree(tmp_path / "base")
    check_against_stock(str(adapter), open_model(str(adapter)), CPU)
    assert not capsys.readouterr().out
    export_model(adapter, tmp_path / "out")
    assert not list((tmp_path / "out").glob("adapter*"))
    torch.testing.assert_close(stock_logits(tmp_path / "out"), saved[1])


def test_a_relative_base_is_found_from_anywhere_and_lends_its_tokenizer(adapter, saved):
    before = fingerprint(open_model(str(adapter)))
    edit_json(adapter / CONFIG, base_model_name_or_path="./base")
    torch.testing.assert_close(our_logits(adapter), saved[1])
    assert open_tokenizer(str(adapter)).chat_template == tiny.CHAT_TEMPLATE
    assert fingerprint(open_model(str(adapter))) == before
    edit_json(adapter / CONFIG, lora_alpha=9)
    assert fingerprint(open_model(str(adapter))) != before


def test_a_bfloat16_base_stays_bfloat16_and_raises_no_alarm(tmp_path, capsys):
    merged = adapt(tiny.model("gemma2").bfloat16(), LoraConfig(**ALL), tmp_path).merge_and_unload().state_dict()
    check_against_stock(name := str(tmp_path / "adapter"), open_model(name), CPU)
    assert not capsys.readouterr().out
    export_model(name, tmp_path / "out")
    for key, found in tensors(tmp_path / "out").items():
        torch.testing.assert_close(found, merged[key], atol=2e-3, rtol=2**-7)  # peft rounds twice


def test_reading_rows_merges_only_their_blocks_and_each_once(adapter, monkeypatch):
    monkeypatch.setattr("dsprune.models.merging.BLOCK_ELEMENTS", 48 * 10)
    merge, rows = peft.tuners.lora.Linear.merge, []

    def counted(layer, **options):
        rows.append(len(layer.base_layer.weight))
        merge(layer, **options)

    monkeypatch.setattr(peft.tuners.lora.Linear, "merge", counted)
    weights, name = open_model(str(adapter)).weights, "model.layers.0.mlp.up_proj.weight"
    parts = [weights.rows(name, row, row + 1) for row in range(15, 30)]
    assert rows == [10, 10]
    assert torch.equal(torch.cat(parts), weights[name][15:30])


def with_config(**changes):
    return lambda adapter: edit_json(adapter / CONFIG, **changes)


def with_tensors(change):
    return lambda adapter: edit_tensors(adapter, change, WEIGHTS)


REFUSALS = {
    "PREFIX_TUNING": with_config(peft_type="PREFIX_TUNING"),
    "sets alora_invocation_tokens": with_config(alora_invocation_tokens=[1]),
    "init_lora_weights pissa": with_config(init_lora_weights="pissa"),
    "cannot be found.*absent": with_config(base_model_name_or_path="/absent/base"),
    "names no base": with_config(base_model_name_or_path=None),
    "does not fit": with_config(r=4),
    "lacks .*lora_magnitude_vector": with_config(use_dora=True),
    "score.weight": with_tensors(lambda stored: stored | {"base_model.model.score.weight": torch.ones(2, 48)}),
    "ZeRO-3": with_tensors(lambda stored: {key: torch.ones(0) for key in stored}),
    "pickled": lambda adapter: (adapter / WEIGHTS).rename(adapter / "adapter_model.bin"),
    "no adapter_config.json": lambda adapter: (adapter / CONFIG).unlink(),
    "of the adapter .* is quantized": lambda adapter: edit_json(
        adapter.parent / "base" / "config.json", quantization_config={"load_in_4bit": True}
    ),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_what_cannot_be_merged_is_refused_by_name(adapter, words):
    REFUSALS[words](adapter)
    with pytest.raises(UserError, match=words):
        open_model(str(adapter))


def test_without_peft_the_error_says_how_to_install_it(adapter, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(UserError, match="pip install peft"):
        open_model(str(adapter))
