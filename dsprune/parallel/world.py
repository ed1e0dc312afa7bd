"""The ranks of a job, and how they agree."""

import atexit
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from dsprune.errors import Interrupted, LostRank, UserError
from dsprune.parallel.hardware import Machine, fast_dtype, memory_bytes
from dsprune.parallel.team import ALONE, Team

T = TypeVar("T")
DEFAULT_TIMEOUT = timedelta(minutes=30)
SLOW_WORK_LIMIT = timedelta(days=1)


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    local_size: int  # ranks on this machine
    device: torch.device
    control: Any  # a gloo group for small messages, which so never wait for a GPU
    timeout: timedelta
    everyone: Team
    tensor: Team  # consecutive ranks, which work on the same rows
    data: Team  # those with the same share of the model

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def machine(self) -> Machine:
        """With the memory of the smallest rank. All ranks ask for it together."""
        memory = min(self.gather(memory_bytes(self.device, self.local_size)))
        return Machine(self.device.type, self.size, memory, self.on_main(lambda: fast_dtype(self.device)))

    def total(self, *numbers: float) -> list[float]:
        return Team(self.rank, self.size, self.control).add_up(torch.tensor(numbers, dtype=torch.float64)).tolist()

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.control)
        return values

    @contextmanager
    def agreeing(self, slow: bool = False) -> Iterator[None]:
        """Wait for all ranks at the end of the block. If one met bad input or a failing disk, all raise its error.

        A `slow` block may outlast the timeout while its process lives, and must not itself talk to the others.
        """
        failure = None
        try:
            with self._signs_of_life() if slow and self.size > 1 else nullcontext():
                yield
        except (UserError, OSError) as error:
            failure = error
        busy = failed = 1.0
        while busy:
            busy, failed = self.total(False, failure is not None)
        if failed:
            found = self.gather((str(failure), isinstance(failure, Interrupted)) if failure else None)
            message, passing = next(filter(None, found))
            raise (Interrupted if passing else UserError)(message) from failure

    @contextmanager
    def finishing(self, collective: Iterator[Any]) -> Iterator[None]:
        """Like `agreeing`, around the use of an iterator that all ranks must run to its end, even if that use fails."""
        with self.agreeing():
            try:
                yield
            finally:
                for _ in collective:
                    pass

    def on_main(self, work: Callable[[], T], slow: bool = False) -> T:
        """Do the work on the first rank, and give its result or its error to all."""
        result: list[Any] = [None]
        with self.agreeing(slow):
            if self.is_main:
                result[0] = work()
        dist.broadcast_object_list(result, group=self.control)
        return result[0]

    @contextmanager
    def noticing_losses(self) -> Iterator[None]:
        """Turn the failure of a collective into a plain message."""
        try:
            yield
        except RuntimeError as error:
            if not isinstance(error, dist.DistError) and "gloo/transport" not in str(error):
                raise
            raise LostRank(
                f"Rank {self.rank} lost touch with another, which has died or has not answered within runtime.timeout "
                f"({self.timeout}). The same command resumes the run.\nThe cause given: {error}"
            ) from error

    @contextmanager
    def _signs_of_life(self) -> Iterator[None]:
        done, interval = threading.Event(), self.timeout / 4

        def answer() -> None:
            with suppress(RuntimeError):  # the main thread meets the same failure next
                for _ in range(SLOW_WORK_LIMIT // interval):
                    if done.wait(interval.total_seconds()):
                        break
                    self.total(True, False)

        thread = threading.Thread(target=answer, daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


@cache
def join_world(tp: int = 1, timeout: timedelta = DEFAULT_TIMEOUT) -> World:
    """Connect to the other ranks that the launcher started, or be a job of one."""
    for name, value in {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}.items():
        os.environ.setdefault(name, value)
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or size)
    if size % tp:
        raise UserError(f"--tp {tp} needs a multiple of {tp} ranks, and this job has {size}. See launchers/.")
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        if local_size > (present := torch.cuda.device_count()) and "LOCAL_SIZE" in os.environ:
            raise UserError(f"{local_size} ranks were started on a machine with {present} GPUs. Lower --num_gpus.")
        torch.cuda.set_device(device)
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(torch.get_num_threads(), len(os.sched_getaffinity(0))) // local_size))
    if not dist.is_initialized():
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=_private_store(rank, size),
            rank=rank,
            world_size=size,
            timeout=timeout,
            device_id=device if device.type == "cuda" else None,  # or NCCL guesses it from the rank
        )
        atexit.register(_leave_world)
    control = dist.new_group(backend="gloo", timeout=timeout)
    everyone = Team(rank, size, dist.group.WORLD)
    if tp == 1:
        return World(rank, size, local_size, device, control, timeout, everyone, ALONE, everyone)
    grid = torch.arange(size).view(-1, tp)
    tensor, data = (dist.new_subgroups_by_enumeration(teams.tolist(), timeout)[0] for teams in (grid, grid.T))
    teams = Team(rank % tp, tp, tensor), Team(rank // tp, size // tp, data)
    return World(rank, size, local_size, device, control, timeout, everyone, *teams)


def _leave_world() -> None:
    signal.alarm(60)  # leaving can block on ranks that are gone, and a launcher takes this end for a crash
    dist.destroy_process_group()
    signal.alarm(0)
    # Gloo's threads outlive that, and need the GIL to drop their last tensors. If they are still waiting for it when
    # Python stops, the process aborts. Nothing can join them while DeepSpeed refers to their groups.
    time.sleep(0.25)


def _private_store(rank: int, size: int) -> dist.Store | None:
    """For a job on one machine, a meeting place that no other machine can reach. Torch's own listens everywhere."""
    if size > 1 and os.environ.get("MASTER_ADDR") not in ("127.0.0.1", "localhost"):
        return None
    for name in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
        os.environ[name] = "lo"
    if size == 1:
        return dist.HashStore()
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return None  # torchrun is listening already
    port = int(os.environ["MASTER_PORT"])
    try:
        listener = socket.create_server(("127.0.0.1", port)).detach() if rank == 0 else None
    except OSError as error:
        raise UserError(f"Port {port} is taken. Give the launcher another with --master_port.") from error
    return dist.TCPStore("127.0.0.1", port, size, rank == 0, DEFAULT_TIMEOUT, master_listen_fd=listener)
