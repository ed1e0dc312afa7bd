"""dsprune as a process."""

import os
import signal
import sys
import traceback

from dsprune.cli import main


def program() -> None:
    """`main` as a process. A launcher must be able to tell a crash, which is worth another try, from bad input."""
    try:
        main()
    except Exception:
        traceback.print_exc()
        sys.exit(os.EX_SOFTWARE)
    finally:
        for number in signal.SIGTERM, signal.SIGUSR1:  # a launcher goes on signalling while the ranks exit
            signal.signal(number, signal.SIG_IGN)


if __name__ == "__main__":
    program()
