"""Every route computes `A @ (S*q + Z).T`."""

import pytest
import torch

from tests.ops import routes
from tests.ops.cases import DTYPES, TORCHAO_SHAPES, WIDTHS, case, packed, packer
from tests.support import TOLERANCE, assert_matches

ON_METAL = [routes.mps, routes.out_variant, routes.delegated_inputs, routes.delegated_constants]
# One row, a few and many; rows of B that fill words and that do not; odd N; partial groups.
SHAPES = [
    *[(1, 72, 3, 32), (3, 64, 7, 64), (17, 120, 33, 128), (1, 544, 9, 256)],
    *[(41, 96, 5, 32), (5, 40, 1, 32), (1, 128, 34, 64), (2, 288, 6, 128)],
]


def assert_right(cases, results):
    for each, result in zip(cases, results, strict=True):
        assert result.dtype is each.a.dtype
        # Four results, some of which cancel, do not average their errors as a large tensor does.
        assert_matches(result, each.expected, 3 * TOLERANCE[result.dtype])


@pytest.mark.parametrize("bits", WIDTHS)
def test_packing_is_a_little_endian_bit_stream(bits):
    codes = torch.randint(2**bits, (40, 24), dtype=torch.uint8)
    assert torch.equal(packer(bits)(codes), packed(codes, bits))
    assert torch.equal(packer(bits)(codes.T[1:]), packed(codes.T[1:].contiguous(), bits))


def test_the_cpu_passes_torchaos_shapes():
    shapes = TORCHAO_SHAPES[:-1]
    cases = [case(bits, shape, dtype) for bits in WIDTHS for dtype in DTYPES for shape in shapes]
    assert_right(cases, routes.eager(cases))


@pytest.mark.parametrize("route", [routes.compiled, *ON_METAL])
def test_each_width_and_kernel(route):
    turn = len(route.__name__)  # so that routes do not all pair a width with the same shape
    cases = [case(bits, SHAPES[(bits + turn) % 8], DTYPES[bits % 3]) for bits in WIDTHS]
    assert_right(cases, route(cases))


@pytest.mark.slow
@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("route", [routes.eager, routes.compiled, *ON_METAL])
def test_torchaos_shapes(route, bits):
    cases = [case(bits, shape, dtype) for dtype in DTYPES for shape in TORCHAO_SHAPES]
    assert_right(cases, route(cases))


@pytest.mark.parametrize("route", [routes.eager, *ON_METAL[:3]])
def test_empty_operands(route):
    cases = [case(4, shape) for shape in [(0, 32, 4, 32), (1, 32, 0, 32), (1, 0, 4, 32)]]
    for each, result in zip(cases, route(cases), strict=True):
        assert torch.equal(result, each.expected.float())


def offset(x):
    return torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape)


def transposed(x):
    return x.T.contiguous().T


def sliced(x):
    return x.repeat_interleave(2, 1)[:, ::2]


@pytest.mark.parametrize("route", [routes.eager, routes.mps])
def test_strided_and_offset_operands(route):
    plain = case(4, (3, 64, 7, 32), torch.float16)
    cases = [
        plain._replace(**{name: layout(getattr(plain, name)) for name in "absz"})
        for layout in (offset, transposed, sliced)
    ]
    cases.append(plain._replace(a=plain.a[:1].expand(3, 64)))
    assert_right(cases, route(cases))


def test_strided_constants_and_offset_inputs_in_a_program():
    plain = case(4, (3, 64, 7, 32), torch.float16)
    strided = plain._replace(a=offset(plain.a), **{n: transposed(getattr(plain, n)) for n in "bsz"})
    model = routes.Function(lambda a, b, s, z: strided.call(a, b, s, z), b=strided.b, s=strided.s,
                            z=strided.z)  # fmt: skip
    program = routes.export(model, strided.a)
    loaded = [routes.without_delegate(program), routes.lower(program)]
    assert_right([plain] * 2, [method(strided.a) for method in loaded])
