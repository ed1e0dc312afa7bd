"""Convert a run, model or checkpoint to a GGUF file: python tools/to_gguf.py SOURCE --out PATH"""

import sys

from dsprune.cli import main

main(["export", "--format", "gguf", *sys.argv[1:]])
