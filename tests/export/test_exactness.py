"""An export whose answers could differ from the model's is refused, unless that is accepted."""

import json
import stat

import pytest
from tokenizers import normalizers
from transformers import LlamaTokenizer

import dsprune
from dsprune.errors import UserError
from dsprune.export import gguf, vllm
from tests import tiny, tiny_vision
from tests.export.gguf_models import byte_level, opened, pieces, saved
from tests.export.test_gguf import longrope


def normalizing():
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    return tokenizer


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("mistral", {"sliding_window": 32}, "no sliding window"),
        ("phi3", longrope(1), "long rotary factors"),
        ("qwen2_5_vl", {}, "without the image encoder"),
        ("smolvlm", {}, "tiles images"),
        ("llama", {"tokenizer": normalizing()}, "NFC"),
        ("llama", {"tokenizer": byte_level("tekken"), "vocab_size": 1600}, "combining marks"),
        ("llama", {"tokenizer": LlamaTokenizer(*pieces()), "vocab_size": 1600}, "follows a special token"),
    ],
)
def test_a_gguf_that_would_answer_otherwise_is_refused(family, changes, words, tmp_path):
    dense = saved(tmp_path / "dense", family, **changes)
    with pytest.raises(UserError, match=f"(?s){words}.*add --inexact"):
        dsprune.export_model(dense, tmp_path / "model.gguf")
    assert list(tmp_path.iterdir()) == [dense]
    result = dsprune.export_model(dense, tmp_path / "model.gguf", inexact=True, check=False)
    assert words in " ".join(result["notes"])


def test_a_window_as_long_as_the_context_changes_nothing(tmp_path):
    assert gguf.differences(opened(tmp_path, "mistral", sliding_window=64, max_position_embeddings=64)) == []


@pytest.mark.parametrize(
    ("family", "options", "words"),
    [("mistral", {"runtimes": "gguf"}, "no sliding window"), ("qwen3", {"runtimes": "vllm"}, "bias of o_proj")],
)
def test_a_run_for_such_a_runtime_is_refused_before_it_begins(family, options, words, text, tmp_path):
    dense = tiny.save(tiny.model(family), tmp_path / "dense")
    job = {"sparsity": 0.3, "shape": "uniform", "data": text, "seq_len": 64, "own_text": 0, "out": tmp_path / "run"}
    with pytest.raises(UserError, match=f"(?s){words}.*export.inexact=true"):
        dsprune.prune(dense, **job | options)
    assert not (tmp_path / "run").exists()
    small = {"cocurve.curvature_tokens": 256, "cocurve.refit_tokens": 512, "export.inexact": True}
    assert dsprune.prune(dense, **job | options | small)["sparsity"] == pytest.approx(0.3, abs=0.05)


def test_vllm_needs_the_images_mean_to_be_stated(tmp_path):
    model = opened(tmp_path, "qwen2_5_vl")
    (tmp_path / "processor_config.json").unlink(missing_ok=True)
    (settings := tmp_path / "preprocessor_config.json").write_text('{"image_std": [1, 1, 1]}')
    assert "does not normalize images" in vllm.differences(model, per_layer=False)[0]
    settings.write_text('{"image_mean": [0, 0, 0], "image_std": [1, 1, 1]}')
    assert vllm.differences(model, per_layer=False) == []


def test_a_checkpoint_is_exported_with_the_one_tile_that_it_was_scored_on(tmp_path):
    dense, data = saved(tmp_path / "dense", "idefics3"), tiny_vision.conversations(tmp_path, 60)
    job = {"method": "digs", "sparsity": 0.3, "tokens": 2600, "batch_tokens": 160, "seq_len": 160, "own_text": 0}
    dsprune.prune(dense, data=data, out=tmp_path / "run", dtype="float32", **job)
    dsprune.export_model(max(tmp_path.glob("run/checkpoints/step-*")), tmp_path / "out", check=False)
    source, exported = (
        json.loads((each / "preprocessor_config.json").read_text()) for each in (dense, tmp_path / "out")
    )
    assert (source["do_image_splitting"], exported["do_image_splitting"]) == (True, False)


@pytest.mark.parametrize("format", ["megatron", "gguf"])
def test_what_is_uploaded_follows_the_umask_and_names_no_path(format, tmp_path):
    dense = saved(tmp_path / "private-place" / "dense")
    (mask := dense.with_name("mask.json")).write_text('{"format_version": 1, "remove": {"layers": [1]}}')
    dsprune.export_model(dense, out := tmp_path / "out", format=format, mask=mask, check=False)
    for path in filter(lambda path: path.is_file(), [out, *out.rglob("*")]):
        assert stat.S_IMODE(path.stat().st_mode) == stat.S_IMODE(mask.stat().st_mode)
        assert b"private-place" not in path.read_bytes()
