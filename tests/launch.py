"""Starting real ranks."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
ON_CPU = os.environ | {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}
# Nothing stays gathered, so a parameter that is used without being fetched fails.
STRICT = {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def launcher(ranks):
    return [BIN / "deepspeed", "--num_gpus", ranks, "--master_port", free_port()]


def run(*words, check=True, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=600, **{"cwd": ROOT} | options)
    assert done.returncode == 0 or not check, done.stdout[-3000:] + done.stderr[-6000:]
    return done
