"""The one exception that users are meant to see."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Bad input. The message names the file or setting and the cause, and is shown without a traceback."""


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Report whatever a library raises about the user's input as a `UserError`."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:400] or type(error).__name__
        raise UserError(f"{culprit}: {cause}") from error
