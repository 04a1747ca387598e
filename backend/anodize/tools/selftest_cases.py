"""Small models that between them reach every family of kernels, each with a float64 reference."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # defines quantized_decomposed
import torch.nn.functional as F
import torchao.quantization  # noqa: F401  (defines torchao's operators)
from torch import Tensor

from anodize import ggml
from anodize.ir.coded import Coded
from anodize.ops.decode import decode
from anodize.ops.experts import expert_linear
from anodize.ops.sample import sample

_GROUP = 32


@dataclass
class Case:
    name: str
    function: Callable[..., Any]  # of the inputs, then the weights
    inputs: tuple[Tensor, ...]
    weights: tuple[Tensor, ...] = ()
    reference: Callable[..., Any] | None = None  # if `function` does not work in float64
    route: str = "delegate"  # or "out variant", or "MPS"
    dynamic: dict[int, Any] = field(default_factory=dict)  # dimensions of the first input

    def expected(self) -> Any:
        tensors = (x.double() if x.is_floating_point() else x for x in self.inputs + self.weights)
        return (self.reference or self.function)(*tensors)


def _random(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape).to(dtype)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _per_element(per_group: Tensor) -> Tensor:
    return per_group.repeat_interleave(_GROUP, 1)


def low_bit_linear(
    bits: int,
    dtype: torch.dtype,
    rows: int,
    normalizes: bool = False,
    largest_weight: float = 1,
    shape: tuple[int, int] = (352, 70),
) -> Case:
    (depth, columns), half = shape, 2 ** (bits - 1)

    def linear(x: Tensor, weight: Tensor) -> Tensor:
        return F.linear(F.rms_norm(x, [depth], eps=1e-5) if normalizes else x, weight)

    def quantized(x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        arguments = (codes, [1, _GROUP], scales, zeros, torch.int8, -half, half - 1)
        return linear(x, torch.ops.torchao.dequantize_affine(*arguments, output_dtype=dtype))

    def reference(x: Tensor, codes: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        return linear(x, (codes.double() - _per_element(zeros)) * _per_element(scales))

    codes = torch.randint(-half, half, (columns, depth), dtype=torch.int8)
    zeros = torch.randint(-half, half, (columns, depth // _GROUP), dtype=torch.int8)
    scales = ((torch.rand(zeros.shape) + 0.5) * largest_weight / half).to(dtype)
    name = (
        f"{'norm + ' * normalizes}{bits}-bit linear, {_name(dtype)}, {rows} x {depth} x {columns}"
    )
    return Case(name, quantized, (_random(dtype, rows, depth),), (codes, scales, zeros), reference)


def table_linear(name: str, dtype: torch.dtype, rows: int) -> Case:
    """The kernels compute a table's levels in half precision, where each rounding matters."""
    format = ggml.BLOCK_TYPES[name].format
    assert isinstance(format, Coded)

    def linear(x: Tensor, *parts: Tensor) -> Tensor:
        return F.linear(x, decode(parts, format.text, 256, x.dtype))

    codes, scales = torch.randint(256, (70, 128)).byte(), torch.randint(120, 127, (70, 8))
    parts = (scales.char(), torch.rand(70, 1) / 1e4) if format.block else (scales.byte(),)
    x = _random(dtype, rows, 256)
    return Case(f"{name} linear, {_name(dtype)}, M = {rows}", linear, (x,), (codes, *parts))


def linear(dtype: torch.dtype, rows: int) -> Case:
    weights = (_random(dtype, 70, 100), _random(dtype, 70))
    name = f"linear, {_name(dtype)}, M = {rows}"
    return Case(name, F.linear, (_random(dtype, rows, 100),), weights)


def integer_product(depth: int, rows: int) -> Case:
    """A long depth needs sums in integers."""

    def quantized(*operands: Tensor) -> Tensor:
        dequantize = torch.ops.quantized_decomposed.dequantize_per_tensor
        left, right = (dequantize(x, 0.5, 3, -128, 127, torch.int8) for x in operands)
        return torch.bmm(left, right)

    def reference(left: Tensor, right: Tensor) -> Tensor:
        return (left.double() - 3) @ (right.double() - 3) / 4

    shapes = ((2, rows, depth), (2, depth, 21))
    inputs = tuple(torch.randint(-128, 128, shape, dtype=torch.int8) for shape in shapes)
    return Case(f"int8 product, M = {rows}", quantized, inputs, reference=reference)


def attention(dtype: torch.dtype, queries: int, keys: int, heads: int = 4, size: int = 64) -> Case:
    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        last = keys - query.shape[2] + torch.arange(query.shape[2])
        mask = torch.arange(keys) <= last[:, None]
        return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)

    shapes = ((heads, queries), (heads // 2, keys), (heads // 2, keys))
    inputs = tuple(_random(dtype, 1, *shape, size) for shape in shapes)
    return Case(f"attention, {_name(dtype)}, {queries} x {keys} x {size}", attend, inputs)


def functions(dtype: torch.dtype) -> Case:
    def each(x: Tensor) -> list[Tensor]:
        wide = x * 8
        saturating = [F.gelu(wide), F.silu(wide), wide.tanh()]
        return [*saturating, wide.sin(), x.expm1(), x.round(), x.abs() ** x, x % 0.5]

    return Case(f"functions, {_name(dtype)}", each, (_random(dtype, 3, 40),))


def reductions(dtype: torch.dtype) -> Case:
    def each(x: Tensor, positions: Tensor) -> list[Tensor]:
        integers = (positions * 2**33).sum(1) // 7
        return [x.softmax(1), F.layer_norm(x, [3000]), x.amax(1), x.gather(1, positions), integers]

    inputs = (_random(dtype, 2, 3000), torch.randint(3000, (2, 600)))
    return Case(f"reductions and indexing, {_name(dtype)}", each, inputs)


def scans(dtype: torch.dtype) -> Case:
    def each(x: Tensor, positions: Tensor) -> list[Tensor]:
        counts = torch.zeros_like(positions).scatter_add(1, positions, positions * 2**30)
        return [x.cumsum(1), positions.cumsum(1), x.T.contiguous(), x[:, :9].sort(1)[0], counts]

    inputs = (_random(dtype, 40, 600), torch.randint(7, (2, 600)))
    return Case(f"scans, scatters and sorting, {_name(dtype)}", each, inputs)


def recurrence(
    tokens: int,
    corrects: bool = True,
    rows: int = 20,
    columns: int = 128,
    decays: tuple[int, int] = (1, 1),
) -> Case:
    """The gated delta rule, or else Mamba's scan. `decays` is the shape of one head's decay."""
    heads, slots = 4, 3

    def operator(*operands: Tensor) -> Any:
        *each_token, states, position = operands
        start = (states, position % slots, position != 0)
        return torch.ops.anodize.recurrence(*start, *each_token, corrects, corrects)

    def reference(*operands: Tensor) -> tuple[Tensor, Tensor]:
        *each_token, states, position = operands
        states, outputs = states.clone(), []
        state = states[int(position) % slots] * (position != 0)
        for token, (query, key, value, decay, strength) in enumerate(zip(*each_token, strict=True)):
            query, key = (x.repeat_interleave(2, 0)[..., None] for x in (query, key))
            if corrects:
                query, key = (x / (x.mT @ x + 1e-6).sqrt() for x in (query, key))
            state = state * decay
            change = value[..., None] - state @ key * corrects
            state = state + strength[..., None] * change @ key.mT
            states[(int(position) + token + 1) % slots] = state
            outputs.append((state @ query)[..., 0])
        return torch.stack(outputs), states

    query, key = (torch.randn(tokens, heads // 2, columns) for _ in range(2))
    gates = torch.rand(tokens, heads, *decays), torch.rand(tokens, heads, 1)
    start = torch.randn(slots, heads, rows, columns), torch.tensor([7])
    inputs = (query, key, torch.randn(tokens, heads, rows), *gates, *start)
    name = f"{'gated delta rule' if corrects else 'Mamba scan'}, {tokens} x {rows} x {columns}"
    return Case(name, operator, inputs, reference=reference)


def integers() -> Case:
    """Apple's compiler has been known to get the remainder of a quotient by 65,536 wrong."""

    def each(planes: Tensor, offsets: Tensor, numbers: Tensor) -> list[Tensor]:
        return [planes + offsets, numbers // 65536 % 6, (numbers * 31337).abs() % 1009]

    planes = torch.zeros(2, 3, 512, 512, dtype=torch.int32)
    numbers = torch.randint(-(2**31), 2**31, (200,), dtype=torch.int32)
    return Case("integer arithmetic", each, (planes, torch.arange(3).int().view(3, 1, 1), numbers))


def experts(dtype: torch.dtype, tokens: int) -> Case:
    """A router, a shared expert beside it, and 2 of 6 experts for each token."""

    def block(linear: Callable[..., Tensor], x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        router, shared, up, down = weights
        shares, chosen = F.linear(x.float(), router.float()).softmax(-1).topk(2)
        hidden = linear(x, up, None, chosen, None).tanh()
        return linear(hidden, down, None, chosen, shares), F.linear(x, shared)

    def linear(x: Tensor, stack: Tensor, _: None, chosen: Tensor, shares: Tensor | None) -> Tensor:
        results = (stack[chosen] @ x.view(len(x), -1, x.shape[-1], 1))[..., 0]
        return results if shares is None else (results * shares[..., None]).sum(1)

    shapes = ((6, 72), (33, 72), (6, 40, 72), (6, 33, 40))
    weights = tuple(_random(dtype, *shape) / 8 for shape in shapes)
    name = f"mixture of experts, {_name(dtype)}, M = {tokens}"
    function = partial(block, expert_linear)
    return Case(name, function, (_random(dtype, tokens, 72),), weights, partial(block, linear))


def two_formats() -> Case:
    """A dense layer and a packed one read the same row, and share a dispatch."""
    packed = low_bit_linear(4, torch.float16, 1)

    def beside(layer: Any) -> Callable[..., Any]:
        return lambda x, dense, *parts: (F.linear(x, dense), layer(x, *parts))

    weights = (_random(torch.float16, 6, packed.inputs[0].shape[1]), *packed.weights)
    function, reference = beside(packed.function), beside(packed.reference)
    return Case("two formats side by side", function, packed.inputs, weights, reference)


def norms_round_a_residual(rows: int) -> Case:
    """The first matmul computes both norms, and stores the residual for the second."""

    def block(y: Tensor, x: Tensor, gains: Tensor, weight: Tensor) -> Tensor:
        residual = x + F.rms_norm(y, [2100], gains, 1e-5)
        hidden = F.linear(F.rms_norm(residual, [2100], eps=1e-5), weight)
        return residual + F.linear(hidden, weight.T)

    weights = (torch.randn(2100), torch.randn(2100), torch.randn(40, 2100) / 40)
    return Case("norms round a residual", block, (torch.randn(rows, 2100),), weights)


def sampling() -> Case:
    """With a penalty, a temperature, top-k and top-p."""

    def reference(logits: Tensor, masks: Tensor, keys: Tensor, settings: Tensor) -> Tensor:
        return sample(logits.float(), masks, keys, settings.float())

    masks = torch.randint(-(2**31), 2**31, (2, 2, 94), dtype=torch.int32)
    keys = torch.randint(2**31, (2, 2), dtype=torch.int32)
    inputs = (torch.randn(2, 3000) * 3, masks, keys, torch.tensor([1.1, 0.8, 40, 0.9, 0]))
    return Case("sampling", sample, inputs, reference=reference)


def torchao_operator(route: str) -> Case:
    def operator(x: Tensor, packed: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
        return torch.ops.torchao._linear_fp_act_4bit_weight(x, packed, _GROUP, scales, offsets)

    def reference(x: Tensor, packed: Tensor, scales: Tensor, offsets: Tensor) -> Tensor:
        codes = torch.stack([packed % 16, packed // 16], -1).flatten(1)
        return x @ (codes * _per_element(scales) + _per_element(offsets)).T

    packed = torch.randint(256, (12, 32), dtype=torch.uint8)
    inputs = (_random(torch.half, 1, 64), packed, *_random(torch.half, 2, 12, 2))
    return Case(f"torchao's 4-bit linear, {route}", operator, inputs, (), reference, route)


def model_sized() -> Iterator[Case]:
    """Large enough to get, on any of Apple's GPUs, the tiles that real models get."""
    yield low_bit_linear(4, torch.float16, 1, normalizes=True, shape=(2560, 2048))
    yield low_bit_linear(4, torch.float16, 4, normalizes=True, shape=(512, 4096))
    yield low_bit_linear(4, torch.float16, 120, shape=(64, 1024))
    yield low_bit_linear(4, torch.float16, 130, shape=(64, 2816))
    yield attention(torch.float16, 8, 1100, heads=8)
    yield attention(torch.float16, 20, 40, heads=2, size=128)
    yield attention(torch.float16, 20, 40, heads=2, size=256)
    yield attention(torch.float16, 20, 40, heads=2, size=512)


def cases() -> Iterator[Case]:
    yield functions(torch.float32)
    yield reductions(torch.bfloat16)
    yield scans(torch.float16)
    yield integers()
    yield low_bit_linear(4, torch.float16, 1, normalizes=True)
    yield low_bit_linear(3, torch.bfloat16, 3)
    yield low_bit_linear(4, torch.float16, 13)
    yield low_bit_linear(8, torch.float16, 40, largest_weight=0.005)  # its scales are subnormal
    yield low_bit_linear(5, torch.bfloat16, 70)
    yield table_linear("IQ4_XS", torch.float32, 1)
    yield table_linear("IQ4_XS", torch.float16, 1)  # its levels are not centered
    yield table_linear("MXFP4", torch.float32, 1)
    yield linear(torch.float32, 70)
    yield integer_product(1100, 40)
    yield attention(torch.float32, 1, 700)
    yield attention(torch.float16, 40, 50)
    yield recurrence(5)
    yield experts(torch.float16, 1)
    yield experts(torch.float32, 13)
    yield experts(torch.float16, 70)
    yield two_formats()
    yield norms_round_a_residual(1)
    yield sampling()
    yield from model_sized()
    yield torchao_operator("out variant")
    if torch.backends.mps.is_available():
        yield torchao_operator("MPS")
