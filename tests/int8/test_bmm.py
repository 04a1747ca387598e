import pytest
import torch
from torch.export import Dim

from tests.int8.cases import codes, decomposed, dequantize, quantize, random_case
from tests.support import Function, delegate


def check_delegated(seeds):
    """One program for all the cases. They take turns at each route, and at what is constant."""
    cases = {seed: random_case(seed) for seed in seeds}
    inputs, constants = {}, {}
    for seed, case in cases.items():
        first_constant = [8, 2, 1][seed % 3]
        for number, tensor in enumerate(case.tensors()):
            if tensor is not None:
                (inputs if number < first_constant else constants)[f"t{seed}_{number}"] = tensor

    def products(*arguments, **buffers):
        tensors = dict(zip(inputs, arguments, strict=True)) | buffers
        return [
            (case.as_one_operator if seed % 2 else case.as_three_operators)(
                *(tensors.get(f"t{seed}_{number}") for number in range(8))
            )
            for seed, case in cases.items()
        ]

    loaded = delegate(Function(products, **constants), *inputs.values())
    for case, result in zip(cases.values(), loaded(*inputs.values()), strict=True):
        case.check(result)
    assert loaded.explain().dispatches <= len(cases)


@pytest.mark.parametrize(
    "first", [0, *(pytest.param(first, marks=pytest.mark.slow) for first in range(18, 126, 18))]
)
def test_the_delegate_matches_integer_arithmetic_in_one_dispatch(first):
    check_delegated(range(first, first + 18))


def test_a_zero_point_is_not_subtracted_in_eight_bits():
    def product(a, b):
        return torch.bmm(dequantize(a, zero=-128), dequantize(b, zero=-128))

    a = torch.full((1, 1, 2), 127, dtype=torch.int8)
    b = a.reshape(1, 2, 1).clone()
    assert delegate(product, a, b)(a, b).item() == 130050


@pytest.mark.parametrize("is_weight", [False, True])
def test_the_sum_is_exact_beyond_what_float32_and_int32_hold(is_weight):
    """It climbs to 2.5e9 and comes back, so a rounded or wrapped partial sum shows."""
    half = 78_000
    a = torch.full((1, 12, 2 * half + 1), 127, dtype=torch.int8)
    b = torch.randint(126, 128, (2, half), dtype=torch.int8)
    b = torch.cat([b, -b.flip(1), torch.tensor([[1], [-3]], dtype=torch.int8)], dim=1)

    def product(a, b):
        return dequantize(a, zero=-128) @ dequantize(b).T

    rows = {1: Dim("rows", min=1, max=12)}
    if is_weight:
        loaded = delegate(Function(product, b=b), a, dynamic=[rows])
    else:
        loaded = delegate(product, a, b, dynamic=[rows, None])
    for count in (1, 3, 12):
        assert loaded(a[:, :count], *[b][is_weight:]).tolist() == [[[255, -765]] * count]


def test_attention_shapes_take_one_dispatch_each_with_only_codes_between():
    def attention(q, k, v):
        q, k, v = (dequantize(x, 2**-5, 3).unflatten(2, (2, 8)).transpose(1, 2) for x in (q, k, v))
        scores = dequantize(quantize(q @ k.mT, 0.5, -7), 0.5, -7)
        return quantize((scores @ v).transpose(1, 2), 4.0, 1)

    inputs = [codes(1, 21, 16) for _ in range(3)]
    loaded = delegate(attention, *inputs)
    assert loaded(*inputs).equal(attention(*inputs))
    assert [dispatch.writes for dispatch in loaded.explain().program] == [["int8"], ["int8"]]


def test_scales_along_the_depth_are_applied_inside_the_sum():
    def product(a, b, scales, zeros):
        return decomposed.dequantize_per_channel(a, scales, zeros, 2, -128, 127, torch.int8) @ b

    parameters = {"scales": torch.tensor([1.0, 10]), "zeros": torch.tensor([1, 2]).int()}
    inputs = torch.full((2, 2, 2), 5, dtype=torch.int8), torch.eye(2).repeat(2, 1, 1)
    assert (
        delegate(Function(product, **parameters), *inputs)(*inputs).tolist() == [[[4, 30]] * 2] * 2
    )


def test_a_zero_point_need_not_be_a_code():
    def products(a, scale, zero):
        given = decomposed.dequantize_per_tensor.tensor(a, scale, zero, -128, 127, torch.int8)
        return dequantize(a, zero=70001) @ dequantize(a), given @ dequantize(a)

    inputs = torch.ones(17, 17, dtype=torch.int8), torch.tensor(1.0), torch.tensor(70001)
    assert [x.unique().item() for x in delegate(products, *inputs)(*inputs)] == [-70000 * 17] * 2
