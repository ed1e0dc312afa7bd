"""Whole runs on a CUDA device, against the same on the CPU and against stock transformers."""

import json
import sys

import pytest
import torch
from safetensors.torch import load_file

import dsprune
from dsprune.distill import fp8
from dsprune.models.families import FAMILIES
from dsprune.parallel import blocks
from tests import launch, tiny
from tests.every_family import job_for
from tests.runs.reading import block_weights, held_out_kl, load, rewind, scalars
from tests.runs.test_shrinking import JOB as SHRINKING

pytestmark = pytest.mark.gpu

COCURVE = {"sparsity": 0.4, "seq_len": 64, "own_text": 0}
TRAINING = COCURVE | {"tokens": 24 * 256, "batch_tokens": 256, "micro_batch": 2}
DIGS = TRAINING | {"method": "digs"}
PUBLISHED = COCURVE | {"cocurve.curvature_tokens": 512, "published.protected_layers": 0, "published.ffn_groups": 8}
JOBS = {
    "rounds": COCURVE,
    "ablation": PUBLISHED | {"published.repair": "obs"},
    "backward": PUBLISHED | {"published.route": "backward", "published.repair": "refine"},
    "digs": DIGS | {"train.freeze_embeddings": False},
    "both": TRAINING | {"method": "cocurve+digs", "runtime.recompute": True, "runtime.frugal": True},
}


def weights(run):
    return load_file(run / "model/model.safetensors")


@pytest.mark.parametrize("name", JOBS)
def test_float32_agrees_with_the_cpu(name, trained, text, tmp_path):
    job = JOBS[name] | {"model": str(trained), "data": str(text), "dtype": "float32"}
    on_cpu = json.dumps([job | {"out": str(tmp_path / "cpu")}])
    launch.run(sys.executable, "-m", "tests.runs.prune_each", on_cpu, env=launch.ON_CPU)
    summary = dsprune.prune(out=tmp_path / "cuda", **job)
    assert summary["kl"] == pytest.approx(json.loads((tmp_path / "cpu/summary.json").read_text())["kl"], rel=0.01)
    torch.testing.assert_close(weights(tmp_path / "cuda"), weights(tmp_path / "cpu"), atol=5e-3, rtol=0)


@pytest.mark.parametrize("name", JOBS)
def test_bfloat16_reports_the_truth_on_conversations(name, trained, chats, tmp_path):
    summary = dsprune.prune(trained, data=chats, out=tmp_path, **JOBS[name])
    assert 1 - block_weights(load(tmp_path / "model")) / block_weights(load(trained)) == pytest.approx(0.4, abs=0.03)
    assert dsprune.evaluate(tmp_path, dtype="float32")["kl"] == pytest.approx(summary["kl"], rel=0.1, abs=2e-3)


@pytest.mark.parametrize(
    "change",
    [{"runtime.compile": "always"}, {"ds_config": launch.ROOT / "ds_configs/zero3-offload.json"}],
    ids=["compiled", "offloaded"],
)
def test_compiling_and_offloading_change_no_step(change, trained, text, tmp_path):
    job = DIGS | {"data": text, "dtype": "float32", "layers": 2, "hidden_size": 42, "sparsity": 0.55}
    dsprune.prune(trained, out=tmp_path / "plain", **job)
    dsprune.prune(trained, out=tmp_path / "changed", **job | change)
    for curve in "train/loss", "train/grad_norm", "gates/sparsity":
        assert scalars(tmp_path / "changed")[curve] == pytest.approx(scalars(tmp_path / "plain")[curve], 0.01, 1e-5)


@pytest.mark.parametrize("step", [8, 16], ids=["with gates", "in recovery"])
def test_a_resumed_run_ends_as_the_first_did(step, trained, text, tmp_path):
    job = DIGS | {"data": text, "checkpoint_every": 8, "runtime.keep_checkpoints": 9}
    dsprune.prune(trained, out=tmp_path / "first", **job)
    rewind(tmp_path / "first", tmp_path / "second", step)
    assert dsprune.prune(trained, out=tmp_path / "second", **job)["resumed_from_step"] == step
    torch.testing.assert_close(weights(tmp_path / "second"), weights(tmp_path / "first"), atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_family_writes_its_own_text(family, tmp_path):
    dense = tiny.save(tiny.model(family), tmp_path / "dense", tiny.tokenizer(tiny.CHAT_TEMPLATE))
    summary = dsprune.prune(dense, out=tmp_path / "run", **TRAINING | {"own_text": 1})
    assert dsprune.evaluate(tmp_path / "run")["kl"] == pytest.approx(summary["kl"], rel=0.1)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_cut_in_depth_and_width_and_fine_tuned(family, text, tmp_path):
    job = job_for(family, tmp_path, text) | {"dtype": "bfloat16", "tokens": 25 * 192, "sft.tokens": 4 * 192}
    summary = dsprune.prune(out=tmp_path / "run", **job | {"train.validation_tokens": 4096})
    assert dsprune.evaluate(tmp_path / "run", dtype="float32")["kl"] == pytest.approx(summary["kl"], rel=0.1)


def test_layers_that_share_a_compiled_graph_train_as_eager_ones_do(trained, chats, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "_MOST_SHAPES", 1)
    job = TRAINING | {"data": chats, "dtype": "float32", "runtime.recompute": True, "align": 8, "sparsity": 0.33}
    for policy in "never", "always":
        dsprune.prune(trained, out=tmp_path / policy, **job | {"runtime.compile": policy})
    assert scalars(tmp_path / "always")["train/loss"] == pytest.approx(scalars(tmp_path / "never")["train/loss"], 0.02)


def test_a_student_shrinks_and_its_checkpoints_are_exported(trained, text, tmp_path):
    summary = dsprune.prune(trained, data=text, out=tmp_path / "run", **SHRINKING | {"dtype": "bfloat16"})
    assert max(scalars(tmp_path / "run")["gates/sliced_out"].values()) > 0.3
    dsprune.export_model(next(tmp_path.glob("run/checkpoints/*-prune-end")), tmp_path / "cut")
    assert block_weights(load(tmp_path / "cut")) == block_weights(load(tmp_path / "run/model"))
    assert summary["kl"] < 0.05


@pytest.mark.parametrize("policy", ["never", "always"])
def test_cheaper_teachers_teach_as_well(policy, trained, text, tmp_path):
    job = DIGS | {"data": text, "runtime.compile": policy, "train.teacher_cache": tmp_path / "cache"}
    first, second = (dsprune.prune(trained, out=tmp_path / n, **job | {"train.fp8_teacher": True})["kl"] for n in "ab")
    assert second == pytest.approx(first, rel=0.1)
    assert first < 1.5 * dsprune.prune(trained, out=tmp_path / "exact", data=text, **DIGS)["kl"]


def test_fp8_kernels_give_the_numbers_of_the_cpu():
    inputs, weight = torch.randn(2, 24, 64).bfloat16(), torch.randn(32, 64).bfloat16()
    found = fp8.linear(inputs.cuda(), weight.cuda(), None).cpu()
    torch.testing.assert_close(found, fp8.linear(inputs, weight, None), atol=0.2, rtol=0.02)


def test_a_dry_run_and_the_plan_agree_on_the_card(trained, text, tmp_path):
    job = JOBS["both"] | {"data": text}
    rehearsed, planned = (
        dsprune.prune(trained, out=tmp_path, dry_run=True, **job),
        dsprune.plan(trained, device="here", **job),
    )
    assert rehearsed["tokens_per_second"].keys() == {"with gates", "in recovery"}
    assert rehearsed["available_bytes"] == planned["available_bytes"] == torch.cuda.mem_get_info()[1]
    assert rehearsed["planned_memory_bytes"] == pytest.approx(sum(planned["memory_bytes"].values()))


def test_the_launcher_runs_the_command(trained, text, tmp_path):
    words = f"prune {trained} --sparsity 0.4 --tokens 6k --seq-len 64 --batch-tokens 256 --data {text} --out {tmp_path}"
    launcher = sys.executable, "-m", "deepspeed.launcher.runner", *launch.launcher(1)[1:]
    launch.run(*launcher, "--module", "dsprune", *words.split())
    reported = json.loads((tmp_path / "summary.json").read_text())["kl"]
    assert reported == pytest.approx(held_out_kl(load(tmp_path / "model"), trained, tmp_path), rel=0.1, abs=2e-3)
