"""Distillation as it is usually written: stock transformers under ZeRO-3, fused AdamW, and KL over full logits."""

from collections.abc import Sequence
from functools import partial

import torch
from transformers import AutoModelForCausalLM

from benchmarks.timing import Values, step_flops, timed
from dsprune.config import parse_settings
from dsprune.models.architecture import Architecture
from dsprune.parallel.hardware import reuse_freed_memory
from dsprune.parallel.world import join_world

GPU_LAYOUTS = "4r", "2", "8r", "4", "8"  # by the memory that they need


def measure(values: Values, steps: int, layouts: Sequence[str] | None, reuse_heap: bool = False) -> Values:
    """In the best layout that fits. `reuse_heap` gives it the allocator settings that dsprune uses on a CPU."""
    import deepspeed

    from dsprune.parallel.zero import start_deepspeed

    settings, world = parse_settings(values), join_world()
    device, dtype, rows = world.device, getattr(torch, settings.dtype), settings.batch_rows // world.size
    if reuse_heap:
        reuse_freed_memory(device)
    start_deepspeed()
    student, teacher = (AutoModelForCausalLM.from_pretrained(settings.model, dtype=dtype).to(device) for _ in range(2))
    dense = Architecture(student.config)
    for table in student.get_input_embeddings(), student.get_output_embeddings():
        table.requires_grad_(not settings.train.freeze_embeddings)
    for module in student.modules():
        if isinstance(module, torch.nn.Dropout):  # dsprune trains without
            module.p = 0
    adam = torch.optim.AdamW([weight for weight in student.parameters() if weight.requires_grad], 1e-4, fused=True)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": rows,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "zero_optimization": {"stage": 3},
    }
    student = deepspeed.initialize(model=student.train(), optimizer=adam, config=dict(config))[0]
    teacher = deepspeed.initialize(model=teacher, config=dict(config))[0]

    def step(size: int) -> None:
        for ids in torch.randint(dense.vocabulary, (rows, settings.seq_len), device=device).split(size):
            with torch.no_grad():
                log_p = teacher(ids, use_cache=False).logits.float().log_softmax(-1).flatten(0, 1)
            log_q = student(ids, use_cache=False).logits.float().log_softmax(-1).flatten(0, 1)
            student.backward(torch.nn.functional.kl_div(log_q, log_p, log_target=True, reduction="batchmean"))
            student.step()

    found: list[Values] = []
    for layout in layouts or (GPU_LAYOUTS if device.type == "cuda" else [str(rows)]):
        size, recompute = int(layout.removesuffix("r")), layout.endswith("r")
        (student.module.gradient_checkpointing_enable if recompute else student.module.gradient_checkpointing_disable)()
        student.set_train_micro_batch_size(size)
        student.set_train_batch_size(settings.batch_rows)
        try:
            figures = timed(partial(step, size), steps, settings, step_flops(dense, dense, settings))
        except torch.OutOfMemoryError:
            if not found:
                raise
            break
        found.append({"micro_batch": size, "recompute": recompute} | figures)
    return max(found, key=lambda figures: figures["tokens_per_second"])
