"""Trials as CSV, which `budget` writes and people keep in spreadsheets."""

import csv
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from dsprune import files
from dsprune.budget.law import Trial
from dsprune.config import parse_count
from dsprune.errors import UserError, blaming

COLUMNS = "sparsity", "c_g", "tokens", "reached"
MOST_BYTES, MOST_TRIALS, MOST_SPARSITIES = 2**20, 100, 100
LEAST_TOKENS = 1000  # fewer are surely millions or billions
_ANSWERS = {"true": True, "yes": True, "1": True, "": True, "false": False, "no": False, "0": False}
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?")
_POINTED_THOUSANDS = re.compile(r"[1-9]\d{0,2}(\.\d{3}){2,}")

Trials = Mapping[float | None, Sequence[Trial]]  # by sparsity, where that is known


def write_table(path: Path, trials: Trials) -> None:
    with files.atomic(path) as partial, partial.open("w", newline="") as file:
        csv.writer(file).writerows([COLUMNS, *([sparsity, *each] for sparsity in trials for each in trials[sparsity])])


def read_table(path: Path) -> Trials:
    with blaming(f"Cannot read the table {path} as CSV"), path.open("rb") as file:
        if len(data := file.read(MOST_BYTES + 1)) > MOST_BYTES:
            raise UserError(f"{path} is over 1 MiB, so it is no table of trials.")
        # The columns that are read are ASCII, so notes in a spreadsheet's own code page do no harm.
        lines = unicodedata.normalize("NFKC", data.decode("utf-8-sig", "replace")).splitlines()
        first, delimiter, names = _header(lines, path)
        rows = list(csv.reader(lines[first + 1 :], delimiter=delimiter, skipinitialspace=True))
    trials: dict[float | None, list[Trial]] = defaultdict(list)
    for number, row in enumerate(rows, first + 2):
        if any(cells := [cell.strip() for cell in row]):
            with blaming(f"{path}, line {number}"):
                if any(cells[len(names) :]):
                    raise ValueError(f"it has more cells than the {len(names)} of the header")
                sparsity, trial = _parsed(dict(zip(names, cells, strict=False)), delimiter)
            trials[sparsity].append(trial)
    if not 0 < (most := max(map(len, trials.values()), default=0)) <= MOST_TRIALS:
        raise UserError(f"{path} has {most} trials for one sparsity, and should have from 1 to {MOST_TRIALS}.")
    if len(trials) > MOST_SPARSITIES:
        raise UserError(f"{path} has {len(trials):,} sparsities, and may have {MOST_SPARSITIES}.")
    return trials


def _header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    for number, line in enumerate(lines):
        for delimiter in ",;\t":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [re.sub(r"^c[ -]?g$", "c_g", cell.strip().lower()) for cell in cells]
            if "c_g" in names and "tokens" in names:
                if repeated := [name for name in COLUMNS if names.count(name) > 1]:
                    raise UserError(f"{path} has two columns named {repeated[0]}.")
                return number, delimiter, names
    raise UserError(f"{path} needs a header that names the columns c_g and tokens, and a row for each trial, in UTF-8.")


def _parsed(cells: Mapping[str, str], delimiter: str) -> tuple[float | None, Trial]:
    def number(name: str, below: float = math.inf) -> float:
        text = "".join(cells.get(name, "").split())
        if name == "tokens" and _POINTED_THOUSANDS.fullmatch(text):
            text = text.replace(".", "")
        elif name == "tokens" and _THOUSANDS.fullmatch(text) and (delimiter != ";" or text.count(",") > 1):
            text = text.replace(",", "")
        elif not _THOUSANDS.match(text):
            text = text.replace(",", ".")
        try:
            value = float(parse_count(text) if name == "tokens" and text[-1:].isalpha() else text.removesuffix("%"))
        except ValueError:
            value = math.nan
        if not 0 < (value := value / 100 if text.endswith("%") else value) < below:
            example = {"c_g": "0.012", "tokens": "1060000 or 1.06M", "sparsity": "0.6 or 60%"}[name]
            raise ValueError(f"{name} cannot be {cells.get(name, '')!r}. Write it like {example}")
        return value

    if (tokens := number("tokens")) < LEAST_TOKENS:
        raise ValueError(f"tokens cannot be {cells['tokens']}. Write the whole count, or a unit as in 1.06B")
    if (reached := _ANSWERS.get(cells.get("reached", "").lower())) is None:
        raise ValueError(f"reached cannot be {cells['reached']!r}. Write true or false")
    return number("sparsity", below=1) if "sparsity" in cells else None, Trial(number("c_g"), tokens, reached)
