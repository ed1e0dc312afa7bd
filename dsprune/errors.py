"""The exceptions that users are meant to see."""

from collections.abc import Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Bad input. The message names the file or setting and the cause, and is shown without a traceback."""

    exit_status = 1


class DoesNotFit(UserError):
    """It might on other devices, or more of them."""

    def __init__(self, need: str, advice: str = "") -> None:
        super().__init__(f"{need} `dsprune plan` finds a layout that fits.{advice}")
        self.need = need


class Interrupted(UserError):
    """The job ended through no fault of its input, and the same command carries on."""

    exit_status = 75  # EX_TEMPFAIL


class LostRank(Interrupted):
    """Raised on the ranks that are left."""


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
