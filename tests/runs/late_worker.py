"""Run on two ranks: one of gloo's threads drops its last tensor only as Python is about to stop."""

import atexit
import ctypes
import time

if __name__ == "__main__":
    atexit.register(ctypes.PyDLL(None).usleep, 100_000)  # the last handler to run, and it keeps the GIL
    import torch

    from dsprune.parallel.world import join_world

    world = join_world()
    world.total(0)
    time.sleep(0.02 * world.rank)
    torch.distributed.all_reduce(torch.ones(10), async_op=True, group=world.control)
