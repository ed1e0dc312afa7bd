"""Convert a run, model or checkpoint to a Hugging Face folder: python tools/to_hf.py SOURCE --out PATH"""

import sys

from dsprune.cli import main

main(["export", "--format", "hf", *sys.argv[1:]])
