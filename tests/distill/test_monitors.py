"""The curves in the monitors that a DeepSpeed JSON names, against TensorBoard's reading of the run's own."""

import csv
import json
import os
import signal
import sys
import threading
from collections import defaultdict
from pathlib import Path
from unittest import mock

import psutil
import pytest

import dsprune
from dsprune.distill import forwarding
from dsprune.distill.trainer import Trainer
from tests.runs.reading import scalars

JOB = {"own_text": 0, "method": "digs", "sparsity": 0.3, "seq_len": 32, "batch_tokens": 64, "tokens": 20 * 64}
JOB |= {"dtype": "float32", "train.validation_tokens": 256}


def job_with(folder, trained, text, **monitors):
    (folder / "ds.json").write_text(json.dumps({name: {"enabled": True} | each for name, each in monitors.items()}))
    return JOB | {"model": trained, "data": text, "out": folder / "run", "ds_config": folder / "ds.json"}


def stop_after_step_3_and_resume(job):
    step, calls = Trainer.step, iter(range(1, 99))

    def signalling(*arguments):
        if next(calls) == 3:
            signal.raise_signal(signal.SIGTERM)
        return step(*arguments)

    with mock.patch.object(Trainer, "step", signalling), pytest.raises(dsprune.UserError, match="saved at step 3"):
        dsprune.prune(**job)
    dsprune.prune(**job)


def offline_history(path):
    """A .wandb file is a LevelDB log: blocks of 32 KiB, with records in fragments behind headers of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = path.read_bytes(), 7, b""
    while (at := at + (-at % 2**15 if -at % 2**15 < 7 else 0)) < len(data):
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record, at = record + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # whole, or the last fragment
            if items := Record.FromString(record).history.item:
                yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
            record = b""


def assert_same_curves(curves, run):
    expected = scalars(run)
    assert {name.partition("/")[0] for name in expected} == {"train", "gates", "held_out"}
    assert list(expected["train/loss"]) == list(range(1, 21))
    assert curves == {name: pytest.approx(points, rel=1e-6) for name, points in expected.items()}


def test_a_resumed_run_is_one_run_in_every_monitor(trained, text, tmp_path, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in "DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR":
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setitem(sys.modules, "comet_ml", comet := mock.Mock(__version__="3.50", __spec__=mock.Mock()))
    comet.start.return_value.__internal_api__log_metric__ = logged = mock.Mock()
    places = {"csv_monitor": {"job_name": "csv"}, "tensorboard": {"job_name": "other/tensorboard"}}
    places = {name: place | {"output_path": str(tmp_path)} for name, place in places.items()}
    before = set(threading.enumerate()), set(psutil.Process().children()), sys.stdout, signal.getsignal(signal.SIGHUP)
    stop_after_step_3_and_resume(job_with(tmp_path, trained, text, wandb={"project": "tiny"}, comet={}, **places))
    assert {each.name for each in set(threading.enumerate()) - before[0]} <= {"tqdm_monitor"}  # libraries start it
    assert (set(psutil.Process().children()), sys.stdout, signal.getsignal(signal.SIGHUP)) == before[1:]

    assert_same_curves(scalars(tmp_path / "other"), tmp_path / "run")
    tables = {path.stem: [*csv.reader(path.read_text().splitlines())][1:] for path in tmp_path.glob("csv/*")}
    in_csv = {name: tables.pop(name.replace("/", "_")) for name in scalars(tmp_path / "run")}
    assert not tables
    assert_same_curves({n: {int(s): float(v) for s, v in rows} for n, rows in in_csv.items()}, tmp_path / "run")

    in_wandb, starts = defaultdict(dict), [*tmp_path.glob("wandb/offline-run-*/*.wandb")]
    assert len({path.name for path in starts}) == 1  # the run's id
    for row in (row for path in starts for row in offline_history(path)):
        for name in filter(lambda name: "/" in name, row):
            in_wandb[name][row["_step"]] = row[name]
    assert_same_curves(in_wandb, tmp_path / "run")

    in_comet = defaultdict(dict)
    for call in logged.call_args_list:
        in_comet[call.kwargs["name"]][call.kwargs["step"]] = call.kwargs["value"]
    assert_same_curves(in_comet, tmp_path / "run")
    first, second = (call.kwargs["experiment_key"] for call in comet.start.call_args_list)
    assert first == second


def test_a_monitor_that_fails_or_hangs_costs_the_run_nothing(trained, text, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "comet_ml", comet := mock.Mock(__version__="3.50", __spec__=mock.Mock()))
    released = threading.Event()
    comet.start.side_effect = lambda **_: released.wait() and mock.MagicMock()
    monkeypatch.setattr(forwarding, "CLOSING_SECONDS", 0.5)
    dsprune.prune(**job_with(tmp_path, trained, text, comet={}, csv_monitor={"output_path": str(text)}))
    said = capsys.readouterr().out
    released.set()
    assert said.count("The csv_monitor monitor failed") == said.count("The comet monitor has not finished") == 1
    assert (tmp_path / "run/model").exists()


def test_a_full_disk_under_the_curves_is_named_once_the_work_is_saved(trained, text, tmp_path, monkeypatch):
    step, calls, job = Trainer.step, iter(range(1, 99)), job_with(tmp_path, trained, text)

    def filling(*arguments):
        if next(calls) == 3:
            (events,) = (each.fd for each in psutil.Process().open_files() if each.path.startswith(f"{run}/tensorb"))
            with Path("/dev/full").open("wb") as full:
                os.dup2(full.fileno(), events)
        return step(*arguments)

    run = job["out"]
    monkeypatch.setattr(Trainer, "step", filling)
    with pytest.raises(dsprune.UserError, match=f"Cannot write {run}/tensorboard/events.*No space left") as caught:
        dsprune.prune(**job)
    assert caught.value.exit_status == 1
    assert dsprune.prune(**job)["resumed_from_step"] == 4
