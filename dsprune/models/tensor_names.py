"""From the names that tensors were saved under to those of the stock model, and back."""

import re
from collections.abc import Collection, Container, Iterable

from dsprune.errors import UserError
from dsprune.models.families import Family

HEAD = "lm_head.weight"
# What torch.compile, activation checkpointing and FSDP put into the names of the modules that they wrap.
WRAPPERS = "_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"


def stock_name(family: Family, name: str, known: Container[str] = ()) -> str:
    """A model that was saved without its head lacks the first part of the `known` names."""
    for pattern, replacement in family.renames.items():
        name = re.sub(pattern, replacement, name)
    longer = f"{family.decoder.partition('.')[0]}.{name}"
    return longer if name not in known and longer in known else name


def published_name(family: Family, name: str) -> str:
    prefix = next((prefix for prefix in family.published if name.startswith(prefix)), "")
    return family.published.get(prefix, "") + name.removeprefix(prefix)


def unwrapped(names: Iterable[str], family: Family, known: Collection[str], owner: str) -> dict[str, str]:
    """Each name without the modules that training put around the model, such as `module` and `_orig_mod`."""
    plain = {name: without_parts(name, WRAPPERS) for name in names}
    last_norms = (name.split(".") for name in plain.values() if f".{name}".endswith(f".{family.last_norm}.weight"))
    prefixes = {"".join(f"{part}." for part in parts[:depth]) for parts in last_norms for depth in range(len(parts))}

    def found_under(prefix: str) -> int:
        inside = (name.removeprefix(prefix) for name in plain.values() if name.startswith(prefix))
        return sum(stock_name(family, name, known) in known for name in inside)

    counts = {prefix: found_under(prefix) for prefix in sorted(prefixes | {""})}
    best = max(counts, key=counts.__getitem__)
    if rivals := [prefix for prefix in counts if counts[prefix] == counts[best] and not prefix.startswith(best)]:
        raise UserError(f"{owner} holds more than one model: one under {best}* and one under {rivals[0]}*.")
    return {name: own.removeprefix(best) for name, own in plain.items()}


def without_parts(name: str, unwanted: Container[str]) -> str:
    return ".".join(part for part in name.split(".") if part not in unwanted)
