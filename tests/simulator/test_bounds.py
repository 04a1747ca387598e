"""A sanitized kernel is held to the lengths that a test declares for its bindings."""

import numpy as np
import pytest

from tests.apple.exact_bounds import LENGTHS_MARK
from tests.simulator.metal import MetalError

MOVE = """struct Wide { char bytes[5]; };
kernel void main0(device const char* a, device char* b, constant int* at) {
  if (at[2] == 1) {
    b[at[1]] = a[at[0]];
  } else {
    *(device Wide*)(b + at[1]) = *(device const Wide*)(a + at[0]);
  }
}"""


@pytest.fixture
def move(open_device):
    """Between two tensors of 7 bytes that lie side by side in one buffer."""
    device = open_device(executor="cpu", profile="default", sanitize="on")
    pipeline, buffer = device.pipeline(MOVE), device.buffer(np.zeros(64, np.int8))

    def run(*source_target_width):
        parameters = np.int32([*source_target_width, 7, 7, LENGTHS_MARK]).tobytes()
        device.run(pipeline, [(buffer, 16), (buffer, 23), parameters])

    return run


@pytest.mark.parametrize(
    ("last_good", "first_bad", "message"),
    [
        ((6, 0, 1), (7, 0, 1), "read of 1 bytes at offset 7 of buffer 0, which has 7"),
        ((0, 0, 1), (0, -1, 1), "write of 1 bytes at offset -1 of buffer 1"),
        ((2, 0, 5), (3, 0, 5), "read of 5 bytes at offset 3 of buffer 0"),
        ((0, 2, 5), (0, 3, 5), "write of 5 bytes at offset 3 of buffer 1"),
    ],
)
def test_one_byte_too_far_is_an_error(move, last_good, first_bad, message):
    move(*last_good)
    with pytest.raises(MetalError, match=message):
        move(*first_bad)
