"""Comparing a Hugging Face folder with the model that it was written from."""

from pathlib import Path

import torch
from torch.nn.functional import kl_div
from transformers import AutoConfig

from dsprune.errors import UserError, blaming
from dsprune.export import reference
from dsprune.models.folder import open_model
from dsprune.models.source import ModelSource
from dsprune.models.tokenizer import open_tokenizer
from dsprune.parallel.hardware import memory_bytes
from dsprune.units.padding import unpad_model

_SAMPLE = "In 1905 the café on Øster Allé sold 12 cakes a day.\n\ndef area(r):\n    return 3.14 * r ** 2\n"
_MOST_TOKENS = 32
_TOLERANCE = 1e-3  # of the largest logit
_MOST_ROUNDING_KL = 0.05  # nats a token


def check(model: ModelSource, folder: Path) -> str:
    """`model` is the source, before any rounding. The folder may be padded."""
    written, rounded = open_model(str(folder)), model.rounded()
    is_exact = _check_weights(model, unpad_model(written, model.architecture))
    ids = torch.tensor([open_tokenizer(str(folder)).encode(_SAMPLE)[: min(_MOST_TOKENS, model.architecture.positions)]])
    source = reference.logits(model, ids)
    if not source.isfinite().all():
        raise UserError("The model's predictions are not finite, so nothing was written.")
    if fits := 4 * written.architecture.parameters < memory_bytes(torch.device("cpu"), 1) / 2:
        found = _logits_in_transformers(written, ids)
    else:
        found = reference.logits(written, ids)
    expected = source if is_exact else reference.logits(rounded, ids)
    if not (error := (found - expected).abs().max()) <= _TOLERANCE * expected.abs().max():
        raise UserError(f"The export's logits differ from the source's by {error:.3g}, so nothing was written.")
    how = "loaded by transformers" if fits else "run a layer at a time"
    if is_exact:
        return f"the weights are exact and, {how}, it gives the source's logits"
    kl = kl_div(found.log_softmax(-1), source.log_softmax(-1), reduction="sum", log_target=True) / ids.numel()
    if not kl <= _MOST_ROUNDING_KL:
        raise UserError(
            f"Rounding the weights puts the export at a KL of {kl:.3g} from its source, so nothing was written. "
            "Use --dtype float32."
        )
    return f"the weights are the source's, rounded, and, {how}, it is at a KL of {kl.abs():.1g} from the source"


def _check_weights(model: ModelSource, written: ModelSource) -> bool:
    """Returns whether rounding has changed nothing."""
    is_exact = True
    ours, theirs = (each.weights.in_runs(model.weights) for each in (model, written))
    for (name, source), (_, found) in zip(ours, theirs, strict=True):
        expected = source.to(model.architecture.dtype_of(name))
        if expected.dtype != found.dtype or not torch.equal(expected, found):
            cause = "is not finite in the source" if expected.isnan().any() else "does not read back as it was written"
            raise UserError(f"{name} {cause}, so nothing was written.")
        is_exact = is_exact and (source.dtype == found.dtype or torch.equal(source, found.to(source.dtype)))
    return is_exact


@torch.no_grad()
def _logits_in_transformers(written: ModelSource, ids: torch.Tensor) -> torch.Tensor:
    model_class = type(written.architecture.stock_skeleton())  # the folder's own copy of it is not run
    with blaming("transformers cannot load the export, so nothing was written"):
        config = AutoConfig.from_pretrained(written.folder, trust_remote_code=False)
        loaded, found = model_class.from_pretrained(
            written.folder, config=config, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        if problems := {kind: names for kind, names in found.items() if names}:
            raise ValueError(problems)
        return loaded(input_ids=ids, use_cache=False).logits
