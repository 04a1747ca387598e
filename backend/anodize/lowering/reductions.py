"""Sums and extremes along axes, and the operators made of them: softmax and the norms."""

from collections.abc import Callable, Sequence

from anodize.ir import index as ix
from anodize.ir import scalar as sc
from anodize.ir import views
from anodize.ir.dtypes import DType
from anodize.ir.index import Index, Indices
from anodize.ir.scalar import Scalar, apply
from anodize.ir.values import Map, Value, reduce
from anodize.ir.views import broadcast_at
from anodize.lowering.registry import Op, lowers

Axes = Sequence[int] | int | None


def reduced_axes(x: Value, axes: Axes) -> list[int]:
    """No axes means all of them."""
    listed = [axes] if isinstance(axes, int) else axes or range(len(x.shape))
    return sorted({axis % len(x.shape) for axis in listed}) if x.shape else []


def along(
    x: Value, axes: Axes, combine: str, dtype: DType, element: Callable[[Indices], Scalar]
) -> Value:
    """Combines `element` over some axes of `x`, which keep a size of 1."""
    inner = reduced_axes(x, axes)
    inner_shape = [x.shape[axis] for axis in inner]

    def term(at: Indices, step: Index) -> Scalar:
        moved = dict(zip(inner, ix.unflatten(step, inner_shape), strict=True))
        return element(tuple(moved.get(axis, index) for axis, index in enumerate(at)))

    shape = [1 if axis in inner else size for axis, size in enumerate(x.shape)]
    return reduce(shape, dtype, combine, ix.product(inner_shape), term)


def mean_along(x: Value, axes: Axes, element: Callable[[Indices], Scalar]) -> Value:
    total = along(x, axes, "Sum", DType.float32, element)
    count = sc.position(ix.product(x.shape[axis] for axis in reduced_axes(x, axes)))
    return Map(total.shape, DType.float32, lambda at: total.at(at) / count)


@lowers("sum")
def sum_(op: Op, x: Value, axes: Axes = None, keepdim: bool = False) -> Value:
    return views.reshape(along(x, axes, "Sum", op.dtype, views.cast(x, op.dtype).at), op.shape)


@lowers("mean")
def mean(op: Op, x: Value, axes: Axes = None, keepdim: bool = False) -> Value:
    return views.cast(views.reshape(mean_along(x, axes, x.at), op.shape), op.dtype)


@lowers("amax")
def amax(op: Op, x: Value, axes: Axes, keepdim: bool) -> Value:
    return views.reshape(along(x, axes, "Maximum", x.dtype, x.at), op.shape)


@lowers("amin")
def amin(op: Op, x: Value, axes: Axes, keepdim: bool) -> Value:
    return views.reshape(along(x, axes, "Minimum", x.dtype, x.at), op.shape)


@lowers("any")
def any_(op: Op, x: Value, axes: Axes = None, keepdim: bool = False) -> Value:
    truths = views.cast(x, DType.boolean)
    found = truths if axes == [] else along(x, axes, "Maximum", DType.boolean, truths.at)
    return views.cast(views.reshape(found, op.shape), op.dtype)


def _shifted_and_total(x: Value, axis: int) -> tuple[Callable[[Indices], Scalar], Value]:
    """`x` less its peak, which keeps exp in range, and the sum of exp of that."""
    peak = along(x, axis, "Maximum", DType.float32, x.at)

    def shifted(at: Indices) -> Scalar:
        return x.at(at) - broadcast_at(peak, at)

    return shifted, along(
        x, axis, "Sum", DType.float32, lambda at: apply("precise::exp", shifted(at))
    )


@lowers("_softmax")
def softmax(op: Op, x: Value, axis: int, half_to_float: bool) -> Value:
    shifted, total = _shifted_and_total(x, axis)
    return Map(
        op.shape, op.dtype, lambda at: apply("precise::exp", shifted(at)) / broadcast_at(total, at)
    )


@lowers("_log_softmax")
def log_softmax(op: Op, x: Value, axis: int, half_to_float: bool) -> Value:
    shifted, total = _shifted_and_total(x, axis)
    return Map(
        op.shape, op.dtype, lambda at: shifted(at) - apply("precise::log", broadcast_at(total, at))
    )


@lowers("native_layer_norm")
def layer_norm(
    op: Op, x: Value, shape: Sequence[Index], gain: Value | None, bias: Value | None, eps: float
) -> tuple[Value, ...]:
    axes = range(-len(shape), 0)
    center = mean_along(x, axes, x.at)

    def centered(at: Indices) -> Scalar:
        return x.at(at) - broadcast_at(center, at)

    variance = mean_along(x, axes, lambda at: centered(at) * centered(at))
    scale = Map(
        center.shape, DType.float32, lambda at: apply("precise::rsqrt", variance.at(at) + eps)
    )

    def element(at: Indices) -> Scalar:
        result = centered(at) * broadcast_at(scale, at)
        result = result if gain is None else result * broadcast_at(gain, at)
        return result if bias is None else result + broadcast_at(bias, at)

    statistics = (views.cast(value, op.dtypes[1]) for value in (center, scale))
    return (Map(op.shape, op.dtype, element), *statistics)
