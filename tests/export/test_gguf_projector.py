"""Image encoders in the real llama.cpp, beside stock transformers."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from PIL import Image

from dsprune.errors import UserError
from dsprune.export.gguf import check, has_projector, llama_cpp, projector, write
from dsprune.export.gguf.checking import relative_error
from dsprune.export.hf import export_hf
from dsprune.units.padding import pad_model
from tests import tiny_vision
from tests.export.gguf_models import cut, needs_llama_cpp, opened

MEAN, STD = [0.4, 0.5, 0.6], [0.3, 0.2, 0.25]


def seeing(folder, family):
    """Its images are one tile, so that nothing is resized."""
    model = opened(folder, family)
    if family != "gemma3":
        words = tiny_vision.tokenizer("idefics3")
        words.add_tokens(["\n\n"])  # llama.cpp looks it up
        words.save_pretrained(folder)
    settings = {"image_mean": MEAN, "image_std": STD, "size": {"longest_edge": tiny_vision.TILE}}
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    if family == "gemma3":  # whose projection starts as zeros
        torch.manual_seed(0)
        name = "model.multi_modal_projector.mm_input_projection_weight"
        weight = torch.randn(model.weights.shapes[name])
        return replace(model, weights=model.weights.changed({name: lambda _: weight}))
    return model


@needs_llama_cpp
@pytest.mark.parametrize("family", ["idefics3", "smolvlm", "gemma3"])
@torch.no_grad()
def test_a_pruned_tower_gives_the_same_features(family, tmp_path):
    model = cut(seeing(tmp_path / "source", family), hidden_size=40)
    if family == "smolvlm":  # as wide as the encoder
        model = pad_model(model, model.architecture.layers, [max(32, each) for each in model.architecture.vision_ffn])
        assert 32 in model.architecture.vision_ffn
    files = tmp_path / "model.gguf", tmp_path / "mmproj.gguf"
    assert "text only" not in " ".join(write(model, *files))
    size = model.architecture.config.vision_config.image_size
    colours = torch.randint(256, (size, size, 3), dtype=torch.uint8, generator=torch.manual_seed(0))
    pixels = ((colours / 255 - torch.tensor(MEAN)) / torch.tensor(STD)).permute(2, 0, 1)[None]
    export_hf(model, tmp_path / "hf")
    stock = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "hf", trust_remote_code=True)
    expected = stock.model.get_image_features(pixels if family == "gemma3" else pixels[None], return_dict=True)
    found = llama_cpp.image_features(*files, Image.fromarray(colours.numpy()))
    assert relative_error(found, expected.pooler_output[0][0, :16]) < 3e-3


@needs_llama_cpp
def test_the_check_catches_a_wrong_projector(tmp_path, monkeypatch):
    model, files = seeing(tmp_path, "idefics3"), (tmp_path / "model.gguf", tmp_path / "mmproj.gguf")
    write(model, *files)
    assert "an image's features within" in check(model, *files)
    monkeypatch.setitem(projector._RENAMES, "post_layernorm", "v.ignored")
    write(model, *files)
    with pytest.raises(UserError, match="image features are off"):
        check(model, *files)


def test_qwens_tower_is_refused_before_anything_is_written(tmp_path):
    model = opened(tmp_path, "qwen2_5_vl")
    assert not has_projector(model.architecture)
    with pytest.raises(UserError, match="Only the image encoders of SmolVLM and Gemma 3"):
        write(model, tmp_path / "model.gguf", tmp_path / "mmproj.gguf")
    assert not list(tmp_path.glob("*.gguf"))
