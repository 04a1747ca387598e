import numpy as np
import pytest
import torch

from anodize import bitstream
from anodize.ops.dequantize import dequantize


def pack_as_one_integer(row, bits):
    number = sum(int(code) << (index * bits) for index, code in enumerate(row))
    return list(number.to_bytes(-(-len(row) * bits // 8), "little"))


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("columns", [0, 1, 7, 8, 43])
def test_element_k_starts_at_bit_k_times_the_width(bits, columns):
    codes = np.random.default_rng(0).integers(2**bits, size=(3, columns), dtype=np.uint8)
    packed = bitstream.pack(codes, bits)
    assert packed.tolist() == [pack_as_one_integer(row, bits) for row in codes]
    assert bitstream.unpack(packed, bits, columns).tolist() == codes.tolist()


def test_a_matrix_of_many_batches_comes_back_whole():
    codes = np.random.default_rng(0).integers(8, size=(1001, 577), dtype=np.uint8)
    assert np.array_equal(bitstream.unpack(bitstream.pack(codes, 3), 3, 577), codes)


def test_a_code_too_wide_for_its_bits_is_refused():
    with pytest.raises(ValueError, match="do not fit in 3 bits"):
        bitstream.pack(np.array([[8]], np.uint8), 3)


@pytest.mark.parametrize(
    ("offsets", "expected"),
    [([[1.0, -1.0]], [1, 3, 5, 7, 9]), (None, [-4, -2, 0, 2, -10])],
)
def test_dequantize_scales_and_offsets_each_group_even_a_partial_one(offsets, expected):
    codes = torch.tensor([pack_as_one_integer([0, 1, 2, 3, 1], 2)], dtype=torch.uint8)
    scales = torch.tensor([[2.0, 10.0]])
    arguments = (codes, 2, 4, 5, scales, offsets and torch.tensor(offsets))
    assert dequantize(*arguments).tolist() == [expected]
    torch.library.opcheck(dequantize, arguments, test_utils=["test_schema", "test_faketensor"])


def test_dequantize_refuses_scales_of_the_wrong_shape():
    with pytest.raises(ValueError, match=r"scales must be float \[1, 2\]"):
        dequantize(torch.zeros(1, 4, dtype=torch.uint8), 4, 4, 8, torch.ones(1, 3), None)
