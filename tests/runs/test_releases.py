"""What users stored with release 0.1.0 opens whole. The fixtures have also moved since they were written."""

import json

import pytest
import torch
from safetensors.torch import load_file

import dsprune
from dsprune.cli import main
from dsprune.data import Corpus
from dsprune.distill.pair import Pair
from dsprune.settings_file import read_settings_file
from tests import tiny
from tests.runs.reading import block_weights, kl, load, snapshot
from tools.release_fixtures import CALIBRATION, COMMON, EVERY_STAGE, TRAINING

UNSEEN = tiny.tokenizer(adds_bos=True)("</s><s>".join(tiny.sentences(60, seed=9)), return_tensors="pt").input_ids
UNSEEN = torch.cat([torch.zeros(32, 1, dtype=torch.long), UNSEEN[0, 1 : 1 + 32 * 63].view(32, 63)], 1)


@pytest.fixture(autouse=True)
def here(released, monkeypatch):
    monkeypatch.chdir(released)


def loss_of(folder):
    return kl(load(folder), load("dense"), UNSEEN)


def weights(folder):
    return load_file(f"{folder}/model.safetensors")


def assert_same_weights(folder, other):
    torch.testing.assert_close(weights(folder), weights(other), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("stage", "step"), [("dense", 4), ("prune", 8), ("cut", 20), ("recover", 20), ("sft", 32)], ids=lambda each: each
)
def test_a_run_stopped_in_training_resumes_to_a_sound_model(stage, step, capsys):
    summary = dsprune.prune(out=f"stopped-{stage}", **EVERY_STAGE)
    assert summary["resumed_from_step"] == step
    assert 1 - block_weights(load(f"stopped-{stage}/model")) / block_weights(load("dense")) == pytest.approx(
        0.3, abs=0.005
    )
    assert loss_of(f"stopped-{stage}/model") < 1.25 * loss_of("finished/model")
    assert "BOS" in capsys.readouterr().out


def test_a_run_stopped_between_rounds_resumes_from_them(released):
    measured = snapshot(released / "stopped-cocurve/curvature")
    dsprune.prune(out="stopped-cocurve", **COMMON | CALIBRATION)
    assert snapshot(released / "stopped-cocurve/curvature") == measured
    assert loss_of("stopped-cocurve/model") < 1.25 * loss_of("calibrated/model")


def test_a_finished_run_stays_as_it_is(released):
    before = snapshot(released / "finished/model")
    assert dsprune.prune(out="finished", **EVERY_STAGE) == json.loads((released / "finished/summary.json").read_text())
    assert snapshot(released / "finished/model") == before


def test_a_released_run_notices_a_changed_config(released):
    path = released / "dense/config.json"
    path.write_text(path.read_text().replace('"rope_theta": 10000.0', '"rope_theta": 500000.0'))
    with pytest.raises(dsprune.UserError, match=r"rope_theta was 10000 and is now 500000"):
        dsprune.prune(out="stopped-prune", **EVERY_STAGE)


@pytest.mark.parametrize("checkpoint", ["step-000000011-milestone", "step-000000032-recover-end"])
def test_forks(checkpoint):
    summary = dsprune.prune(fork=f"finished/checkpoints/{checkpoint}", out="fork", tokens=50 * 256)
    assert summary["resumed_from_step"] == int(checkpoint.split("-")[1])
    assert loss_of("fork/model") < 1.25 * loss_of("finished/model")


def test_reports_and_scores(released):
    (released / "finished/report.html").unlink()
    stored = json.loads((released / "finished/summary.json").read_text())
    page = dsprune.write_report("finished", "untrained", "stopped-prune", "cached", out="all.html").read_text()
    assert f"{stored['kl']:.3f}" in page
    assert "not at hand" not in page
    assert dsprune.evaluate("untrained", dtype="float32")["kl"] == pytest.approx(
        json.loads((released / "untrained/summary.json").read_text())["kl"], rel=1e-3
    )
    for run in "calibrated", "cached":  # on packed and indexed data
        rows = Corpus(released / run / "data").held_out(64, 65536)
        expected = kl(load(f"{run}/model"), load("dense"), rows.input_ids, rows.loss_mask)
        assert dsprune.evaluate(run, dtype="float32")["kl"] == pytest.approx(expected, rel=1e-3)


def test_exports():
    for source in "finished", "finished/model", "finished/checkpoints/step-000000042-sft-end":
        dsprune.export_model(source, out=(out := f"from-{len(source)}"))
        assert_same_weights(out, "finished/model")
    dsprune.export_model("megatron", out="from-megatron")
    assert_same_weights("from-megatron", "calibrated/model")
    dsprune.export_model("stopped-prune", out="from-gates", sparsity=0.28)
    assert block_weights(load("from-gates")) / block_weights(load("dense")) == pytest.approx(0.72, abs=0.005)


def test_a_mask_cuts_the_same_shapes():
    main(["export", "dense", "--mask", "finished/mask.json", "--out", "masked"])
    masked, model = weights("masked"), weights("finished/model")
    assert {name: each.shape for name, each in masked.items()} == {name: each.shape for name, each in model.items()}


def test_a_per_layer_model_is_pruned_further():
    dsprune.prune(out="further", **COMMON | CALIBRATION | {"model": "calibrated/model", "data": "indexed"})
    assert block_weights(load("further/model")) / block_weights(load("calibrated/model")) == pytest.approx(
        0.7, abs=0.01
    )


def test_curvature_is_reused(monkeypatch):
    monkeypatch.setattr("dsprune.cocurve.rounds.measure", None)
    dsprune.prune(out="again", curvature="calibrated", **COMMON | CALIBRATION | {"data": "packed"})
    assert loss_of("again/model") < 1.25 * loss_of("calibrated/model")


def test_a_teacher_cache_goes_on_serving_its_teacher(released):
    shards = snapshot(released / "teacher-cache")
    cached = {"method": "digs", "data": "indexed", "train.teacher_cache": "teacher-cache", "train.top_k": 4}
    dsprune.prune(out="again", **COMMON | TRAINING | cached)
    assert shards.items() <= snapshot(released / "teacher-cache").items()
    assert loss_of("again/model") < 1.25 * loss_of("cached/model")


def test_a_budget_gives_the_same_advice_without_new_trials(released, monkeypatch):
    stored = json.loads((released / "budget/budget.json").read_text())
    assert read_settings_file(released / "budget/config.yaml")["digs.c_g"] == pytest.approx(stored["c_g"], rel=0.01)
    monkeypatch.setattr(Pair, "forward", None)
    trials = {"sparsity": 0.9, "batch_tokens": 256, "tokens": 120 * 256, "trial_tokens": 120 * 256}
    assert dsprune.fit_budget(out="budget", **COMMON | trials)["c_g"] == pytest.approx(stored["c_g"])
    assert dsprune.fit_budget(table="budget/trials.csv", tokens=120 * 256)["c_g"] == pytest.approx(
        stored["c_g"], rel=0.01
    )
