"""`--from CHECKPOINT`."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import dsprune
from dsprune.cli import main
from dsprune.distill.checkpoint import Checkpoint
from dsprune.forking import settings_from
from tests import tiny
from tests.runs.reading import scalars, snapshot

STEP = 128


@pytest.fixture(scope="module")
def parent(trained, text, tmp_path_factory):
    run = tmp_path_factory.mktemp("forks") / "parent"
    options = {"seq_len": 32, "batch_tokens": STEP, "checkpoint_every": 10, "runtime.keep_checkpoints": 9}
    options |= {"cocurve.refit_tokens": 1024, "train.validation_tokens": 256, "milestones": [0.2], "own_text": 0}
    dsprune.prune(trained, data=text, out=run, method="cocurve+digs", sparsity=0.5, tokens=40 * STEP, **options)
    return run


def at(run, step):
    return max(run.glob(f"checkpoints/step-{step:09}*"))


def row_of(checkpoint):
    return Checkpoint.open(checkpoint).state["progress"]["row"]


def test_a_fork_with_no_change_ends_as_its_parent(parent, tmp_path):
    before = snapshot(parent)
    moved = shutil.copytree(at(parent, 10), tmp_path / "moved")
    main(["prune", "--from", str(moved), "--out", str(tmp_path / "run")])
    weights = (load_file(run / "model/model.safetensors") for run in (tmp_path / "run", parent))
    torch.testing.assert_close(*weights, atol=0, rtol=0)
    assert snapshot(parent) == before
    assert not (tmp_path / "run/cocurve").exists()
    assert not (tmp_path / "run/milestones").exists()
    shutil.rmtree(moved)
    shutil.rmtree(tmp_path / "run/model")
    main(["prune", "--from", str(moved), "--out", str(tmp_path / "run")])
    assert (tmp_path / "run/model").exists()


def test_a_new_budget_and_learning_rate_move_the_cut_and_keep_the_place(parent, tmp_path):
    summary = dsprune.prune(fork=at(parent, 10), out=tmp_path, tokens=60 * STEP, train={"lr": 1e-4})
    assert (summary["steps"], summary["resumed_from_step"]) == (60, 10)
    assert summary["cut_step"] == 30
    assert scalars(tmp_path)["train/lr"][11] == pytest.approx(1e-4)
    assert row_of(at(tmp_path, 60)) == row_of(at(parent, 10)) + 50 * 4


def test_the_parents_command_with_a_larger_budget_keeps_its_rows(parent, trained, text, tmp_path):
    dsprune.prune(trained, data=text, fork=at(parent, 30), out=tmp_path, tokens=42 * STEP)
    assert row_of(at(tmp_path, 42)) == row_of(at(parent, 30)) + 12 * 4
    assert not (tmp_path / "own-text").exists()


def test_a_dry_run_secures_the_checkpoint_and_rehearses_what_is_left(parent, tmp_path):
    moved = shutil.copytree(at(parent, 30), tmp_path / "moved")
    result = dsprune.prune(fork=moved, out=tmp_path / "run", dry_run=True)
    assert result["tokens_per_second"].keys() == {"in recovery"}
    hours = [dsprune.plan(fork=moved, tokens=steps * STEP)["hours"] for steps in (60, 90)]
    assert hours[1] == pytest.approx(2 * hours[0])
    shutil.rmtree(moved)
    assert dsprune.prune(fork=moved, out=tmp_path / "run")["resumed_from_step"] == 30
    assert not (tmp_path / "run/parent").exists()


def test_a_finished_run_goes_on_with_other_data(parent, tmp_path):
    (tmp_path / "more.jsonl").write_text("".join(json.dumps({"text": t}) + "\n" for t in tiny.sentences(300, seed=5)))
    options = {"data": tmp_path / "more.jsonl", "own_text": 0, "train.warmup_steps": 4}
    summary = dsprune.prune(fork=at(parent, 40), out=tmp_path / "run", tokens=60 * STEP, **options)
    assert summary["layers"] == json.loads((parent / "summary.json").read_text())["layers"]
    assert row_of(at(tmp_path / "run", 60)) == 20 * 4
    rates = scalars(tmp_path / "run")["train/lr"]
    assert rates[41] < rates[44] > rates[60]


def test_a_fork_may_fix_the_gate_gradient_norm(parent, tmp_path):
    dsprune.prune(fork=at(parent, 10), out=tmp_path, digs={"c_g": 0.123})
    assert scalars(tmp_path)["gates/c_g"][11] == pytest.approx(0.123, rel=0.05)
    assert settings_from({"fork": at(tmp_path, 10), "out": "other"}).digs.c_g == 0.123
    assert settings_from({"fork": at(tmp_path, 10), "out": "other", "digs.c_g": None}).digs.c_g is None


@pytest.mark.parametrize(
    ("step", "changes", "said"),
    [
        (40, {}, "leaves too few"),
        (10, {"sparsity": 0.6}, "cannot change sparsity"),
        (10, {"train.freeze_embeddings": False}, "cannot change train.freeze_embeddings"),
        (30, {"milestones": 0.45}, "already past"),
    ],
)
def test_what_a_fork_cannot_do_is_refused(parent, tmp_path, step, changes, said):
    with pytest.raises(dsprune.UserError, match=said):
        dsprune.prune(fork=at(parent, step), out=tmp_path / "run", **changes)
    assert not (tmp_path / "run").exists()


def test_a_wrong_folder_model_or_damaged_checkpoint_is_named(parent, tmp_path):
    with pytest.raises(dsprune.UserError, match="is not a checkpoint"):
        dsprune.prune(fork=parent, out=tmp_path / "run")
    with pytest.raises(dsprune.UserError, match="is not the model"):
        dsprune.prune(tiny.save(tiny.model(), tmp_path / "other"), fork=at(parent, 10), out=tmp_path / "run")
    damaged = shutil.copytree(at(parent, 10), tmp_path / "damaged")
    (damaged / "exp_avg-00000.safetensors").write_bytes(b"")
    with pytest.raises(dsprune.UserError, match=r"exp_avg-00000\.safetensors does not match"):
        dsprune.prune(fork=damaged, out=tmp_path / "run")
    assert dsprune.prune(fork=at(parent, 30), out=tmp_path / "run")["resumed_from_step"] == 30
