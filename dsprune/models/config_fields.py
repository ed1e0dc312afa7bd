"""A config.json's own fields. They are edited and never rewritten, since transformers is only one of their readers."""

import copy
from typing import Any

import transformers

from dsprune.models.dialects import add_older_spellings
from dsprune.models.privacy import without_paths

Fields = dict[str, Any]

# They tell how the model was once run or stored, or name code that is not copied.
_LEFTOVERS = {
    "_attn_implementation",
    "_attn_implementation_autoset",
    "_commit_hash",
    "attn_implementation",
    "auto_map",
    "custom_pipelines",
    "gradient_checkpointing",
    "output_attentions",
    "output_hidden_states",
    "return_dict",
    "transformers_weights",
}
_DERIVED = {"per_layer_config", "allow_global_per_layer_attribute_access"}  # from `layer_shapes`
_INNER_CONFIGS = "text_config", "vision_config"


def without_leftovers(fields: Fields) -> Fields:
    """Training turns the cache off, too."""
    unwanted = _LEFTOVERS | _DERIVED if "layer_shapes" in fields else _LEFTOVERS

    def cleaned(section: Fields) -> Fields:
        kept = {key: value for key, value in section.items() if key not in unwanted}
        inner = {key: cleaned(kept[key]) for key in _INNER_CONFIGS if kept.get(key)}
        return kept | inner | ({"use_cache": True} if "use_cache" in kept else {})

    return without_paths(cleaned(fields))


def parse(fields: Fields) -> Any:
    """As the class that `AutoConfig.from_pretrained` chooses."""
    fields = copy.deepcopy(fields)
    if fields["model_type"] == "mistral" and "layer_types" in fields:
        fields["model_type"] = "ministral"
    return transformers.AutoConfig.for_model(**fields)


def edited(source: Fields, config: Any) -> Fields:
    """`source`, with the least changes that make it say what `config` does."""
    fields = copy.deepcopy(source)
    _edit(fields, config, only_defaults=False)
    _edit(fields, config, only_defaults=True)  # those that follow from what has just changed, such as head_dim
    add_older_spellings(fields, config)
    return fields


def _edit(fields: Fields, config: Any, only_defaults: bool) -> None:
    before, after = parse(fields).to_dict(), config.to_dict()
    changes = [(fields, config, key, old, new) for key, old, new in _changes(before, after)]
    for inner in filter(after.get, _INNER_CONFIGS):
        for key, old, new in _changes(before[inner], after[inner]):
            is_flat = inner == "text_config" and not fields.get(inner) and config.model_type == "qwen2_5_vl"
            section = fields if is_flat else fields.setdefault(inner, {})
            changes.append((section, getattr(config, inner), key, old, new))
            if inner == "text_config" and fields.get(key) == old is not None:  # some configs say it in both places
                changes.append((fields, config, key, old, new))
    for section, owner, key, _, new in changes:
        aliases = {"torch_dtype": "dtype", **owner.attribute_map}
        names = [name for name in section if aliases.get(name, name) == key]
        if only_defaults and any(section[name] is not None for name in names):
            continue
        for name in names or [key]:
            if new is None:
                section.pop(name, None)
            else:
                section[name] = new


def _changes(before: Fields, after: Fields) -> list[tuple[str, Any, Any]]:
    keys = (key for key in before | after if key not in _INNER_CONFIGS and not key.startswith("_"))
    return [(key, before.get(key), after.get(key)) for key in keys if before.get(key) != after.get(key)]
