"""What this machine is good at."""

import ctypes
import os
import platform
import shutil
from contextlib import suppress
from pathlib import Path

import torch

from dsprune.config import DTypeName
from dsprune.errors import UserError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h


def fast_dtype(device: torch.device) -> DTypeName:
    """bfloat16 where the processor multiplies it natively. Emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(Path("/proc/cpuinfo").read_text().split())
    return "bfloat16" if native else "float32"


def memory_bytes(device: torch.device, local_ranks: int) -> int:
    """The memory that one rank may use."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, ValueError):
        memory = min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return memory // local_ranks


def check_fits(parameters: int, dtype: DTypeName, device: torch.device, who_needs: str, advice: str = "") -> None:
    needed, present = parameters * getattr(torch, dtype).itemsize, memory_bytes(device, 1)
    if needed > present:
        raise UserError(f"{who_needs} {needed / 2**30:.1f} GiB on one device, which has {present / 2**30:.1f}.{advice}")


def has_compiler() -> bool:
    return shutil.which(os.environ.get("CXX", "g++")) is not None


def reuse_freed_memory(device: torch.device) -> None:
    """Keep freed blocks in glibc's heap. Otherwise every large CPU temporary is mapped and faulted in anew."""
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
