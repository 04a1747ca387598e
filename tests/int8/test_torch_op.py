"""`fused_quant::bmm` without the delegate."""

import pytest
import torch
from torch.export import Dim

from tests.int8.cases import codes, random_case
from tests.ops.conftest import shader_launches  # noqa: F401
from tests.ops.routes import on_mps, without_delegate
from tests.support import export

NOT_QUANTIZED = (None, None, torch.float32, 0, 0)
bmm = torch.ops.fused_quant.bmm.default


def per_tensor(scale, zero, dtype=torch.float32):
    return torch.tensor(scale), torch.tensor(zero), dtype, -128, 127


def slow(*values):
    return [pytest.param(value, marks=pytest.mark.slow) for value in values]


def test_the_cpu_kernel_matches_integer_arithmetic():
    cases = [random_case(seed) for seed in range(200)]
    for case in cases:
        case.check(case.as_one_operator(*case.tensors()))
    assert sum(case.has_integer_sum and case.is_dyadic for case in cases) > 20


@pytest.mark.parametrize("seeds", [range(1, 4), *slow(range(4, 30))], ids=str)
def test_the_mps_kernel_matches_integer_arithmetic_in_one_launch(seeds, shader_launches):  # noqa: F811
    for case in map(random_case, seeds):
        shader_launches.clear()
        case.check(on_mps(bmm, *case.arguments(*case.tensors())))
        assert len(shader_launches) <= 1


@pytest.mark.parametrize("seeds", [range(1, 6), *slow(range(6, 50))], ids=str)
def test_the_out_variant_matches_integer_arithmetic(seeds):
    cases = [random_case(seed) for seed in seeds]
    inputs = [x for case in cases for x in case.tensors() if x is not None]

    def products(*tensors):
        given = iter(tensors)
        return [
            case.as_one_operator(*(x if x is None else next(given) for x in case.tensors()))
            for case in cases
        ]

    loaded = without_delegate(export(products, *inputs))
    assert loaded.explain().partitions == 0
    for case, result in zip(cases, loaded(*inputs), strict=True):
        case.check(result)


def test_the_out_variant_takes_half_operands_and_sizes_that_change():
    def product(a, b, scale, zero):
        return bmm(a, b, *NOT_QUANTIZED, scale, zero, torch.half, -128, 127, *NOT_QUANTIZED)

    a, b = torch.randint(-4, 4, (2, 6, 5)).half(), codes(2, 5, 3) // 16
    parameters = torch.tensor(0.5), torch.tensor(1)
    dynamic = [{1: Dim("rows", min=0, max=6)}, None, None, None]
    loaded = without_delegate(export(product, a, b, *parameters, dynamic=dynamic))
    for rows in (6, 0, 2):
        result = loaded(a[:, :rows].contiguous(), b, *parameters)
        assert result.dtype is torch.half
        assert result.tolist() == (a[:, :rows].double() @ (b.double() - 1) / 2).tolist()


def test_it_compiles_without_a_graph_break():
    case = random_case(5)
    compiled = torch.compile(
        case.as_one_operator, backend="aot_eager", fullgraph=True, dynamic=True
    )
    case.check(compiled(*case.tensors()))


def test_autocast_lowers_the_operands_and_leaves_the_scales():
    a, b = torch.full((1, 1, 1), 257.0), torch.full((1, 1, 1), 127, dtype=torch.int8)
    with torch.autocast("cpu", torch.bfloat16):
        as_float = bmm(a, b, *NOT_QUANTIZED, *per_tensor(1.0, 126), *NOT_QUANTIZED)
        parameters = (*per_tensor(257.0, 126), *per_tensor(1.0, 0, torch.int32)[:3], 0, 10**6)
        as_codes = bmm(a, b, *NOT_QUANTIZED, *parameters)
    assert (as_float.dtype, as_float.item()) == (torch.bfloat16, 256)
    assert as_codes.item() == 256 * 257


@pytest.mark.parametrize(
    ("shape", "inp", "out", "message"),
    [
        ((2, 4), per_tensor(1.0, 0), NOT_QUANTIZED, "inp must have 3 dimensions"),
        ((2, 2, 5), per_tensor(1.0, 0), NOT_QUANTIZED, "inp has 5 columns and other 4 rows"),
        ((3, 2, 4), per_tensor(1.0, 0), NOT_QUANTIZED, "batches of 3 and 2"),
        ((1, 2, 4), NOT_QUANTIZED, NOT_QUANTIZED, "inp must be float"),
        ((1, 2, 4), (torch.ones(1), *NOT_QUANTIZED[1:]), NOT_QUANTIZED, "inp_zero_point must"),
        ((1, 2, 4), per_tensor([1.0] * 4, [0] * 4), NOT_QUANTIZED, "one element or 3 dimensions"),
        ((1, 2, 4), per_tensor([[[1.0] * 3]], [[[0] * 3]]), NOT_QUANTIZED, "3 blocks along"),
        ((1, 2, 4), per_tensor([[[1.0] * 2]], 0), NOT_QUANTIZED, "must have the shape of"),
        ((1, 2, 4), per_tensor(1.0, 0.0), NOT_QUANTIZED, "must be int64"),
        ((1, 2, 4), per_tensor(1.0, 0), per_tensor(1.0, 0), "out must be uint8"),
        ((1, 2, 4), per_tensor(1.0, 0), per_tensor(1.0, 0, torch.uint8), "not a range of"),
    ],
)
def test_bad_arguments_are_named(shape, inp, out, message):
    with pytest.raises(RuntimeError, match=message):
        bmm(codes(*shape), torch.ones(2, 4, 3), *inp, *NOT_QUANTIZED, *out)
