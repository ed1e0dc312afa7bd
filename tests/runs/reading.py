import shutil

import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM

from dsprune.config import parse_settings
from dsprune.data import Corpus
from dsprune.run_folder import RunFolder
from dsprune.settings_file import read_settings_file


def text_of(run):
    return RunFolder(run).text(parse_settings(read_settings_file(run / "config.yaml")))


def scalars(run):
    """TensorBoard's curves, as {name: {step: value}}."""
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    return {name: {event.step: event.value for event in events.Scalars(name)} for name in events.Tags()["scalars"]}


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def rewind(run, copy, step):
    """A copy of a finished run, as if it had been killed after this step."""
    shutil.copytree(run, copy, ignore=shutil.ignore_patterns("model", "summary.json"))
    for checkpoint in (copy / "checkpoints").iterdir():
        if int(checkpoint.name.split("-")[1]) > step:
            shutil.rmtree(checkpoint)


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)


def block_weights(model):
    blocks = model.transformer.h if hasattr(model, "transformer") else model.model.layers
    return sum(parameter.numel() for parameter in blocks.parameters() if parameter.ndim == 2)


@torch.no_grad()
def kl(model, dense, ids, scored=slice(None)):
    log_q, log_p = (each(ids).logits[scored].flatten(0, -2).log_softmax(-1) for each in (model, dense))
    return F.kl_div(log_q, log_p, log_target=True, reduction="batchmean").item()


def held_out_kl(model, trained, run):
    return kl(model, load(trained), Corpus(run / "data").held_out(64, 8192).input_ids)
