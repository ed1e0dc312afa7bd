"""The look that all plots share. Nothing here needs a display."""

import io
import itertools
from collections.abc import Iterator

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

# Okabe and Ito's, which stay apart for the colour-blind.
_COLOURS = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999"
MOST_COLOURS = len(_COLOURS)


def colours() -> Iterator[str]:
    return itertools.cycle(_COLOURS)


def figure(across: str, up: str, size: tuple[float, float] = (4.6, 2.9)) -> tuple[Figure, Axes]:
    made = Figure(size, layout="constrained")
    axes = made.subplots()
    axes.set(xlabel=across, ylabel=up, axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e8e8e8")
    return made, axes


def svg(made: Figure) -> bytes:
    """The same figure gives the same bytes."""
    with io.BytesIO() as file, matplotlib.rc_context({"svg.hashsalt": "dsprune"}):
        made.savefig(file, format="svg", dpi=150, metadata={"Date": None, "Creator": None, "Type": None})
        return file.getvalue()
