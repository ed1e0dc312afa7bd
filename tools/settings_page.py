"""Print docs/settings.md from the schema: python tools/settings_page.py > docs/settings.md"""

from dsprune.arguments import FLAGS
from dsprune.config import flag, schema

INTRODUCTION = """\
# Settings

Give a setting as a flag where the table shows one, as `--set key=value` (the value is YAML), or in a YAML file
named by `--config`. `--set` overrides flags, which override the file. Unknown keys are errors. Counts may be written
as `250k`, `1.5M` or `100B`. [The rules](method.md#the-rules) say how those marked "by rule" are chosen.

In [Python](python.md) they are keywords.

A count is at most 10¹⁵. The tokens of a step, of validation and of a measurement of curvature are at most 2²⁶, those
that the model writes 10⁹, and `tp` 256. A YAML file has at most 1 MiB and 20,000 values, and no key twice.

This page is printed by `tools/settings_page.py`.

| Key | Flag | Default | Meaning |
|---|---|---|---|"""


def page() -> str:
    lines = [INTRODUCTION]
    for key, field in schema().items():
        if field.is_required():
            default = "required"
        elif field.json_schema_extra:
            default = "by rule"
        else:
            default = "none" if field.default in (None, []) else f"`{field.default}`"
        option = f"`{flag(key)}`" if key in FLAGS else ""
        lines.append(f"| `{key}` | {option} | {default} | {field.description} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(page(), end="")
