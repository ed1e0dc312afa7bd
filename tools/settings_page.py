"""Print docs/settings.md from the schema: python tools/settings_page.py > docs/settings.md"""

from dsprune.arguments import FLAGS
from dsprune.config import flag, schema

INTRODUCTION = """\
# Settings

Give a setting as a flag where the table shows one, as `--set key=value` (the value is YAML), or in a YAML file
named by `--config`. `--set` overrides flags, which override the file. Unknown keys are errors. Counts may be written
as `250k`, `1.5M` or `100B`. [The rules](method.md#the-rules) say how those marked "by rule" are chosen.

In Python they are keywords, and bad input raises `dsprune.UserError`:

    summary = dsprune.prune("HuggingFaceTB/SmolLM2-135M", sparsity=0.3, tokens="250k", out="run", train={"lr": 2e-4})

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
