"""dsprune as a process."""

import errno
import io
import os
import sys
import traceback
from contextlib import suppress
from typing import Any

from dsprune import stopping


def program() -> None:
    """`main` as a process. A launcher must be able to tell a crash, which is worth another try, from bad input."""
    sys.stdout, sys.stderr = _outlasting_its_reader(sys.stdout), _outlasting_its_reader(sys.stderr)
    try:
        with stopping.promptly():
            from dsprune.cli import main

            main()
    except stopping.Stopped as stop:
        stopping.end_children()
        if os.environ.get("LOCAL_RANK", "0") == "0":
            advice = " What was finished is kept, and the same command resumes the run." * ("prune" in sys.argv)
            print(f"dsprune: {stop}{advice}", file=sys.stderr)
        sys.exit(stop.exit_status)
    except Exception:
        with suppress(OSError):
            traceback.print_exc()
        sys.exit(os.EX_SOFTWARE)


class _Output(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO, errno.ECONNRESET):
                raise
            return len(data)


def _outlasting_its_reader(stream: Any) -> Any:
    """Once a pipe or a terminal has closed, whatever we or a library print is dropped, and the work goes on."""
    if not stream:
        return stream
    output = _Output(stream.fileno(), "w", closefd=False)
    return io.TextIOWrapper(output, stream.encoding, "backslashreplace", write_through=True)


if __name__ == "__main__":
    program()
