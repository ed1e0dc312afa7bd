"""What this machine is good at."""

import ctypes
import gc
import os
import platform
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from dsprune.config import DTypeName
from dsprune.errors import UserError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h
CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**28}  # how many exist at once


@dataclass(frozen=True)
class Machine:
    """A job's devices, real or planned."""

    kind: str  # cpu or cuda
    ranks: int
    memory: int  # of one rank
    dtype: DTypeName  # the faster one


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


def spare_bytes(device: torch.device) -> int:
    """What may stay on a GPU now, instead of waiting on disk. On a CPU, the page cache does that."""
    if device.type != "cuda":
        return 0
    usable = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return (usable - torch.cuda.memory_allocated(device)) * 3 // 5


def peak_memory_bytes(device: torch.device) -> int:
    """Of this process so far."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def matrix_flops(device: torch.device, dtype: DTypeName) -> float:
    """The best rate of a few large products."""
    size = 8192 if device.type == "cuda" else 2048
    matrix, times = torch.ones(size, size, dtype=getattr(torch, dtype), device=device), []
    for _ in range(4):
        started = time.perf_counter()
        matrix @ matrix
        synchronize(device)
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)


def release_memory() -> None:
    """A closed engine lives on in reference cycles, and building one leaves large holes in the heap."""
    gc.collect()
    torch.cuda.empty_cache()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def check_fits(parameters: int, dtype: DTypeName, device: torch.device, who_needs: str, advice: str = "") -> None:
    needed, present = parameters * getattr(torch, dtype).itemsize, memory_bytes(device, 1)
    if needed > present:
        raise UserError(f"{who_needs} {needed / 2**30:.1f} GiB on one device, which has {present / 2**30:.1f}.{advice}")


def has_compiler() -> bool:
    return shutil.which(os.environ.get("CXX", "g++")) is not None


def reuse_freed_memory(device: torch.device, reuse: bool = True) -> None:
    """Keep freed blocks in glibc's heap, with the holes that this leaves, or map and fault in each large one anew."""
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0 if reuse else 2**16)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**17)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def restore_allocator() -> None:
    """Where glibc's own tuning ends up in a process that has freed a large block. It cannot be switched on again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 2**16)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**26)
        libc.malloc_trim(0)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
