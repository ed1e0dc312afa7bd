"""A rank with no model, which follows signals and its launcher as dsprune's do: `python stopping_rank.py STAGE`."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import psutil

from dsprune import stopping


def started():
    Path(f"started-{os.environ['RANK']}").touch()


def training():
    with stopping.deferred() as request:
        started()
        while not request:
            time.sleep(0.01)
        time.sleep(float(os.environ.get("SAVING_SECONDS", 0)))
        Path(f"saved-{os.environ['RANK']}").touch()
        sys.exit(75)


def stuck():
    """As in a collective, the main thread does not come back to run a handler. A worker waits too."""
    psutil.Popen(["sleep", "600"])
    signal.pthread_sigmask(signal.SIG_BLOCK, stopping.SIGNALS)
    started()
    threading.Event().wait()


if __name__ == "__main__":
    stopping.LAUNCHER_PATIENCE_SECONDS, stopping.CLEAN_UP_SECONDS = 0, 0.5
    try:
        with stopping.promptly():
            {"training": training, "stuck": stuck}[sys.argv[-1]]()
    except stopping.Stopped as stop:
        sys.exit(stop.exit_status)
