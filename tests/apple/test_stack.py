"""No kernel keeps an array on the stack when loops are unrolled last, as Apple's compiler does."""

import sys

import pytest
import torch

from anodize.kernels.devices import APPLE
from anodize.tools import selftest_cases as cases
from anodize.tools.selftest import export
from benchmarks.inspection import front_end
from benchmarks.metal import Kernel
from tests.apple import variants

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs the simulator's headers")

THREADS = (256, 1, 1)  # no kernel has more
# Unrolled first, every index is a constant. Optimized first, `i` becomes `wanted`.
PICKS_BY_A_VARIABLE = """
kernel void picks(device float* x, constant int& count) {
  float sums[8] = {};
  _Pragma("clang loop unroll(disable)") for (int n = 0; n < count; ++n) {
    _Pragma("clang loop unroll(full)") for (int i = 0; i < 8; ++i) { sums[i] += x[8 * n + i]; }
  }
  _Pragma("clang loop unroll(disable)") for (int wanted = 0; wanted < 8; ++wanted) {
    _Pragma("clang loop unroll(full)") for (int i = 0; i < 8; ++i) {
      if (i == wanted) { x[wanted] = sums[i]; }
    }
  }
}
"""
CASES = {
    "4 bits": lambda: variants.every_row_count(
        cases.low_bit_linear(4, torch.half, 70, normalizes=True, shape=(640, 2048))
    ),
    "statistics of several rows": lambda: cases.Case(
        "layer norm",
        lambda x, weight: torch.layer_norm(x, [256]) @ weight.T,
        (torch.randn(4, 256),),
        (torch.randn(64, 256),),
    ),
    "exact integers": lambda: cases.integer_product(1100, 40),
    "attention": lambda: variants.every_row_count(
        cases.attention(torch.half, 70, 600, size=256), 2
    ),
}


@pytest.fixture(scope="module")
def headers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("headers")
    front_end.precompile(folder)
    return folder


def assert_all_in_registers(case, headers):
    for variant in variants.kernels(export(case)):
        code = front_end.optimized(Kernel(variant.source, variant.entry), THREADS, headers)
        assert front_end.stack_arrays(code) == [], variant.entry
        assert front_end.threadgroup_bytes(code) <= APPLE.threadgroup_bytes


def test_the_check_sees_an_array_that_only_this_order_leaves_in_memory(headers):
    code = front_end.optimized(Kernel(PICKS_BY_A_VARIABLE, "picks"), THREADS, headers)
    assert front_end.stack_arrays(code) == ["[8 x float]"]


@pytest.mark.parametrize("name", CASES)
def test_the_hand_written_kernels_keep_their_arrays_in_registers(name, headers):
    assert_all_in_registers(CASES[name](), headers)


@pytest.mark.slow
def test_so_does_every_variant(headers):
    for case in variants.all_cases(every_pair=False):
        assert_all_in_registers(case, headers)
