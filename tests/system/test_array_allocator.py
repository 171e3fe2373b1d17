"""The allocator is installed in a child process, since it would stay in use."""

import sys

import pytest

from callwarden.system.array_allocator import ALLOCATOR_NAME
from tests.support import prerequisites
from tests.support.helpers import run_cli

# The arrays outlive every module. Development mode aborts on a buffer that goes to another allocator's free.
CODE = """
import gc, sys
import numpy as np
from callwarden.system.array_allocator import install_raw_allocator
earlier = np.arange(3)
install_raw_allocator()
gc.collect()
np.full(100, 7)
zeros = np.zeros(100, int)
resized = np.arange(4)
resized.resize(1000, refcheck=False)
sys.arrays = earlier, zeros, resized, np.empty(0)
print(*map(np.empty.__self__.get_handler_name, sys.arrays), *(array.sum() for array in sys.arrays))
"""


@pytest.mark.parametrize(
    "get_python", [lambda: sys.executable, prerequisites.require_tflite_python], ids=["new", "old"]
)
def test_later_arrays_use_the_raw_allocator(get_python):
    result = run_cli("-X", "dev", "-c", CODE, command=[get_python()])
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.split() == ["default_allocator", *[ALLOCATOR_NAME] * 3, "3", "0", "6", "0.0"]
