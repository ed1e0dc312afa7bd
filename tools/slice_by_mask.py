"""Remove the units that a mask file lists: python tools/slice_by_mask.py MODEL --mask FILE --out FOLDER"""

import sys

from dsprune.cli import main

if not any(word.startswith(("--mask", "-h", "--help")) for word in sys.argv):
    sys.exit(__doc__)
main(["export", *sys.argv[1:]])
