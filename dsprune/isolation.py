"""What dsprune and its libraries change in a process, put back for a caller that goes on to other work."""

import os
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
import torch
import torch._dynamo.config
import torch._functorch.config

from dsprune.parallel.hardware import restore_allocator

# The globals that a run sets, by module, with their values in a module that has only just been imported.
_LIBRARY_GLOBALS: dict[str, dict[str, object]] = {
    "deepspeed.comm.comm": {"cdb": None},
    "deepspeed.utils.groups": {"mpu": None, "mesh_device": None, "_WORLD_GROUP": None},
    "deepspeed.utils.nvtx": {"enable_nvtx": True},
}
_GLOBALS = (
    (sys, "excepthook"),  # torch puts the rank before each line of a traceback
    (torch.nn.functional, "linear"),  # ZeRO-3 replaces it for good with one that rounds differently
    (torch.cuda, "current_device"),
    (torch._dynamo.config, "recompile_limit"),
    (torch._dynamo.config, "accumulated_recompile_limit"),
    (torch._dynamo.config, "skip_nnmodule_hook_guards"),
    (torch._dynamo.config, "force_parameter_static_shapes"),
    (torch._dynamo.config, "force_nn_module_property_static_shapes"),
    (torch._functorch.config, "recompute_views"),
)


@contextmanager
def process_left_as_found() -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(_restore_environment, dict(os.environ))
        stack.callback(restore_allocator)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        stack.enter_context(torch.random.fork_rng(gpus))
        for gpu in gpus:
            stack.callback(torch.cuda.set_device, gpu)
        for owner, name in _GLOBALS:
            stack.callback(setattr, owner, name, getattr(owner, name))
        for module, fresh in _LIBRARY_GLOBALS.items():
            found = {name: getattr(sys.modules.get(module), name, value) for name, value in fresh.items()}
            stack.callback(_restore_globals, module, found)
        # Notebooks often change these.
        stack.enter_context(torch.enable_grad())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield


def _restore_environment(found: dict[str, str]) -> None:
    for name in os.environ.keys() - found.keys():
        del os.environ[name]
    os.environ.update(found)


def _restore_globals(module: str, found: dict[str, object]) -> None:
    if module in sys.modules:
        vars(sys.modules[module]).update(found)
