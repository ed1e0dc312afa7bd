"""Convert a run, model or checkpoint to a megatron-core checkpoint: python tools/to_megatron.py SOURCE --out PATH"""

import sys

from dsprune.cli import main

main(["export", "--format", "megatron", *sys.argv[1:]])
