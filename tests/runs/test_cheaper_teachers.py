"""The cache of the teacher's likeliest tokens, and the FP8 teacher."""

import pytest
import torch
from safetensors.torch import load_file

import dsprune
from dsprune.distill import fp8, pair
from tests import ranks, tiny
from tests.runs.prune_each import prune_each
from tests.runs.reading import held_out_kl, load, scalars

JOB = {"method": "digs", "sparsity": 0.5, "tokens": 20 * 256, "batch_tokens": 256, "seq_len": 64, "own_text": 0}
JOB |= {"dtype": "float32", "micro_batch": 3, "train.validation_tokens": 512, "train.eps": 1e-6}


def test_a_repeated_run_skips_the_teacher_and_ends_the_same_on_any_layout(trained, chats, text, tmp_path, monkeypatch):
    job = JOB | {"model": str(trained), "data": [str(chats), str(text)], "train.top_k": 8}
    job["train.teacher_cache"] = str(tmp_path / "cache")
    dsprune.prune(out=tmp_path / "first", **job)
    layouts = {"read": {}, "split": {"tp": 2, "train.teacher_cache": str(tmp_path / "other")}}
    ranks.run(2, tmp_path / "log", prune_each, [job | {"out": str(tmp_path / k)} | v for k, v in layouts.items()])
    first, *others = (list(scalars(tmp_path / name)["train/loss"].values())[:8] for name in ("first", *layouts))
    assert others == [pytest.approx(first, rel=0.01, abs=1e-5)] * 2
    monkeypatch.setattr(pair, "likeliest", None)
    dsprune.prune(out=tmp_path / "second", **job)
    weights = (load_file(tmp_path / run / "model/model.safetensors") for run in ("first", "second"))
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    with pytest.raises(dsprune.UserError, match="made with another teacher"):
        dsprune.prune(out=tmp_path / "third", teacher=tiny.save(tiny.model(), tmp_path / "teacher"), **job)
    with pytest.raises(dsprune.UserError, match="holds other files"):
        dsprune.prune(out=tmp_path / "fourth", **job | {"train.teacher_cache": str(trained)})


def test_fp8_products_are_close_however_unequal_the_tokens_and_outputs():
    torch.manual_seed(0)
    inputs, weight = torch.randn(2, 8, 64) * torch.logspace(-4, 4, 8)[:, None], torch.randn(32, 64)
    inputs, weight = inputs.bfloat16(), (weight * torch.logspace(-2, 2, 32)[:, None]).bfloat16()
    scale = inputs.float().norm(dim=-1, keepdim=True) * weight.float().norm(dim=-1) / 8
    error = (fp8.linear(inputs, weight, None) - inputs.float() @ weight.float().T) / scale
    assert 0.01 < error.std() < 0.06


def test_an_fp8_teacher_teaches_and_the_exact_one_judges(trained, text, tmp_path):
    job = JOB | {"data": text, "dtype": "bfloat16", "train.validation_tokens": 8192, "train.dense_steps": 1}
    summary = dsprune.prune(trained, out=tmp_path / "run", **job | {"train.fp8_teacher": True})
    assert 1e-6 < scalars(tmp_path / "run")["train/loss"][1] < 0.01  # the student is still the teacher
    assert summary["kl"] == pytest.approx(held_out_kl(load(tmp_path / "run/model"), trained, tmp_path / "run"), rel=0.1)
