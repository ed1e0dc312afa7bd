"""Ending on a signal or with the launcher: at once where all work is on disk already, and in training after a save."""

import math
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP
CLEAN_UP_SECONDS = 10.0
# DeepSpeed's launcher and torchrun kill a rank 30 seconds after they have asked it to stop.
LAUNCHER_PATIENCE_SECONDS = 20.0
_POLL_SECONDS = 0.25
_DEEPSPEED_INNER = "deepspeed.launcher.launch"
_LAUNCHERS = {"deepspeed", "ds", "deepspeed.launcher.runner", _DEEPSPEED_INNER, "accelerate"}
_LAUNCHERS |= {"torchrun", "torch.distributed.run", "torch.distributed.launch"}
# It is a process of its own so that the launcher goes on however the rank ends, and then lets the rank have its say.
_PAUSE = 'kill -STOP "$0"; read -r _; sleep 2; kill -CONT "$0"'


Handler = Callable[[int, Any], Any] | int | None


class Stopped(BaseException):
    """Like KeyboardInterrupt, it passes through whatever handles errors."""

    def __init__(self, number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}.")
        self.exit_status = 128 + number


@dataclass
class Request:
    """To stop."""

    signals: list[int] = field(default_factory=list)
    made_at: float = math.inf

    def add(self, number: int) -> None:
        self.signals.append(number)
        self.made_at = min(self.made_at, time.monotonic())

    def __bool__(self) -> bool:
        return bool(self.signals)


@contextmanager
def promptly() -> Iterator[None]:
    """For a whole process of our own. A signal raises `Stopped`, and once the block has ended is ignored."""
    received = []

    def stop(number: int, _: object) -> None:
        _set_handlers(signal.SIG_IGN)  # a launcher repeats what the terminal has sent
        received.append(number)
        raise Stopped(number)

    def end_regardless() -> None:
        """Python runs no handler while it waits in a collective, and cleaning up can wait for ranks that are gone."""
        while signal.getsignal(number := os.read(woken, 1)[0]) not in (stop, signal.SIG_IGN):
            pass
        time.sleep(CLEAN_UP_SECONDS)
        end_children()
        os._exit(128 + number)

    def leave_to_parent() -> None:
        signal.set_wakeup_fd(-1)
        _set_handlers(signal.SIG_DFL)

    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    os.register_at_fork(after_in_child=leave_to_parent)
    threading.Thread(target=end_regardless, daemon=True).start()
    try:
        _set_handlers(stop)
        with _watching_launcher(Request()):
            yield
    finally:
        _set_handlers(signal.SIG_IGN)  # a launcher goes on signalling while the ranks exit
        if received:  # a library may have made another error of it
            raise Stopped(received[0])


@contextmanager
def deferred() -> Iterator[Request]:
    """A signal only makes the request, which the block answers once it has saved. A second Ctrl-C stops at once."""
    request = Request()

    def note(number: int, _: object) -> None:
        request.add(number)
        if number == signal.SIGINT and request.signals.count(number) > 1:
            raise KeyboardInterrupt

    if threading.current_thread() is not threading.main_thread():
        yield request
        return
    previous = _set_handlers(note)
    try:
        with _watching_launcher(request):
            yield request
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    if request:  # too late for the block to answer
        signal.raise_signal(request.signals[0])


def end_children() -> None:
    for launcher in _launchers():  # one of the children may be there to let it go on
        with suppress(psutil.Error):
            launcher.resume()
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()


def _set_handlers(handler: Handler) -> dict[signal.Signals, Handler]:
    """Returns those that it replaced. Under nohup, SIGHUP stays ignored."""
    wanted = (each for each in SIGNALS if (each, signal.getsignal(each)) != (signal.SIGHUP, signal.SIG_IGN))
    return {number: signal.signal(number, handler) for number in wanted}


@contextmanager
def _watching_launcher(request: Request) -> Iterator[None]:
    """A launcher that has gone counts as SIGTERM. One that would kill this rank before it has saved is paused."""
    if not (launchers := _launchers()):
        yield
        return
    done, (pause_input, pause_end) = threading.Event(), os.pipe()

    def watch() -> None:
        is_told = is_paused = False
        while not done.wait(_POLL_SECONDS):
            if not is_told and (_was_orphaned(launchers) or not all(map(_is_alive, launchers))):
                is_told = True
                os.kill(os.getpid(), signal.SIGTERM)
            is_late = time.monotonic() - request.made_at > LAUNCHER_PATIENCE_SECONDS
            if is_late and not is_paused and _is_alive(launchers[0]):
                is_paused = True
                command = ["sh", "-c", _PAUSE, str(launchers[0].pid)]
                subprocess.Popen(command, stdin=pause_input, stderr=subprocess.DEVNULL, start_new_session=True)

    (thread := threading.Thread(target=watch, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        os.close(pause_input)
        os.close(pause_end)


def _launchers() -> list[psutil.Process]:
    """Nearest first. `deepspeed` is two processes, and the outer one dies without telling the inner."""
    parents = psutil.Process().parents() if "LOCAL_RANK" in os.environ else []
    return [process for process in parents if _program(process) in _LAUNCHERS]


def _was_orphaned(launchers: list[psutil.Process]) -> bool:
    """Whether DeepSpeed's outer process died before this rank began, leaving the inner one in its process group."""
    with suppress(psutil.Error, OSError):
        inner = launchers[-1]
        if _program(inner) == _DEEPSPEED_INNER:
            return os.getpgid(inner.pid) not in (inner.pid, os.getpgid(inner.ppid()))
    return False


def _program(process: psutil.Process) -> str | None:
    """The script or module that a Python process runs."""
    with suppress(psutil.Error, ValueError):
        interpreter, program, *_ = (Path(word).name for word in process.cmdline() if not word.startswith("-"))
        return program if interpreter.startswith("python") else None
    return None


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
