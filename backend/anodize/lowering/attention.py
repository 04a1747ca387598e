"""Scaled dot-product attention."""

from anodize.ir import index as ix
from anodize.ir import scalar as sc
from anodize.ir import views
from anodize.ir.dtypes import DType
from anodize.ir.index import Index, Indices
from anodize.ir.templates import Attention
from anodize.ir.values import Map, Value
from anodize.ir.views import replaced
from anodize.lowering.registry import Op, lowers
from anodize.lowering.tensors import Unsupported

MAX_HEAD_SIZE = 512


@lowers("scaled_dot_product_attention", whole=True)
def scaled_dot_product_attention(
    op: Op,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    is_causal: bool,
    *,
    scale: float | None,
    enable_gqa: bool,
) -> Value:
    *batch, heads, queries, _ = (1, 1, *op.shape)
    keys = key.shape[-2]
    size = query.shape[-1]
    if dropout:
        raise Unsupported("dropout is random")
    if not all(isinstance(n, int) for n in (heads, size, value.shape[-1])):
        raise Unsupported("the number or size of its heads is dynamic")
    if not 0 < max(ix.high(size), ix.high(value.shape[-1])) <= MAX_HEAD_SIZE:
        raise Unsupported(f"a head's size must be from 1 to {MAX_HEAD_SIZE}")
    if enable_gqa:
        key, value = _repeat_heads(key, heads), _repeat_heads(value, heads)
    if is_causal:
        mask = Map((queries, keys), DType.boolean, _is_not_after)

    def with_four_axes(x: Value, *last: Index) -> Value:
        full = views.broadcast(x, (*batch, heads, *last))
        return views.reshape(full, (ix.product(batch), heads, *last))

    query, key, value = (with_four_axes(x, *x.shape[-2:]) for x in (query, key, value))
    result = Attention(
        query,
        key,
        value,
        mask=None if mask is None else with_four_axes(mask, queries, keys),
        scale=ix.high(size) ** -0.5 if scale is None else scale,
    )
    return views.reshape(views.transpose(result, 1, 2), op.shape)


def _is_not_after(at: Indices) -> sc.Scalar:
    query, key = at
    return sc.apply("<=", sc.Position(key), sc.Position(query))


def _repeat_heads(x: Value, heads: Index) -> Value:
    group = heads // x.shape[-3]
    return views.view(x, replaced(x.shape, -3, heads), lambda at: replaced(at, -3, at[-3] // group))
