"""Runs that are killed, signalled, frozen, short of disk or poisoned, on real ranks."""

import json
import os
import random
import resource
import signal
import sys
import time

import pytest
import torch
from safetensors.torch import load_file

import dsprune
from dsprune.__main__ import program
from dsprune.cli import main
from dsprune.cocurve import curvature
from dsprune.data import Mixture, storage
from dsprune.distill import loss, trainer
from dsprune.distill.checkpoint import Checkpoint
from dsprune.distill.loop import Loop
from dsprune.distill.store import CheckpointStore
from dsprune.distill.trainer import Trainer
from tests import ranks
from tests.ranks import Ranks
from tests.runs.reading import rewind, scalars, snapshot

KILLS = 20
RANKS, TP = map(int, os.environ.get("SURVIVAL_LAYOUT", "2,1").split(","))


@pytest.fixture(scope="module")
def command(trained, text):
    words = f"prune {trained} --method cocurve+digs --sparsity 0.5 --milestones 0.4 --tokens {120 * 128} --data {text}"
    words += " --own-text 0 --seq-len 32 --batch-tokens 128 --dtype float32 --checkpoint-every 2"
    words += " --set cocurve.refit_tokens=2048 cocurve.step=0.2 train.validation_tokens=256 --out"
    return lambda out, *more: [*words.split(), str(out), *map(str, more)]


@pytest.fixture(scope="module")
def undisturbed(command, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    ranks.run(RANKS, folder / "log", main, command(folder / "run", "--tp", TP))
    return folder / "run"


def steps(run):
    return {int(path.name.split("-")[1]) for path in run.glob("checkpoints/step-*")}


def assert_same_models(run, other, atol=0):
    for model in "model", "milestones/40":
        weights = (load_file(each / model / "model.safetensors") for each in (run, other))
        torch.testing.assert_close(*weights, atol=atol, rtol=0)


def test_twenty_kills_change_no_bit(command, undisturbed, tmp_path):
    run, rng = tmp_path / "run", random.Random(0)
    cut = json.loads((undisturbed / "summary.json").read_text())["cut_step"]

    def exists(pattern):
        return lambda: any(run.glob(pattern))

    def past(step):
        return lambda: max(steps(run), default=0) >= step

    def saving_after(step):
        return lambda: past(step)() and exists("checkpoints/.*.partial/exp_avg-*")()

    # What to wait for, and for how long at most after that.
    moments = [(exists("run.json"), 0.05), (exists("cocurve/.activations-0"), 0.05), (exists("cocurve/round-*"), 0.2)]
    moments += [(saving_after(step), 0.002) if step % 2 else (past(step), 0.05) for step in range(3, cut - 12, 7)]
    moments += [(exists("checkpoints/*-prune-end"), 0.1), (lambda: True, 1)]
    later = range(cut + 4, 110, 3)[: KILLS - len(moments)]
    moments += [(saving_after(step), 0.002) if step % 2 else (past(step), 0.05) for step in later]
    assert len(moments) == KILLS
    during_saves = during_the_cut = 0
    for condition, longest in moments:
        with Ranks(RANKS, tmp_path / "log", main, command(run, "--tp", TP)) as job:
            job.until(condition)
            time.sleep(rng.uniform(0, longest))
            rng.choice(job.processes).kill()
        during_saves += any(run.glob("checkpoints/.*.partial"))
        during_the_cut += max(steps(run), default=0) == cut
    assert during_saves
    assert during_the_cut
    ranks.run(RANKS, tmp_path / "log", main, command(run, "--tp", TP))
    assert_same_models(run, undisturbed)
    assert not any(run.rglob(".*.partial"))


def test_slurms_warning_saves_and_another_layout_carries_on(command, undisturbed, tmp_path):
    run = tmp_path / "run"
    rewind(undisturbed, run, 100)
    start = max(steps(run))
    with Ranks(2, tmp_path / "log", main, command(run, "--tp", 2, "--checkpoint-every", 1)) as job:
        job.until(lambda: max(steps(run)) > start)
        os.kill(job.processes[1].pid, signal.SIGUSR1)
        assert job.statuses() == [75, 75]
    assert f"Stopped and saved at step {max(steps(run))}." in job.log.read_text()
    main(command(run, "--checkpoint-every", "1h"))
    assert_same_models(run, undisturbed, atol=5e-5)


def as_a_process(words, owner=None, name=None, number=None):
    """Rank 0 gets the signal when it first calls that function."""
    if owner and os.environ["RANK"] == "0":
        owner = {"training": Trainer, "CoCurve": curvature}[owner]
        function = getattr(owner, name)
        setattr(owner, name, lambda *arguments: signal.raise_signal(number) or function(*arguments))
    sys.argv = ["dsprune", *words]
    program()


def after_a_hangup(words):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the tests may run under nohup
    as_a_process(words, "training", "step", signal.SIGHUP)


def with_nobody_reading(words):
    reader, writer = os.pipe()
    for descriptor in 1, 2:
        os.dup2(writer, descriptor)
    os.close(reader)
    step = Trainer.step
    Trainer.step = lambda *arguments: print("as a library might", flush=True) or step(*arguments)
    as_a_process(words)


def test_a_hangup_saves_and_a_closed_log_does_not_stop_the_run(trained, text, tmp_path):
    words = f"prune {trained} --method digs --sparsity 0.3 --tokens {20 * 64} --data {text} --out {tmp_path}/run"
    words += " --own-text 0 --seq-len 32 --batch-tokens 64 --set train.validation_tokens=256 runtime.report=false"
    with Ranks(1, tmp_path / "log", after_a_hangup, words.split()) as job:
        assert job.statuses() == [75]
    ranks.run(1, tmp_path / "log", with_nobody_reading, words.split())
    assert json.loads((tmp_path / "run/summary.json").read_text())["resumed_from_step"] == 1


def test_a_signal_in_cocurve_ends_all_ranks_and_clears_the_spill(command, tmp_path):
    run = tmp_path / "run"
    with Ranks(2, tmp_path / "log", as_a_process, command(run), "CoCurve", "_sums", signal.SIGTERM) as job:
        assert job.statuses() == [128 + signal.SIGTERM, 75]
    assert "Stopped by SIGTERM" in job.log.read_text()
    assert "Traceback" not in job.log.read_text()
    assert (run / "data").exists()
    assert not any(run.glob("cocurve/*"))


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_frozen_rank_ends_the_job(command, undisturbed, tmp_path, fate):
    run = tmp_path / "run"
    rewind(undisturbed, run, 100)
    start = max(steps(run))
    with Ranks(2, tmp_path / "log", main, command(run, "--set", "runtime.timeout=6s")) as job:
        job.until(lambda: max(steps(run)) > start)
        os.kill(job.processes[0].pid, fate)
        job.processes[1].join(120)
        assert job.processes[1].exitcode == 75
    assert "has died or has not answered" in job.log.read_text()
    assert "Traceback" not in job.log.read_text()


def slow_work_on_main():
    from datetime import timedelta

    from dsprune.parallel.world import join_world

    join_world()
    assert join_world(1, timedelta(seconds=2)).on_main(lambda: time.sleep(3) or "done", slow=True) == "done"


def test_slow_work_may_outlast_the_timeout(tmp_path):
    ranks.run(2, tmp_path / "log", slow_work_on_main)


def with_a_full_disk_on_rank_1(words):
    save = CheckpointStore.save

    def limited(*arguments, **options):
        if os.environ["RANK"] == "1":
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        return save(*arguments, **options)

    CheckpointStore.save = limited
    main(words)


def test_a_full_disk_loses_nothing_that_is_saved(command, undisturbed, tmp_path):
    run = tmp_path / "run"
    rewind(undisturbed, run, 100)
    before = snapshot(run / "checkpoints")
    with Ranks(2, tmp_path / "log", with_a_full_disk_on_rank_1, command(run)) as job:
        assert job.statuses() == [1, 1]
    assert "Cannot write" in job.log.read_text()
    assert snapshot(run / "checkpoints") == before


def test_an_outage_of_the_data_saves_and_asks_for_another_try(command, undisturbed, tmp_path, monkeypatch, capsys):
    run, read = tmp_path / "run", Mixture.read
    rewind(undisturbed, run, 100)
    progress = Checkpoint.open(max(run.glob("checkpoints/step-*"))).state["progress"]

    def timing_out():
        raise TimeoutError("the store is down")

    def failing(text, rows):
        return storage.retried("shard", timing_out) if rows[0] >= progress["row"] + 3 * 4 else read(text, rows)

    monkeypatch.setattr(storage, "PAUSES", [0])
    monkeypatch.setattr(Mixture, "read", failing)
    with pytest.raises(SystemExit, match="75"):
        main(command(run, "--checkpoint-every", "1h"))
    assert "cannot read shard: the store is down" in capsys.readouterr().err
    assert max(steps(run)) == progress["step"] + 3


def poisoned(job, bad_steps, what):
    """The last rank's loss, or its gradient alone, is NaN in some steps."""
    step, now = Loop.step, [0]

    def counting(loop, *arguments):
        now[0] = loop.progress.step + 1
        return step(loop, *arguments)

    def kernel(*logits):
        kl, gradient = loss.divergence(*logits)
        if now[0] in bad_steps and int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
            return (kl * torch.nan, gradient) if what == "loss" else (kl, gradient * torch.nan)
        return kl, gradient

    Loop.step, trainer.divergence = counting, kernel
    dsprune.prune(**job)


@pytest.mark.parametrize(("what", "count", "tp"), [("loss", 2, 2), ("gradient", 2, 1)])
def test_a_bad_step_is_skipped_everywhere_and_a_streak_stops(trained, text, tmp_path, what, count, tp):
    run = tmp_path / "run"
    job = {"model": trained, "data": text, "own_text": 0, "method": "digs", "sparsity": 0.4, "out": run, "tp": tp}
    job |= {
        "tokens": 40 * 128,
        "seq_len": 32,
        "batch_tokens": 128,
        "checkpoint_every": 1,
        "runtime.keep_checkpoints": 99,
    }
    with Ranks(count, tmp_path / "log", stopping_after_a_skip, job, what) as first:
        assert first.statuses() == [0] * count, first.log.read_text()
    before, after = (Checkpoint.open(run / "checkpoints" / f"step-{step:09}") for step in (7, 8))
    assert before.state["method"]["gncl"]["multiplier"] == after.state["method"]["gncl"]["multiplier"] > 0
    assert before.student.optimizer_steps == after.student.optimizer_steps == 7
    for key in "raw_logits", "adam.exp_avg":
        assert torch.equal(before.unit_tensors[key], after.unit_tensors[key])
    for tensors in lambda each: each.student.model.weights, lambda each: each.student.moments["exp_avg"]:
        torch.testing.assert_close(dict(tensors(before)), dict(tensors(after)), atol=0, rtol=0)
    with Ranks(count, tmp_path / "log", poisoned, job, range(11, 99), what) as second:
        assert second.statuses() == [1] * count
    assert "not finite in 5 steps in a row" in second.log.read_text()
    assert max(steps(run)) == 10
    assert scalars(run)["train/loss"][10] < 10
    assert all(
        tensor.isfinite().all()
        for tensor in Checkpoint.open(max(run.glob("checkpoints/*"))).student.model.weights.values()
    )


def stopping_after_a_skip(job, what):
    """Step 8 is bad, and a signal during it makes the run save what is left."""
    step, calls = Trainer.step, iter(range(1, 99))

    def signalling(*arguments):
        if next(calls) == 8:
            signal.raise_signal(signal.SIGTERM)
        return step(*arguments)

    Trainer.step = signalling
    with pytest.raises(dsprune.UserError, match="Stopped and saved at step 8"):
        poisoned(job, [8], what)


def test_two_jobs_cannot_share_a_folder(command, undisturbed, tmp_path, capsys):
    run = tmp_path / "run"
    rewind(undisturbed, run, 100)
    start = max(steps(run))
    with Ranks(1, tmp_path / "log", main, command(run)) as job:
        job.until(lambda: max(steps(run)) > start)
        os.kill(job.processes[0].pid, signal.SIGSTOP)
        with pytest.raises(SystemExit, match="1"):
            main(command(run))
    assert "Another job is running" in capsys.readouterr().err
