"""Signals to the real launchers, whose ranks are stand-ins that start at once."""

import os
import signal
import sys

import psutil
import pytest

from tests import launch
from tests.launch import wait_until

RANK = launch.ROOT / "tests/runs/stopping_rank.py"
# What the `deepspeed` command does on one machine, less a second import of DeepSpeed.
OUTER = """
import base64, subprocess, sys
world = base64.urlsafe_b64encode(b'{"localhost": [0, 1]}').decode()
subprocess.run([sys.executable, "-u", "-m", "deepspeed.launcher.launch", f"--world_info={world}", *sys.argv[1:]])
"""


@pytest.fixture
def machine(tmp_path):
    with launch.Machine(tmp_path) as machine:
        machine.environment["PYTHONPATH"] = str(launch.ROOT)
        yield machine


def family_once_started(machine, job, ranks=2):
    wait_until(lambda: machine.has(*(f"started-{rank}" for rank in range(ranks))) or job.poll() is not None)
    assert job.poll() is None, machine.read("log")
    return psutil.Process(job.pid).children(recursive=True)


def test_sigterm_to_the_bare_deepspeed_command_saves_and_leaves_nothing(machine):
    job = machine.start(*launch.launcher(2), RANK, "training")
    family = family_once_started(machine, job)
    job.terminate()
    launch.wait_until_gone(family)
    assert machine.has("saved-0", "saved-1")


def test_ranks_end_that_begin_after_the_deepspeed_command_was_killed(machine):
    machine.write("bin/deepspeed", OUTER)
    job = machine.start(sys.executable, "bin/deepspeed", RANK, "training")
    wait_until(psutil.Process(job.pid).children)
    inner = psutil.Process(job.pid).children()
    job.kill()
    launch.wait_until_gone(inner)
    assert machine.read("log").count("spawned with command") == 2


@pytest.mark.parametrize("sent", [signal.SIGKILL, signal.SIGINT])
def test_a_save_outlasts_torchrun_and_its_patience(machine, sent):
    # In later releases of torch, this variable cuts its 30 seconds to fewer than the save takes.
    slow = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "2", "SAVING_SECONDS": "3" if sent == signal.SIGINT else "0"}
    options = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", launch.free_port()]
    job = machine.start(launch.BIN / "torchrun", *options, RANK, "training", **slow)
    family = family_once_started(machine, job)
    os.killpg(job.pid, sent)
    job.wait(60)
    launch.wait_until_gone(family)
    assert machine.has("saved-0", "saved-1")


def test_a_rank_that_cannot_run_its_handler_ends_all_the_same_with_its_workers(machine):
    job = machine.start(sys.executable, RANK, "stuck", RANK="0")
    family = family_once_started(machine, job, ranks=1)
    job.terminate()
    assert job.wait(60) == 128 + signal.SIGTERM
    launch.wait_until_gone(family)


def test_under_nohup_a_hangup_stays_ignored(machine):
    job = machine.start("nohup", sys.executable, RANK, "training", RANK="0")
    family_once_started(machine, job, ranks=1)
    ignored = int(machine.read(f"/proc/{job.pid}/status").split("SigIgn:")[1].split()[0], 16)
    assert [ignored >> number - 1 & 1 for number in (signal.SIGHUP, signal.SIGTERM)] == [1, 0]
