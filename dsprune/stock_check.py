"""Comparing dsprune's reading of a model with the model that transformers and peft load from the same files."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.utils import logging

from dsprune.cocurve.streaming import StreamedModel
from dsprune.console import say
from dsprune.distill.pair import MicroBatch
from dsprune.errors import UserError
from dsprune.models import modeling_sliced
from dsprune.models.adapter import Adapter
from dsprune.models.architecture import Architecture
from dsprune.models.folder import locate
from dsprune.models.hub import Location
from dsprune.models.meaning import differences, meaning
from dsprune.models.merging import import_peft
from dsprune.models.source import ModelSource
from dsprune.models.tensor_names import HEAD, unwrapped
from dsprune.models.weight_files import read_weights, weight_files
from dsprune.models.weights import stored_tensors

_TOKENS = 32
_WINDOW = 12  # both models get this in place of a longer sliding window, so that few tokens reach beyond it
_TOLERANCE = 2e-3  # of the largest logit. Both compute in float32
_ROUNDING_TOLERANCE = 5e-2  # where transformers has rounded a tensor before the adapter is added, and dsprune after


@torch.no_grad()
def check_against_stock(name: str, model: ModelSource, device: torch.device) -> None:
    """`model` is what `open_model(name)` gave. Only one of its blocks is in memory at a time."""
    architecture, (base, adapter) = model.architecture, locate(name)
    count, generator = min(_TOKENS, architecture.positions), torch.Generator().manual_seed(0)
    ids = torch.randint(architecture.vocabulary, (1, count), generator=generator)
    ids[0, -1] = architecture.vocabulary - 1  # where added tokens are
    ids[ids == getattr(architecture.config, "image_token_id", -1)] = 0
    try:
        with torch.random.fork_rng(devices=[]), _quietly():
            config = transformers.AutoConfig.from_pretrained(base.folder, trust_remote_code=False)
            expected = _stock_logits(_load_stock(base, adapter, config, model), ids, device)
    except UserError:
        raise
    except Exception as error:  # dsprune reads some files that transformers cannot
        cause = " ".join(str(error).split())[:200]
        say(f"transformers cannot run {name} as it is, so dsprune's reading of it was not compared with that: {cause}")
        return
    if not expected.isfinite().all():
        raise UserError(f"The predictions of {name} are not finite, in transformers too. Check its weights.")
    gap = (_our_logits(model, ids, device) - expected).abs().max() / expected.abs().max()
    causes = [
        f"{field} is {theirs} there and {ours} here"
        for field, theirs, ours in differences(meaning(Architecture(config)), meaning(architecture))
        if field not in ("tie_word_embeddings", "vocab_size")  # which the weights may overrule
    ]
    if not gap <= (_ROUNDING_TOLERANCE if adapter and architecture.types.exceptions else _TOLERANCE):
        causes.append(f"on {count} tokens the logits differ by {gap:.1%} of the largest")
    if causes:
        raise UserError(
            f"dsprune does not read {name} as transformers{' with peft' * bool(adapter)} does: {'; '.join(causes)}. It "
            "would prune another model than you have. Load it with transformers, save it again, and prune that."
        )


def _our_logits(model: ModelSource, ids: Tensor, device: torch.device) -> Tensor:
    """By the path that CoCurve and training take, with the rounding that transformers does as it loads."""
    architecture, ids = model.architecture, ids.to(device)
    rounding = dict.fromkeys(architecture.types.exceptions, lambda part: part.to(architecture.dtype))
    shortened = Architecture(_with_short_window(architecture.config))
    model = replace(model, architecture=shortened, weights=model.weights.changed(rounding))
    places = torch.arange(ids.numel(), device=device)
    (head,) = StreamedModel(model, torch.float32, device, len(places)).heads(
        [MicroBatch(ids, places[None], places, ids[0])]
    )
    return head.capped(head.hidden @ head.weight.T)


def _load_stock(base: Location, adapter: Adapter | None, config: Any, model: ModelSource) -> Any:
    """In the type of its files, in which transformers maps them and copies nothing."""
    config, sees = _with_short_window(config), hasattr(config, "vision_config")
    mapping = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING if sees else transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    model_class = mapping[type(config)]
    if hasattr(config, "layer_shapes"):  # the folder's own copy of this class is not run
        model_class = getattr(modeling_sliced, f"Sliced{model_class.__name__}")
    state = _sorted_out_weights(base, model.architecture)
    with _without_adapter(base.folder) as folder:
        stock = model_class.from_pretrained(
            None if state else folder, config=config, state_dict=state, dtype=model.dtype, attn_implementation="eager"
        )
    if not adapter:
        return stock
    if model.architecture.vocabulary != config.get_text_config().vocab_size:
        stock.resize_token_embeddings(model.architecture.vocabulary, mean_resizing=False)
    peft = import_peft(adapter.location.name)
    warnings.filterwarnings("error", "Found missing adapter keys")  # it has not understood their names
    return peft.PeftModel.from_pretrained(stock, adapter.location.folder, torch_device="cpu").get_base_model()


def _sorted_out_weights(base: Location, architecture: Architecture) -> dict[str, Tensor] | None:
    """Only if transformers would miss them under a wrapper's names, or ignore the index's choice between copies."""
    stored, known = read_weights(base), {*architecture.stock_shapes, HEAD}
    names = unwrapped(stored, architecture.family, known, base.name)
    has_copies = sum(len(stored_tensors([path])) for path in weight_files(base)[0]) > len(stored)
    if not has_copies and all(name == plain for name, plain in names.items()):
        return None
    return {plain: stored[name] for name, plain in names.items() if stored.shapes[name]}


@contextmanager
def _without_adapter(folder: Path) -> Iterator[Path]:
    """transformers would load one by itself, before the vocabulary has its size."""
    with TemporaryDirectory() as links:
        for path in folder.absolute().iterdir():
            if not path.name.startswith("adapter_"):
                Path(links, path.name).symlink_to(path)
        yield Path(links)


def _stock_logits(stock: Any, ids: Tensor, device: torch.device) -> Tensor:
    mapped: dict[nn.Parameter, Tensor] = {}

    def widen(module: nn.Module, *_: Any) -> None:
        for parameter in module.parameters():
            mapped[parameter], parameter.data = parameter.data, parameter.data.to(device, torch.float32)

    def restore(*_: Any) -> None:
        for parameter, data in mapped.items():
            parameter.data = data
        mapped.clear()

    for module in stock.modules():
        if hasattr(module, "scalar_embed_scale"):  # which was rounded to the files' type
            module.embed_scale = torch.tensor(module.scalar_embed_scale)
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    for part in _parts(stock):
        part.register_forward_pre_hook(widen)
        part.register_forward_hook(restore)
    return stock.eval()(input_ids=ids.to(device), use_cache=False).logits[0]


def _parts(module: nn.Module) -> Iterator[nn.Module]:
    """Each block, and each module outside the lists of blocks."""
    if isinstance(module, nn.ModuleList):
        yield from module
    elif any(isinstance(inner, nn.ModuleList) for inner in module.modules()):
        for child in module.children():
            yield from _parts(child)
    else:
        yield module


def _with_short_window(config: Any) -> Any:
    text = (config := copy.deepcopy(config)).get_text_config()
    if getattr(text, "sliding_window", None):
        text.sliding_window = min(text.sliding_window, _WINDOW)
    return config


@contextmanager
def _quietly() -> Iterator[None]:
    """Whatever is odd about the files has been said when they were opened."""
    verbosity, shows_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.set_verbosity(verbosity)
        if shows_bars:
            logging.enable_progress_bar()
