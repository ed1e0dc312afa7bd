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
from itertools import count
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from dsprune.errors import Interrupted, LostRank, UserError
from dsprune.parallel.hardware import Machine, fast_dtype, memory_bytes
from dsprune.parallel.team import ALONE, Team

T = TypeVar("T")
DEFAULT_TIMEOUT = timedelta(minutes=30)
SLOW_WORK_LIMIT = timedelta(days=1)
_MEETINGS = count()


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
    """Connect to the other ranks that the launcher started, or be a job of one, until the process ends."""
    return _join(tp, timeout)


@contextmanager
def joined_world(tp: int, timeout: timedelta) -> Iterator[World]:
    """The same for a block, after which only a process group that was there before is left."""
    was_connected, world = dist.is_initialized(), _join(tp, timeout)
    ours = {world.control, world.tensor.group, world.data.group} - {None, dist.group.WORLD} if was_connected else {None}
    is_agreed = False  # otherwise leaving could block on ranks that are gone, and waits until the process ends
    try:
        yield world
        is_agreed = True
    except UserError as error:
        is_agreed = not isinstance(error, LostRank)
        raise
    finally:
        for group in ours if is_agreed or world.size == 1 else ():
            dist.destroy_process_group(group)


def _join(tp: int, timeout: timedelta) -> World:
    place = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    for name, value in {"RANK": place[0], "LOCAL_RANK": place[0], "WORLD_SIZE": place[1]}.items():
        os.environ.setdefault(name, str(value))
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
            store=_store(rank, size),
            rank=rank,
            world_size=size,
            timeout=timeout,
            device_id=device if device.type == "cuda" else None,  # or NCCL guesses it from the rank
        )
        atexit.unregister(_leave_world)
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
    if dist.is_initialized():
        signal.alarm(60)  # leaving can block on ranks that are gone, and a launcher takes this end for a crash
        dist.destroy_process_group()
        signal.alarm(0)
    # Gloo's threads outlive that, and need the GIL to drop their last tensors. If they are still waiting for it when
    # Python stops, the process aborts. Nothing can join them while DeepSpeed refers to their groups.
    time.sleep(0.25)


def _store(rank: int, size: int) -> dist.Store:
    """Where the ranks meet. A job on one machine listens on loopback alone, whereas torch would listen everywhere."""
    host = os.environ.get("MASTER_ADDR")
    if is_local := size == 1 or host in ("127.0.0.1", "localhost"):
        for name in "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME":
            os.environ[name] = "lo"
    if size == 1:
        return dist.HashStore()
    if not host or "MASTER_PORT" not in os.environ:
        raise UserError(f"WORLD_SIZE is {size}, but MASTER_ADDR or MASTER_PORT is not set. Use a launcher.")
    host, port = "127.0.0.1" if is_local else host, int(os.environ["MASTER_PORT"])
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # torchrun is listening already, and keeps old keys
        meeting = f"dsprune/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_MEETINGS)}"
        return dist.PrefixStore(meeting, dist.TCPStore(host, port, size, False, DEFAULT_TIMEOUT))

    def connect(port: int) -> dist.TCPStore:
        listener = None
        if rank == 0 and is_local:
            server = socket.create_server((host, port))
            port, listener = server.getsockname()[1], server.detach()
        return dist.TCPStore(
            host, port, size, rank == 0, DEFAULT_TIMEOUT, wait_for_workers=False, master_listen_fd=listener
        )

    # DeepSpeed's references keep a store listening for good, so the launcher's port only tells where that store is.
    try:
        first = connect(port)
    except (OSError, dist.DistNetworkError) as error:
        if rank:
            raise
        raise UserError(f"Port {port} is taken. Give the launcher another with --master_port.") from error
    store = connect(int(first.get("port")) if rank else 0)
    if rank == 0:
        first.set("port", str(store.port))
        store.wait([f"arrived/{other}" for other in range(1, size)])
    else:
        store.set(f"arrived/{rank}", "")
    return store
