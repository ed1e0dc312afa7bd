"""Starting real ranks."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
ON_CPU = os.environ | {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
# Nothing stays gathered, so a parameter that is used without being fetched fails.
STRICT = {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def launcher(ranks):
    return [BIN / "deepspeed", "--num_gpus", ranks, "--master_port", free_port()]


def run(*words, check=True, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=600, **{"cwd": ROOT} | options)
    assert done.returncode == 0 or not check, done.stdout[-3000:] + done.stderr[-6000:]
    return done


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def wait_until_gone(processes):
    def is_running(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    try:
        wait_until(lambda: not any(map(is_running, processes)))
    finally:
        for process in filter(is_running, processes):
            process.kill()


class Machine(ExitStack):
    """A folder to start scripts in, with commands of its own first on the PATH."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        (folder / "bin").mkdir()
        self.environment = {
            name: value for name, value in ON_CPU.items() if not name.startswith(("SLURM_", "NODE_RANK"))
        }
        self.environment["PATH"] = f"{folder / 'bin'}:{BIN}:{os.environ['PATH']}"

    def install(self, **commands):
        for name, script in commands.items():
            (path := self.folder / "bin" / name).write_text(f"#!/usr/bin/env bash\n{script}")
            path.chmod(0o755)

    def start(self, *words, **variables):
        """Like a command at a terminal, it hears Ctrl-C and hangups even where the tests ignore them."""
        words = ["env", "--default-signal=INT,HUP", *map(str, words)]
        with (self.folder / "log").open("a") as log:
            job = subprocess.Popen(
                words, cwd=self.folder, env=self.environment | variables, stdout=log, stderr=log, process_group=0
            )
        self.callback(self._end, job)
        return job

    @staticmethod
    def _end(job):
        if job.poll() is None:
            os.killpg(job.pid, signal.SIGKILL)
            job.wait()

    def has(self, *names):
        return all((self.folder / name).exists() for name in names)

    def read(self, name):
        return (self.folder / name).read_text() if self.has(name) else ""

    def write(self, name, text):
        (self.folder / name).write_text(text)
