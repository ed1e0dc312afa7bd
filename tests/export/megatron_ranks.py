"""What real ranks do with the exports, all through megatron-core's own model, loader and saver."""

import json

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from dsprune.export.megatron import on_cpu
from dsprune.parallel.world import join_world

IDS = torch.randint(263, (2, 24), generator=torch.Generator().manual_seed(0))


def load_and_save(root, names, saved, trained):
    """Leaves logits in `root/logits`, and checkpoints in `root/saved` and `root/trained`."""
    from megatron.core import dist_checkpointing, parallel_state

    from dsprune.export.megatron import gpt_model

    def loaded(name):
        folder = root / "megatron" / name
        return gpt_model.load(gpt_model.build(folder, **on_cpu.OPTIONS), folder)

    def save(model, folder, **metadata):
        folder.mkdir(parents=True, exist_ok=True)
        state = {"model": model.sharded_state_dict(metadata=metadata), "iteration": 7}
        state["optimizer"] = dist_checkpointing.ShardedTensor.from_rank_offsets(
            "optimizer.state.exp_avg.decoder.final_layernorm.weight", torch.ones(48), replica_id=dist.get_rank()
        )
        dist_checkpointing.save(state, str(folder))

    world, logits = join_world(), {}
    on_cpu.stand_in_for_cuda()
    for tp in 1, 2:
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(tp)
        for name in names:
            with torch.no_grad():
                logits[f"{name} {tp}"] = on_cpu.logits(loaded(name), IDS).contiguous()
    sharded = gpt_model.build(folder := root / "megatron" / "llama", **on_cpu.OPTIONS | {"parallel_output": True})
    with torch.no_grad():
        positions = torch.arange(IDS.shape[1]).expand_as(IDS)
        logits["llama loss"] = gpt_model.load(sharded, folder).eval()(IDS, positions, None, labels=IDS).contiguous()
    keys = {}
    for name in saved:
        save(model := loaded(name), root / "saved" / name, singleton_local_shards=name == "mistral")
        _, unused, absent = dist_checkpointing.load(
            model.sharded_state_dict(), str(root / "megatron" / name), strict="return_all"
        )
        keys[name] = {"unused": sorted(unused), "absent": sorted(absent)}
    for name in trained:
        model = loaded(name)
        scores = on_cpu.logits(model, IDS)
        torch.nn.functional.cross_entropy(scores[:, :-1].flatten(0, 1), IDS[:, 1:].flatten()).backward()
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad
        save(model, root / "trained" / name)
        with torch.no_grad():
            logits[f"{name} trained"] = on_cpu.logits(model, IDS).contiguous()
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(1, pipeline_model_parallel_size=2)
    staged = root / "megatron" / "staged"
    model = gpt_model.build(staged, use_cpu_initialization=True, perform_initialization=False)
    save(gpt_model.load(model, staged), root / "saved" / "staged")
    if world.is_main:
        save_file(logits, root / "logits")
        (root / "keys.json").write_text(json.dumps(keys))
