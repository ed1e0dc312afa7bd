"""What transformers 4 and its contemporaries need in a config that transformers 5 wrote. They ignore the rest."""

from typing import Any


def add_older_spellings(fields: dict[str, Any], config: Any) -> None:
    """`fields` are those of `config`. Those that transformers 4 wrote mostly need nothing."""
    text, section = config.get_text_config(), fields.get("text_config") or fields
    if section.get("rope_parameters"):
        section.pop("rope_scaling", None)
        section |= _rotary_fields(text)
    if "dtype" in fields:
        fields["torch_dtype"] = fields["dtype"]
    if section is not fields:  # version 4 asks the language model, and version 5 the whole
        stated = section.get("tie_word_embeddings", getattr(text, "tie_word_embeddings", False))
        if stated != config.tie_word_embeddings:
            section["tie_word_embeddings"] = config.tie_word_embeddings
    if config.model_type == "gemma2" and config.attn_logit_softcapping:
        fields["_attn_implementation"] = "eager"  # in 4.57 and 5.17 the default kernel ignores the cap


def _rotary_fields(text: Any) -> dict[str, Any]:
    scaling, fields = dict(text.rope_parameters), {}
    if "full_attention" in scaling:
        fields["rope_local_base_freq"] = scaling["sliding_attention"]["rope_theta"]
        scaling = dict(scaling["full_attention"])
    fields |= {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling}
    if scaling["rope_type"] == "default" and "mrope_section" not in scaling:
        return fields
    if text.model_type == "phi3":  # which takes three keys and no others
        scaling["type"] = scaling.pop("rope_type")
        fields["original_max_position_embeddings"] = scaling.pop("original_max_position_embeddings")
    return fields | {"rope_scaling": scaling}
