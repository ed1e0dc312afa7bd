"""Running GPTModel without a GPU, in a process that does nothing else.

`python on_cpu.py CHECKPOINT FILE` replaces the token ids in a safetensors file by their logits. It is a script so that
it need not import transformers.
"""

import contextlib
import sys
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

OPTIONS: dict[str, Any] = {
    "parallel_output": False,
    "params_dtype": torch.float32,
    "use_cpu_initialization": True,
    "perform_initialization": False,
}


def stand_in_for_cuda() -> None:
    """Only where things are placed changes, and nothing that is computed."""
    from megatron.core.fusions import fused_softmax
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

    class OnCPU(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
            moved = {name: "cpu" if name == "device" else value for name, value in (keywords or {}).items()}
            return function(*arguments, **moved)

    def on_cpu(function: Any) -> Any:
        def moved(*arguments: Any) -> Any:
            with OnCPU():
                return function(*arguments)

        return moved

    cuda: Any = torch.cuda
    cuda.current_device, cuda.synchronize = lambda: "cpu", lambda *_: None
    CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
    for mask in "get_default_causal_mask", "get_sliding_window_causal_mask":
        setattr(fused_softmax, mask, on_cpu(getattr(fused_softmax, mask)))


def logits(model: Any, ids: Tensor) -> Tensor:
    return model.eval()(ids, torch.arange(ids.shape[1]).expand_as(ids), None)


@torch.no_grad()
def main(folder: str, exchange: str) -> None:
    modules: dict[str, Any] = sys.modules
    modules.update(dict.fromkeys(["transformer_engine", "apex"]))  # megatron-core prefers their layers, which need CUDA
    import gpt_model
    from megatron.core import parallel_state

    stand_in_for_cuda()
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    model = gpt_model.load(gpt_model.build(folder, **OPTIONS), folder)
    save_file({"logits": logits(model, load_file(exchange)["ids"]).contiguous()}, exchange)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
