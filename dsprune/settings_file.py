"""Settings as YAML: a run's config.yaml, a user's own file, and the values of `--set`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from dsprune import files
from dsprune.config import flatten
from dsprune.errors import UserError, blaming

FORMAT_VERSION = 1
# A comment, so that what any YAML library reads from the file can be given to `prune` as it is.
_HEADING = "# dsprune settings, format version "
MOST_BYTES, MOST_VALUES = 2**20, 20_000


def read_settings_file(path: Path) -> dict[str, Any]:
    with blaming(f"Cannot read the settings in {path}"):
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise ValueError(f"a settings file is limited to {MOST_BYTES:,} bytes.")
        if (stated := re.match(rf"{_HEADING}(\d+)".encode(), content)) and int(stated[1]) > FORMAT_VERSION:
            raise UserError(f"{path} was written by a newer dsprune. Upgrade to use it.")
        tree = parse_yaml(content)
    if not isinstance(tree, dict):
        raise UserError(f"{path} should hold settings, one `name: value` a line.")
    return dict(flatten(tree))


def write_settings_file(path: Path, tree: Mapping[str, Any]) -> None:
    with files.atomic(path) as partial:
        partial.write_text(f"{_HEADING}{FORMAT_VERSION}\n{yaml.safe_dump(tree, sort_keys=False)}")


def parse_yaml(text: str | bytes) -> Any:
    """Its shape is checked first: aliases can make a few lines endless, and of two equal keys one would be lost."""
    waiting, seen = [yaml.compose(text, yaml.SafeLoader)], 0
    while waiting:
        node, seen = waiting.pop(), seen + 1
        if seen + len(waiting) > MOST_VALUES:
            raise ValueError(f"it has more than {MOST_VALUES:,} values, or an anchor that names itself.")
        if isinstance(node, yaml.SequenceNode):
            waiting += node.value
        elif isinstance(node, yaml.MappingNode):
            names = set()
            for key, value in node.value:
                if isinstance(key, yaml.ScalarNode):
                    if key.value in names:
                        raise ValueError(f"{key.value} is given a second time in line {key.start_mark.line + 1}.")
                    names.add(key.value)
                waiting += key, value
    return yaml.safe_load(text)
