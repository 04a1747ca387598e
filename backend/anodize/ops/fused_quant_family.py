"""`fused_quant::bmm` as a program, for its out variant and for MPS tensors.

A variant for every combination of types would fill the runtime. So only the result's type and the
integer sum are choices. Otherwise an operand is loaded under a condition for each type that it may
have, of which the shader compiler keeps one.
"""

from collections.abc import Sequence
from typing import Any

from anodize.ir import index as ix
from anodize.ir import scalar as sc
from anodize.ir import views
from anodize.ir.affine import Dequantized, Parameters, Quantized, limits
from anodize.ir.dtypes import DType
from anodize.ir.index import Index, Indices
from anodize.ir.products import multiply
from anodize.ir.scalar import Scalar
from anodize.ir.values import Map, Value
from anodize.ops.family import ABSENT, MAX_RANK, Arguments, Call, Family, Operator

_BYTES = (DType.int8, DType.uint8)
_CODES = (*_BYTES, DType.int16, DType.int32)
_FLOATS = (DType.float32, DType.float16, DType.bfloat16)
_DEPTH_AXES = {"inp": 2, "other": 1}


def _is_one_of(number: Index, dtypes: Sequence[DType]) -> Index:
    return sum(ix.equal(number, dtype.scalar_type) for dtype in dtypes)


def _is_quantized(call: Arguments, name: str) -> Index:
    return ix.negated(ix.equal(call.operand(f"{name}_scale").dtype, ABSENT))


def _float_type(call: Arguments, name: str) -> Index:
    declared = call.operand(f"{name}_dtype").number
    return ix.select(_is_quantized(call, name), declared, call.operand(name).dtype)


def result_type(call: Arguments) -> Index:
    left, right = (_float_type(call, name) for name in _DEPTH_AXES)
    promoted = ix.select(ix.equal(left, right), left, DType.float32.scalar_type)
    return ix.select(_is_quantized(call, "out"), call.operand("out_dtype").number, promoted)


def result_shape(call: Arguments) -> tuple[Any, Any, Any]:
    left, right = call.operand("inp").shape, call.operand("other").shape
    if isinstance(left[0], ix.Polynomial):
        return ix.select(ix.equal(left[0], 1), right[0], left[0]), left[1], right[2]
    return right[0] if left[0] == 1 else left[0], left[1], right[2]


def _divisor(count: Any) -> Any:
    """A program computes all its numbers before it looks at a check, even for a count of 0."""
    return ix.maximum(count, 1) if isinstance(count, ix.Polynomial) else count or 1


def _check(call: Arguments) -> None:
    left, right = call.operand("inp"), call.operand("other")
    for name in _DEPTH_AXES:
        operand = call.operand(name)
        call.require(operand.rank, [3], name + " must have 3 dimensions, not {}", operand.rank)
        message = f"{name} must be float, or have a scale and a float {name}_dtype"
        call.require(_is_one_of(_float_type(call, name), _FLOATS), [1], message)
        _check_parameters(call, name, operand.dtype, operand.shape[:3])
    depths, batches = (left.shape[2], right.shape[1]), (left.shape[0], right.shape[0])
    call.require(depths[0], [depths[1]], "inp has {} columns and other {} rows", *depths)
    shape = result_shape(call)
    call.require(batches[1], [1, shape[0]], "batches of {} and {} do not broadcast", *batches)

    storage = call.operand("out_dtype").number
    _check_parameters(call, "out", storage, shape)
    lowest, highest = (call.operand(f"out_quant_{end}").number for end in ("min", "max"))
    least = sum(_is_one_of(storage, [dtype]) * limits(dtype)[0] for dtype in _CODES)
    most = sum(_is_one_of(storage, [dtype]) * limits(dtype)[1] for dtype in _CODES)
    # Each gap is from 0 to 2**32, unless it is negative.
    for gap in (lowest - least, highest - lowest, most - highest):
        message = "[{}, {}] is not a range of out_dtype"
        call.require(gap // 2**33 * _is_quantized(call, "out"), [0], message, lowest, highest)


def _check_parameters(call: Arguments, name: str, storage: Index, shape: Sequence[Any]) -> None:
    scale, zero = call.operand(f"{name}_scale"), call.operand(f"{name}_zero_point")
    is_quantized = _is_quantized(call, name)
    call.require(scale.dtype, [ABSENT, DType.float32.scalar_type], f"{name}_scale must be float32")
    message = f"{name}_zero_point must be int64 with a scale, and None without"
    call.require(zero.dtype, [ix.select(is_quantized, DType.int64.scalar_type, ABSENT)], message)
    message = f"{name} must be uint8, int8, int16 or int32 if it has a scale"
    call.require(is_quantized, [0, _is_one_of(storage, _CODES)], message)

    message = f"{name}_scale must have one element or 3 dimensions"
    call.require(scale.rank, range(MAX_RANK + 1), message)
    call.require((scale.rank - 3) * (ix.product(scale.shape) - 1), [0], message)
    for size, other in zip((scale.rank, *scale.shape), (zero.rank, *zero.shape), strict=True):
        call.require(size, [other], f"{name}_zero_point must have the shape of {name}_scale")
    for size, count in zip(shape, scale.shape, strict=False):
        message = name + "_scale has {} blocks along a dimension of {}"
        call.require(size // _divisor(count) * count, [size], message, count, size)


def _build(call: Call) -> Value:
    dtypes = {dtype.scalar_type: dtype for dtype in (*_CODES, *_FLOATS)}
    dtype = dtypes[call.choose(result_type(call), dtypes)]
    has_integer_sum = ix.product(
        _is_one_of(call.operand(name).dtype, _BYTES)
        * ix.equal(call.operand(f"{name}_scale").shape[axis], 1)
        for name, axis in _DEPTH_AXES.items()
    )
    operand = _integer_operand if call.choose(has_integer_sum, (1, 0)) else _any_operand
    shape = batch, rows, columns = result_shape(call)
    depth = call.operand("inp").shape[2]

    def batched(name: str, *sizes: Index) -> Value:
        own = call.operand(name).shape[0]
        step = ix.less(1, own)
        x = operand(call, name, (own, *sizes))
        return views.view(x, (batch, *sizes), lambda at: (at[0] * step, *at[1:]))

    left, right = batched("inp", rows, depth), batched("other", depth, columns)
    product = multiply(left, views.transpose(right), None, DType.float32)
    if dtype.is_float:
        return views.cast(product, dtype)
    lowest, highest = (sc.position(call.operand(f"out_quant_{e}").number) for e in ("min", "max"))
    return Quantized(product, _parameters(call, "out", shape), dtype, (lowest, highest))


def _integer_operand(call: Call, name: str, shape: Indices) -> Value:
    codes = call.source(name, call.choose_type(name, _BYTES), shape)
    return Dequantized(codes, _parameters(call, name, shape, _DEPTH_AXES[name]), DType.float32)


def _any_operand(call: Call, name: str, shape: Indices) -> Value:
    def of_its_type(dtypes: Sequence[DType], result: DType) -> Value:
        conditions = [call.specialize(_is_one_of(call.operand(name).dtype, [t])) for t in dtypes]
        count = ix.product(shape)
        sources = [
            call.source(name, t, [count * c]) for t, c in zip(dtypes, conditions, strict=True)
        ]

        def element(at: Indices, option: int = 0) -> Scalar:
            load = sc.convert(sources[option].at([ix.flatten(at, shape)]), result)
            if option == len(sources) - 1:
                return load
            return sc.branch(conditions[option], lambda: load, lambda: element(at, option + 1))

        return Map(shape, result, element, keep=False)

    floats = of_its_type(_FLOATS, DType.float32)
    codes = of_its_type(_CODES, DType.int32)
    dequantized = Dequantized(codes, _parameters(call, name, shape), DType.float32)
    is_quantized = call.specialize(_is_quantized(call, name))

    def element(at: Indices) -> Scalar:
        return sc.branch(is_quantized, lambda: dequantized.at(at), lambda: floats.at(at))

    return Map(shape, DType.float32, element, keep=False)


def _parameters(call: Call, name: str, shape: Indices, same_along: int | None = None) -> Parameters:
    """A view of each parameter for every element. An axis with one block has a stride of 0."""
    counts = call.operand(f"{name}_scale").shape[:3]
    steps = {}
    for axis in set(range(3)) - {same_along}:
        varies = ix.less(1, counts[axis])
        length = ix.select(varies, _divisor(shape[axis] // _divisor(counts[axis])), 1)
        stride = ix.select(varies, ix.product(counts[axis + 1 :]), 0)
        steps[axis] = call.specialize(length), stride

    def place(at: Indices) -> Indices:
        return (sum(at[axis] // length * stride for axis, (length, stride) in steps.items()),)

    def spread(part: str, dtype: DType) -> Value:
        count = ix.product(counts) * _is_quantized(call, name)
        return views.view(call.source(f"{name}_{part}", dtype, [count]), shape, place)

    return Parameters(
        (1, 1, 1), shape, spread("scale", DType.float32), spread("zero_point", DType.int64)
    )


_PARTS = ("scale", "zero_point", "dtype", "quant_min", "quant_max")
_PARAMETERS = ("inp", "other", *(f"{x}_{part}" for x in ("inp", "other", "out") for part in _PARTS))
BMM = Operator("fused_quant::bmm", Family("fused_quant_bmm", _PARAMETERS, _check, _build))
