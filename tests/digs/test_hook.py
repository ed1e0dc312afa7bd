import re
import sys

import pytest

from tests import launch
from tests.launch import ON_CPU


def test_the_hook_equals_two_backward_passes_on_one_rank():
    launch.run(sys.executable, "-m", "tests.digs.hook_ranks", env=ON_CPU)


def test_the_hook_equals_two_backward_passes_on_two_ranks():
    launch.run(*launch.launcher(2), "--module", "tests.digs.hook_ranks", env=ON_CPU)


def test_the_example_prunes_its_network():
    printed = launch.run(sys.executable, "examples/gncl_loop.py").stdout
    sparsity, loss = map(float, re.findall(r"sparsity ([\d.]+)%, loss ([\d.]+)", printed)[-1])
    assert sparsity == pytest.approx(50, abs=1.5)
    assert loss < 0.1  # predicting zero gives 0.43
