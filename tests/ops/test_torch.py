"""The operators as PyTorch sees them: tracing, autocast, errors, and other libraries."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from tests.ops import routes
from tests.ops.cases import BAD_CALLS, GOOD, WIDTHS, case, linear, packer
from tests.support import Function, assert_matches, export, lower


def test_schemas_are_torchaos():
    for bits in WIDTHS:
        name = f"torchao::_linear_fp_act_{bits}bit_weight"
        parameters = "Tensor A, Tensor B, int group_size, Tensor S, Tensor Z"
        assert str(linear(bits).default._schema) == f"{name}({parameters}) -> Tensor"
        out = f"{name}.out({parameters}, *, Tensor(a!) out) -> Tensor(a!)"
        assert str(linear(bits).out._schema) == out
        packing = f"torchao::_pack_weight_{bits}bit(Tensor W) -> Tensor"
        assert str(packer(bits).default._schema) == packing


def test_opcheck_passes():
    each = case(3, (5, 40, 7, 32))
    device = "mps" if routes.HAS_MPS else "cpu"
    a, b, s, z = (x.to(device) for x in each.tensors)
    torch.library.opcheck(linear(3).default, (a.clone().requires_grad_(), b, 32, s, z))
    # PyTorch cannot functionalize an overload that returns its argument, so `.out` is not compiled.
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    out = {"out": a.new_empty(5, 7)}
    torch.library.opcheck(linear(3).out, (a, b, 32, s, z), out, test_utils=checks)
    torch.library.opcheck(torch.ops.anodize.low_bit_linear.default, (a.half(), b, 32, s, z, 3))
    torch.library.opcheck(packer(3).default, (b.new_ones(7, 40),))


def test_the_gradient_reaches_the_activations():
    each = case(5, (2, 40, 3, 32))
    each.a.requires_grad_()
    each.call(*each.tensors).sum().backward()
    assert_matches(each.a.grad, each.weight.sum(0).expand(2, 40))


@pytest.mark.parametrize("call", [lambda op, *xs, **out: op(*xs, **out), routes.on_mps])
def test_out_is_resized_and_filled(call):
    each = case(4, (3, 64, 7, 32), torch.float16)
    out = torch.empty(0, dtype=torch.float16)
    assert_matches(call(linear(4).out, *each.arguments, out=out), each.expected)
    with pytest.raises(RuntimeError, match=r"out must be torch\.float16"):
        call(linear(4).out, *each.arguments, out=torch.empty(3, 7))


def test_one_compiled_graph_serves_any_number_of_rows():
    import torchao.experimental.ops.mps  # noqa: F401  (its own fake kernels refuse this N)

    each, counter = case(4, (2, 64, 7, 32)), CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    compiled = torch.compile(lambda a: each.call(a, *each.tensors[1:]).relu(), fullgraph=True,
                             backend=counter)  # fmt: skip
    for rows in (2, 3, 8, 9, 70):
        longer = each.with_rows(rows)
        torch._dynamo.mark_dynamic(longer.a, 0)
        assert_matches(compiled(longer.a), longer.expected.relu())
    assert counter.frame_count == 1


@pytest.mark.slow
def test_the_default_compiler_takes_the_operators():
    each = case(4, (5, 64, 7, 32))
    compiled = torch.compile(lambda *xs: each.call(*xs) + 1, fullgraph=True, dynamic=True)
    assert_matches(compiled(*each.tensors), each.expected + 1)


def test_fake_mps_tensors_trace_with_no_guard_on_the_rows():
    each = case(2, (5, 64, 7, 32), torch.bfloat16)
    mode = FakeTensorMode(shape_env=torch.fx.experimental.symbolic_shapes.ShapeEnv())
    with mode:
        rows = mode.shape_env.create_unbacked_symint()  # any guard on it is an error
        weights = [torch.empty(x.shape, dtype=x.dtype, device="mps") for x in each.tensors[1:]]
        a = torch.empty(rows, 64, dtype=torch.bfloat16, device="mps")
        graph = make_fx(lambda *tensors: each.call(*tensors))(a, *weights).graph
    (node,) = graph.find_nodes(op="call_function", target=linear(2).default)
    result = node.meta["val"]
    assert (result.device.type, result.dtype) == ("mps", torch.bfloat16)
    assert [str(size) for size in result.shape] == [str(rows), "7"]


@pytest.mark.skipif(routes.HAS_MPS, reason="only the simulator's shaders are recorded")
def test_mps_binds_the_tensors_themselves_in_one_launch(shader_launches):
    each = case(4, (3, 64, 7, 32), torch.float16)
    shader_launches.clear()
    (result,) = routes.mps([each])
    assert list(map(set, shader_launches)) == [{x.data_ptr() for x in (*each.tensors, result)}]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_lowers_the_activations_and_nothing_else(dtype):
    # Z cancels S*q, which it would not do if either were rounded.
    b = torch.full((1, 16), 0x77, dtype=torch.uint8)
    a, s = torch.ones(1, 32), torch.tensor([[1 + 2**-12]])
    weights = {"b": b, "s": s, "z": -7 * s + 2**-5}

    def model(a, b, s, z, device="cpu"):
        with torch.autocast(device, dtype=dtype):
            return linear(4)(a, b, 32, s, z)

    torch.compiler.reset()
    on_mps = Function(lambda a, **weights: model(a, **weights, device="mps"), **weights)
    results = [
        model(a, **weights),
        torch.compile(model, fullgraph=True, backend="aot_eager")(a, **weights),
        routes.without_delegate(export(Function(model, **weights), a))(a),
        lower(export(on_mps, a))(a),
    ]
    assert [(y.dtype, y.item()) for y in results] == [(dtype, 1)] * 4
    for device in ("cpu", "mps"):
        with FakeTensorMode():
            fakes = [torch.empty(x.shape, dtype=x.dtype, device=device) for x in (a, b, s, s)]
            assert model(*fakes, device=device).dtype is dtype


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_argument_is_named(message):
    bad = BAD_CALLS[message]
    on_meta = bad._replace(**{name: getattr(bad, name).to("meta") for name in "absz"})
    attempts = [(routes.eager, bad), (routes.eager, on_meta), (routes.mps, bad)]
    for route, each in attempts[: 2 if bad.a.dtype is torch.float64 and routes.HAS_MPS else 3]:
        with pytest.raises(RuntimeError, match=message):
            route([each])


def test_operands_on_two_devices_are_refused():
    with pytest.raises(RuntimeError, match="S must be on the device of A"):
        routes.eager([GOOD._replace(s=GOOD.s.to("meta"))])


@pytest.mark.parametrize(
    ("codes", "message"),
    [
        (torch.full((1, 8), 8, dtype=torch.uint8), "W holds the code 8, and 3 bits hold at most 7"),
        (torch.zeros(1, 8, dtype=torch.int8), "W must have the dtype uint8"),
        (torch.zeros(1, 12, dtype=torch.uint8), "W must be a matrix with a multiple of 8 columns"),
        (torch.zeros(8, dtype=torch.uint8), "W must be a matrix"),
    ],
)
def test_bad_codes_are_named(codes, message):
    with pytest.raises(RuntimeError, match=message):
        packer(3)(codes)


AFTER_ANOTHER_LIBRARY = """
import torch
theirs = torch.library.Library("torchao", "FRAGMENT")
for bits in range(1, 8):
    name = f"_linear_fp_act_{bits}bit_weight"
    theirs.define(f"{name}(Tensor A, Tensor B, int group_size, Tensor S, Tensor Z) -> Tensor")
    theirs.impl(name, lambda a, *_: torch.tensor(-1), "MPS")
    theirs.define(f"_pack_weight_{bits}bit(Tensor W) -> Tensor")
    theirs.impl(f"_pack_weight_{bits}bit", lambda codes: torch.tensor(-2), "CPU")
import torchao.experimental.ops.mps
from tests.ops.cases import case, linear, packer

each, mps = case(4, (2, 32, 3, 32)), torch._C.DispatchKeySet(torch._C.DispatchKey.MPS)
assert linear(4).default.redispatch(mps, *each.arguments) == -1
assert packer(4)(each.b) == -2
for result in linear(4)(*each.arguments), linear(4).out(*each.arguments, out=torch.empty(0)):
    torch.testing.assert_close(result, each.expected.float())
"""


def test_operators_that_torchao_has_defined_keep_their_kernels(python):
    python("-c", AFTER_ANOTHER_LIBRARY)
