import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM

from dsprune.data import Corpus


def scalars(run):
    """TensorBoard's curves, as {name: {step: value}}."""
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    return {name: {event.step: event.value for event in events.Scalars(name)} for name in events.Tags()["scalars"]}


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def load(folder):
    return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)


def block_weights(model):
    return sum(parameter.numel() for parameter in model.model.layers.parameters() if parameter.ndim == 2)


@torch.no_grad()
def held_out_kl(model, trained, run):
    ids = Corpus(run / "data").held_out(64, 8192).input_ids
    log_q, log_p = (each(ids).logits.flatten(0, 1).log_softmax(-1) for each in (model, load(trained)))
    return F.kl_div(log_q, log_p, log_target=True, reduction="batchmean").item()
