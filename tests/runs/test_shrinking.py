"""A student that loses its closed units on the way ends as one that keeps them does."""

import json
import sys
import time

import pytest
import torch
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode

import dsprune
from dsprune.digs import shrinking
from dsprune.distill import store
from dsprune.distill.checkpoint import Checkpoint
from dsprune.distill.loop import Loop
from dsprune.models.architecture import Architecture
from dsprune.units.goal import Goal
from dsprune.units.selector import select
from tests import ranks, tiny
from tests.runs.prune_each import prune_each
from tests.runs.reading import rewind, scalars

STEPS = 160
JOB = {"method": "digs", "sparsity": 0.65, "tokens": STEPS * 128, "batch_tokens": 128, "seq_len": 32, "own_text": 0}
JOB |= {
    "dtype": "float32",
    "digs": {"prune_share": 0.9, "gate_lr": 0.3},
    "train": {"validation_tokens": 2048, "eps": 1e-6},
}
JOB |= {"checkpoint_every": 20, "runtime": {"keep_checkpoints": 99, "validate_every": 1000}}


@pytest.fixture(scope="module")
def job(trained, text):
    return JOB | {"model": str(trained), "data": str(text)}


@pytest.fixture(scope="module")
def run(job, tmp_path_factory):
    dsprune.prune(out=(folder := tmp_path_factory.mktemp("shrunk")), **job)
    return folder


def first_smaller_step(run):
    return min(step for step, gone in scalars(run)["gates/sliced_out"].items() if gone)


def weights(run):
    return load_file(run / "model/model.safetensors")


def test_it_shrinks_and_goes_on_as_if_it_had_not(run, job, tmp_path):
    whole = dsprune.prune(out=tmp_path, **job | {"digs": job["digs"] | {"shrink": False}})
    ours, theirs, first = scalars(run), scalars(tmp_path), first_smaller_step(run)
    assert max(theirs["gates/sliced_out"].values()) == 0
    assert max(ours["gates/sliced_out"].values()) > 0.3
    for step in range(first, first + 4):  # with other moments, or gates in other places, these would part at once
        assert ours["train/loss"][step] == pytest.approx(theirs["train/loss"][step], rel=0.02)
    assert json.loads((run / "summary.json").read_text())["kl"] < 1.15 * whole["kl"]
    sizes = [next(each.glob("checkpoints/*prune-end/exp_avg-00000*")).stat().st_size for each in (run, tmp_path)]
    assert sizes[0] < 0.7 * sizes[1]


def test_a_resume_on_either_side_of_a_shrinking_changes_no_bit(run, job, tmp_path):
    for name, step in ("just before", first_smaller_step(run) - 1), ("after", 140):
        rewind(run, tmp_path / name, step)
        assert dsprune.prune(out=tmp_path / name, **job)["resumed_from_step"] == step
        torch.testing.assert_close(weights(tmp_path / name), weights(run), atol=0, rtol=0)


def test_it_shrinks_alike_under_zero_3_and_tensor_parallelism(run, job, tmp_path):
    gone = scalars(run)["gates/sliced_out"]
    first = max(gone, key=gone.get)  # after the last shrinking, when one rank has no share of some tensors
    rewind(run, tmp_path / "run", first - 1)
    ranks.run(4, tmp_path / "log", prune_each, [job | {"out": str(tmp_path / "run"), "tp": 2}])
    ours, theirs = scalars(tmp_path / "run"), scalars(run)
    for step in range(first, first + 10):
        for curve in "train/loss", "gates/sliced_out", "gates/sparsity":
            assert ours[curve][step] == pytest.approx(theirs[curve][step], rel=1e-3)


def test_layers_and_width_leave_a_uniform_student_on_the_way(job, tmp_path):
    goal = {"shape": "uniform", "layers": 2, "hidden_size": 36, "milestones": [0.5]}
    summary = dsprune.prune(out=tmp_path, **job | goal)
    student = Checkpoint.open(next(tmp_path.glob("checkpoints/*prune-end"))).student.model.architecture
    assert (len(student.layers), len(set(student.layers))) == (2, 1)
    assert student.hidden_size < 48
    assert summary["sparsity"] == pytest.approx(0.65, abs=0.005)
    assert not summary["needs_remote_code"]


@pytest.mark.parametrize("seed", range(12))
def test_no_open_unit_goes_and_the_goal_stays_in_reach(seed):
    origin = Architecture(tiny.model(("llama", "qwen2", "gpt2")[seed % 3]).config)
    goal = Goal(origin, 0.7, 2, 3 - seed % 2, 48 - 16 * (seed % 4 > 1), uniform=seed >= 6)
    units = goal.units(origin)
    logits = 3 * torch.randn(units.count, generator=torch.manual_seed(seed))
    keep = shrinking.survivors(units, logits, logits > -1, goal)
    needed = units.nested((logits > -1).float()).bool()
    for layer in units.split(needed):
        layer.groups.logical_and_(layer.heads.any(1))
    assert keep[needed].all()
    smaller = goal.units(units.sliced(keep))
    assert smaller.count < units.count
    ours, theirs = (each.sparsity(select(each, each.cost + 1, goal)).item() for each in (smaller, units))
    assert ours == pytest.approx(theirs, abs=0.011)


class Fetches(TorchFunctionMode):
    """Calls that would wait for a GPU: those that read a tensor that came from the model or the gates."""

    READS = frozenset(["item", "tolist", "cpu", "numpy", "nonzero", "__bool__", "__float__", "__int__"])

    def __init__(self):
        super().__init__()
        self.places = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in self.READS and args[0].is_floating_point():
            caller = sys._getframe(1).f_globals["__name__"]
            self.places += [caller] * (caller.startswith("dsprune") and caller != "dsprune.parallel.world")
        return function(*args, **kwargs or {})


def test_a_step_waits_for_the_device_once_and_goes_on_while_a_checkpoint_is_written(job, tmp_path, monkeypatch):
    step, fetched, secured, under_way = Loop.step, [], store._secured, []

    def watched(loop, *arguments):
        under_way.append(bool(loop._saving))
        with Fetches() as mode:
            taken = step(loop, *arguments)
        fetched.append(mode.places)
        return taken

    def slowly(write):
        while len(under_way) in (10, 11):
            time.sleep(0.01)
        return secured(write)

    short = job | {"tokens": 24 * 128, "checkpoint_every": 10}
    dsprune.prune(out=tmp_path / "plain", **short)
    monkeypatch.setattr(Loop, "step", watched)
    monkeypatch.setattr(store, "_secured", slowly)
    monkeypatch.setattr(store, "_has_room_for", lambda *_: True)
    dsprune.prune(out=tmp_path / "held", **short)
    assert fetched[:9] == [["dsprune.distill.loop"]] * 9
    assert under_way[9:12] == [False, True, True]
    manifests = (
        json.loads((tmp_path / run / "checkpoints/step-000000010/checkpoint.json").read_text())
        for run in ("plain", "held")
    )
    ours, theirs = ({name: value for name, value in each["sha256"].items() if "-0" in name} for each in manifests)
    assert ours == theirs != {}
