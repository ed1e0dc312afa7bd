"""Every format keeps each tensor's type, unless --dtype names one."""

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file

import dsprune
from dsprune.export.gguf.llama_cpp import RESULTS, is_installed
from tests.export.gguf_models import saved


def mixed(folder, family="llama"):
    """Embeddings and norms in float32, beside blocks in bfloat16."""
    path = saved(folder, family) / "model.safetensors"
    tensors = {name: each.bfloat16() if "proj" in name else each.clone() for name, each in load_file(path).items()}
    save_file(tensors, path, {"format": "pt"})
    return tensors


@pytest.mark.parametrize("family", ["llama", "gemma"])
def test_mixed_types_come_back_from_megatron(family, tmp_path):
    tensors = mixed(tmp_path / "dense", family)
    dsprune.export_model(tmp_path / "dense", tmp_path / "megatron", format="megatron", check=False)
    dsprune.export_model(tmp_path / "megatron", tmp_path / "back")
    torch.testing.assert_close(load_file(tmp_path / "back/model.safetensors"), tensors, atol=0, rtol=0)


@pytest.mark.parametrize(("dtype", "table", "block"), [(None, "F32", "BF16"), ("float16", "F16", "F16")])
def test_mixed_types_in_a_gguf(dtype, table, block, tmp_path):
    mixed(tmp_path / "dense")
    result = dsprune.export_model(tmp_path / "dense", tmp_path / "model.gguf", dtype=dtype)
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    assert (types["token_embd.weight"], types["blk.1.ffn_up.weight"]) == (table, block)
    assert ("logits within" in result["checked"]) == is_installed(RESULTS)


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
def test_mixed_types_in_a_folder(dtype, tmp_path):
    tensors = mixed(tmp_path / "dense")
    result = dsprune.export_model(tmp_path / "dense", tmp_path / "out", dtype=dtype)
    expected = {name: each.bfloat16() if dtype else each for name, each in tensors.items()}
    torch.testing.assert_close(load_file(tmp_path / "out/model.safetensors"), expected, atol=0, rtol=0)
    assert ("rounded" in result["checked"]) == bool(dtype)
