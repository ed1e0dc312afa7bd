"""Talking to the user, once for all ranks."""

import os

from tqdm import tqdm


def say(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        tqdm.write(text)


def gibibytes(count: float) -> str:
    return f"{count / 2**30:,.{2 if count < 10 * 2**30 else 1}f} GiB"


def short(count: float) -> str:
    """134,515,008 as 134.5M."""
    for scale, suffix in (1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"):
        if count >= scale:
            return f"{count / scale:.4g}{suffix}"
    return f"{count:.0f}"


def table(rows: dict[str, str]) -> str:
    width = max(map(len, rows))
    return "\n".join(f"  {name:{width}}  {text}" for name, text in rows.items())
