"""Several runs in one launch, which takes longer to start than they do to finish."""

import json
import sys

import dsprune


def prune_each(jobs):
    for settings in jobs:
        dsprune.prune(**{"runtime.report": False} | settings)


if __name__ == "__main__":
    prune_each(json.loads(sys.argv[-1]))
