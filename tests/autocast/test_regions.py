"""`torch.autocast` inside `forward`."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import Dim

from tests.support import Function, assert_matches, check, delegate, export, lower

HALF, BFLOAT, FLOAT = torch.float16, torch.bfloat16, torch.float32


def assorted(x, weight):
    y = F.linear(x, weight)
    return (
        y,
        y.relu(),
        y + x,
        y * 2,
        y.mean(-1),
        y.sum(-1),
        y.softmax(-1),
        y.exp(),
        F.layer_norm(y, (8,)),
        y.square(),  # has no rule, but is made of `pow`
        torch.linalg.matmul(x, weight),  # likewise, of `matmul`
        torch.cat([y, x]),
        x.neg().type_as(y),
        torch.addcmul(x, y, y),
        torch.addcmul(y, y, y),
        torch.where(x > 0, y, x),
        torch.einsum("ij,kj->ik", x, weight),
        y.neg().float(),
    )


@pytest.mark.parametrize(("dtype", "strict"), [(None, False), (None, True), (BFLOAT, False)])
def test_each_operator_has_the_type_that_eager_gives_it_on_mps(dtype, strict):
    def model(x, weight):
        with torch.autocast("mps", dtype=dtype):
            return assorted(x, weight)

    with FakeTensorMode():
        eager = model(torch.empty(3, 8, device="mps"), torch.empty(8, 8, device="mps"))
    x, weight = torch.randn(3, 8), torch.randn(8, 8) / 4
    results = lower(torch.export.export(Function(model), (x, weight), strict=strict))(x, weight)
    assert [y.dtype for y in results] == [y.dtype for y in eager]
    assert results[0].dtype is (dtype or HALF)
    assert_matches(results, assorted(x.double(), weight.double()), 2e-2 if dtype else 2e-3)


def test_nested_and_disabled_regions():
    def model(x, weight):
        with torch.autocast("mps", dtype=BFLOAT):
            coarse = F.linear(x, weight)
            with torch.autocast("mps", enabled=False):
                exact = F.linear(x, weight)
                with torch.no_grad(), torch.autocast("mps", dtype=HALF):
                    fine = F.linear(x, weight)
            with torch.autocast(x.device.type, enabled=False):
                also_exact = F.linear(x, weight)
            coarse_again = F.linear(x, weight)
        return coarse, exact, fine, also_exact, coarse_again, F.linear(x, weight)

    x = torch.tensor([[257.0]])
    results = delegate(Function(model, weight=torch.ones(1, 1)), x)(x)
    assert [y.dtype for y in results] == [BFLOAT, FLOAT, HALF, FLOAT, BFLOAT, FLOAT]
    assert [y.item() for y in results] == [256, 257, 257, 257, 256, 257]


def test_attention_takes_mixed_types_and_dynamic_sizes():
    def model(query, key, value):
        with torch.autocast("mps"):
            lowered = query @ torch.eye(16)
            return F.scaled_dot_product_attention(lowered, key, value, is_causal=True)

    dynamic = [{2: Dim("length", max=9)}] * 3
    loaded = delegate(model, *torch.randn(3, 1, 2, 4, 16), dynamic=dynamic)
    inputs = torch.randn(3, 1, 2, 7, 16)
    result = loaded(*inputs)
    assert result.dtype is HALF
    assert_matches(result, F.scaled_dot_product_attention(*inputs.double(), is_causal=True))


@pytest.mark.parametrize("dtype", [HALF, BFLOAT])
def test_a_mask_made_from_a_traced_type_saturates(dtype):
    def model(x, hidden, stored):
        with torch.autocast("mps", dtype=dtype):
            y = x @ x.mT
            lowest = torch.finfo(y.dtype).min
            mask = hidden * lowest
            filled, added = y.clone(), y.clone()
            filled.masked_fill_(hidden, lowest)
            added += mask
            return (
                y.masked_fill(hidden, lowest),
                torch.where(hidden, torch.tensor(lowest), y),
                torch.full_like(y, lowest) * hidden,
                hidden.type_as(y) * lowest,
                mask.type_as(y),
                mask.to(dtype),
                torch.baddbmm(mask, x, x.mT),
                torch.baddbmm(stored, x, x.mT),
                filled,
                added,
            )

    x, hidden = torch.zeros(1, 2, 4), torch.tensor([[[True, True], [False, True]]])
    module = Function(model, stored=hidden * torch.finfo(FLOAT).min)
    for result in delegate(module, x, hidden)(x, hidden):
        assert result.dtype is dtype
        assert torch.equal(result, hidden.to(dtype) * torch.finfo(dtype).min)


def test_an_infinite_mask_stays_infinite_and_a_large_divisor_is_not_clamped():
    def model(x, mask):
        with torch.autocast("mps"):
            y = x @ x.mT
            return mask.type_as(y), y / 1e5

    x, mask = torch.full((1, 4), 100.0), torch.tensor([-torch.inf, -1e9, 3])
    narrowed, quotient = delegate(Function(model, mask=mask), x)(x)
    assert narrowed.tolist() == [-torch.inf, -65504, 3]
    assert quotient.item() == pytest.approx(0.4, rel=1e-3)


@pytest.mark.parametrize(("fill", "expected"), [(torch.finfo(FLOAT).min, 2), (-torch.inf, 0)])
def test_attention_keeps_a_wide_mask_whole(fill, expected):
    def model(query, value, mask):
        with torch.autocast("mps"):
            return F.scaled_dot_product_attention(query, query, value, mask)

    value = torch.tensor([1.0, 3.0]).view(1, 1, 2, 1).repeat(1, 1, 1, 8)
    inputs = torch.zeros(1, 1, 2, 8), value, torch.tensor([[fill, fill], [0, 0]])
    assert delegate(model, *inputs)(*inputs)[0, 0, :, 0].tolist() == [expected, 2]


def test_a_tensor_that_changes_in_place_is_cast_again():
    def model(x, weight):
        with torch.autocast("mps"):
            y = x.clone()
            before = y @ weight
            y += before
            return before, y @ weight

    x, weight = torch.randn(2, 8), torch.randn(8, 8)
    before = x.double() @ weight.double()
    assert_matches(delegate(model, x, weight)(x, weight), (before, (x + before) @ weight.double()))


def test_a_region_survives_a_returned_state_and_a_dynamic_split():
    def model(x, total):
        with torch.autocast("mps", dtype=BFLOAT):
            first, second = (x @ torch.ones(1, 2)).chunk(2, dim=1)
            return total.add_(first.sum()), second

    module = Function(model, total=torch.zeros(1))
    loaded = delegate(module, torch.ones(2, 1), dynamic=[{0: Dim("rows", max=4)}])
    total, second = loaded(torch.full((3, 1), 257.0))
    assert (total.item(), second.dtype, second.tolist()) == (768, BFLOAT, [[256]] * 3)


def test_a_region_inside_a_branch_is_honoured():
    def narrow(x):
        with torch.autocast("mps", dtype=BFLOAT):
            return (x @ torch.ones(1, 1)).float()

    def model(x):
        return torch.cond(x.sum() > 0, narrow, torch.clone, (x,))

    x = torch.tensor([[257.0]])
    loaded = delegate(model, x, strict=False)
    assert (loaded(x).item(), loaded(-x).item()) == (256, -257)


@pytest.mark.parametrize("strict", [False, True])
def test_a_cpu_region_lowers_whole_with_the_cpu_policy(strict):
    def model(x, weight):
        with torch.autocast("cpu"):
            return assorted(x, weight)

    x, weight = torch.randn(3, 8), torch.randn(8, 8) / 4
    results = lower(torch.export.export(Function(model), (x, weight), strict=strict))(x, weight)
    assert [y.dtype for y in results] == [y.dtype for y in model(x, weight)]
    assert_matches(results, assorted(x.double(), weight.double()), 2e-2)


@pytest.mark.parametrize("dtype", [HALF, BFLOAT])
def test_a_model_that_is_already_narrow_lowers_whole(dtype):
    layers = torch.nn.Linear(16, 32), torch.nn.GELU(), torch.nn.LayerNorm(32), torch.nn.Softmax(-1)
    check(torch.nn.Sequential(*layers).to(dtype), torch.randn(3, 16, dtype=dtype))


def test_lowering_leaves_the_exported_program_as_it_was():
    def model(x):
        with torch.autocast("mps"):
            return x @ x

    program = export(model, torch.ones(2, 2))
    before = str(program)
    lower(program)
    assert str(program) == before
