"""The one exception that users are meant to see."""


class UserError(Exception):
    """Bad input. The message names the file or setting and the cause, and is shown without a traceback."""
