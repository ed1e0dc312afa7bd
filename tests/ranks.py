"""Real ranks that start at once, because they are forked from a process that has done the importing."""

import multiprocessing.forkserver
import os
import time
from unittest import mock

from tests.launch import ON_CPU, free_port

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "dsprune.pipeline",
        "dsprune.training",
        "dsprune.parallel.megatron_layers",
        "transformers.models.auto.tokenization_auto",
    ]
)


class Ranks:
    """Calls `work(*arguments)` on each. Their output goes to `log`."""

    def __init__(self, count, log, work, *arguments):
        with mock.patch.dict(os.environ, ON_CPU | {"OMP_NUM_THREADS": "1"}):
            multiprocessing.forkserver.ensure_running()
        shared = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        self.log = log
        self.processes = [
            _CONTEXT.Process(
                target=_be_rank,
                args=(shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}, log, work, arguments),
                daemon=False,
            )
            for rank in range(count)
        ]
        for process in self.processes:
            process.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
        self.statuses()

    def statuses(self):
        for process in self.processes:
            process.join(300)
        return [process.exitcode for process in self.processes]

    def until(self, condition):
        while not condition():
            assert all(process.is_alive() for process in self.processes), self.log.read_text()[-6000:]
            time.sleep(0.001)


def run(count, log, work, *arguments):
    with Ranks(count, log, work, *arguments) as ranks:
        assert ranks.statuses() == [0] * count, log.read_text()[-6000:]


def _be_rank(environment, log, work, arguments):
    os.environ.update(environment)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    work(*arguments)
