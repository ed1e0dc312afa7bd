"""Training elsewhere: stock transformers models under stock DeepSpeed, saved with its own `save_checkpoint`."""

import argparse
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field

import torch
from safetensors.torch import save_file

from dsprune.parallel.world import join_world
from tests import tiny


@dataclass
class Training:
    stage: int
    precision: str = "fp32"
    family: str = "llama"
    frozen: str | None = None  # a part of these parameters' names
    wrapped: bool = False
    adapter: bool = False
    goes_on: bool = False  # to a second checkpoint, in another folder
    sizes: dict = field(default_factory=dict)
    zero: dict = field(default_factory=dict)
    config: dict = field(default_factory=dict)


class Touching:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


class Wrapper(torch.nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = torch.nn.Sequential(OrderedDict(_orig_mod=module))

    def forward(self, *arguments, **keywords):
        return self.module[0](*arguments, **keywords)


def train_each(root, trainings):
    """Leaves the checkpoints, and beside each the weights that its engine gathered."""
    import deepspeed

    from dsprune.parallel.zero import start_deepspeed

    world = join_world()
    start_deepspeed()
    for name, training in trainings.items():
        if training.precision == "fp16" and not deepspeed.get_accelerator().is_fp16_supported():
            continue
        model = tiny.model(training.family, **training.sizes)
        if world.is_main:
            model.config.save_pretrained(root / name)
            tiny.tokenizer().save_pretrained(root / name)
        if training.adapter:
            model.model.layers[0].self_attn.q_proj.lora_A = torch.nn.Linear(48, 2).requires_grad_(False)
        parameters = dict(model.named_parameters())
        for key, parameter in parameters.items():
            parameter.requires_grad &= not training.frozen or training.frozen not in key
        groups = [[each for each in parameters.values() if each.requires_grad and each.ndim == rank] for rank in (2, 1)]
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "zero_optimization": {"stage": training.stage, "reduce_bucket_size": 10**5} | training.zero,
            "bf16": {"enabled": training.precision == "bf16"},
            "fp16": {"enabled": training.precision == "fp16", "initial_scale_power": 4},
        }
        engine = deepspeed.initialize(
            model=Wrapper(model) if training.wrapped else model,
            optimizer=torch.optim.AdamW([{"params": group} for group in groups], 0.01),
            config=config | training.config,
        )[0]
        ids = torch.randint(263, (1, 8), generator=torch.Generator().manual_seed(world.rank))
        engine.backward(engine(ids, labels=ids).loss)
        engine.step()
        foreign = {"args": argparse.Namespace(lr=1), "config": model.config, "counts": defaultdict(int, a=1)}
        engine.save_checkpoint(root / name, client_state=foreign | {"ids": ids, "trap": Touching(root / "touched")})
        gathered, working = {}, {}
        for key, parameter in parameters.items():
            master = deepspeed.utils.safe_get_full_fp32_param(parameter) if parameter.requires_grad else None
            with deepspeed.zero.GatheredParameters(parameter):
                working[key] = parameter.detach().clone()
            gathered[key] = (working[key] if master is None else master).detach().float().clone()
        if world.is_main:
            save_file(gathered, root / f"{name}.safetensors")
            save_file(working, root / f"{name}-working.safetensors")
        if training.goes_on:
            engine.backward(engine(ids, labels=ids).loss)
            engine.step()
            engine.save_checkpoint(root / f"{name}-later")
        engine.destroy()
