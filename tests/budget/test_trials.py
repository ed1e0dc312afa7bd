import os
import shutil
import signal

import pytest

import dsprune
from dsprune.budget.table import read_table
from dsprune.distill.loop import Loop
from dsprune.errors import Interrupted
from dsprune.settings_file import read_settings_file
from tests import launch
from tests.runs.reading import scalars


@pytest.fixture(scope="module")
def job(trained, text):
    sizes = {"sparsity": 0.9, "seq_len": 64, "batch_tokens": 256, "tokens": 120 * 256, "trial_tokens": 120 * 256}
    return {"model": str(trained), "data": str(text), "own_text": 0, "dtype": "float32", "milestones": [0.25], **sizes}


@pytest.fixture(scope="module")
def planned(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("budget")
    return folder, dsprune.fit_budget(out=folder, **job)


def test_a_trial_is_the_beginning_of_the_run_that_is_planned(planned, tmp_path):
    folder, advice = planned
    assert advice["supported"], advice["doubts"]
    trials = read_table(folder / "trials.csv")
    assert [trial._asdict() for trial in trials[0.9]] == advice["trials"]
    settings = read_settings_file(folder / "config.yaml")
    assert settings["digs.c_g"] == pytest.approx(advice["c_g"], rel=0.01)
    halfway, whole = trials[0.25][2], trials[0.9][2]
    summary = dsprune.prune(out=tmp_path, **settings | {"digs.c_g": whole.c_g})
    assert summary["cut_tokens"] == whole.tokens
    curves = scalars(tmp_path)
    assert halfway.tokens == curves["train/tokens"][min(at for at, r in curves["gates/sparsity"].items() if r >= 0.25)]


def test_stopped_trials_resume_to_the_same_answer(planned, job, tmp_path, monkeypatch):
    folder, advice = planned
    shutil.copytree(folder, copy := tmp_path / "copy")
    last = advice["trials"][-1]
    shutil.rmtree(copy / f"trials/{last['c_g']:g}")
    step, steps = Loop.step, []

    def stopping(loop, *args):
        steps.append(loop.progress.step)
        if len(steps) == 10:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(loop, *args)

    monkeypatch.setattr(Loop, "step", stopping)
    with pytest.raises(Interrupted):
        dsprune.fit_budget(out=copy, **job)
    again = dsprune.fit_budget(out=copy, **job | {"milestones": [0.1, 0.4]})
    assert steps == list(range(last["tokens"] // 256))
    assert (again["trials"], again["c_g"]) == (advice["trials"], advice["c_g"])
    assert [each["sparsity"] for each in again["milestones"]] == [0.1, 0.4]
    assert not list(copy.glob("trials/*/checkpoints"))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"sparsity": None, "layers": 2, "milestones": []}, "c_g makes no difference"),
        ({"method": "cocurve+digs"}, "must be above the 0.6"),
        ({"trial_tokens": 256}, "ends before it has begun"),
    ],
)
def test_trials_that_could_show_nothing_are_refused(job, changes, cause, tmp_path):
    with pytest.raises(dsprune.UserError, match=cause):
        dsprune.fit_budget(out=tmp_path, **job | changes)
    assert not any(tmp_path.iterdir())


def test_other_folders_and_budgets_are_refused(planned, job, tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(dsprune.UserError, match="holds no trials"):
        dsprune.fit_budget(out=tmp_path, **job)
    with pytest.raises(dsprune.UserError, match=f"holds trials for --tokens {job['tokens']}"):
        dsprune.fit_budget(out=planned[0], **job | {"tokens": "1M"})


def test_two_ranks_run_given_values_and_report_those_that_stall(planned, job, tmp_path):
    first = planned[1]["trials"][0]
    words = f"budget {job['model']} --data {job['data']} --own-text 0 --dtype float32 --sparsity 0.9 --seq-len 64"
    words += f" --batch-tokens 256 --tokens {job['tokens']} --trial-tokens {first['tokens'] + 512} --out {tmp_path}"
    values = "--c-g", first["c_g"], 100, 1e-8, 1e-9
    done = launch.run(*launch.launcher(2), "--module", "dsprune", *words.split(), *values, env=launch.ON_CPU)
    assert done.stdout.count("cannot support") == 1
    assert not (tmp_path / "config.yaml").exists()
    trials = read_table(tmp_path / "trials.csv")[0.9]
    assert [trial.reached for trial in trials] == [True, True, False, False]
    assert trials[1].tokens == pytest.approx(first["tokens"], abs=256)
