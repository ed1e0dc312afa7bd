"""Several runs in one launch, which takes longer to start than they do to finish."""

import json
import sys

import dsprune

if __name__ == "__main__":
    for settings in json.loads(sys.argv[-1]):
        dsprune.prune(**settings)
