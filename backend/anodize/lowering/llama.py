"""The operators of ExecuTorch's own language models. Tensors are [batch, position, head, size]."""

from functools import partial
from typing import Any

import torch

from anodize.ir import index as ix
from anodize.ir import scalar as sc
from anodize.ir import views
from anodize.ir.dtypes import DType
from anodize.ir.index import Index, Indices
from anodize.ir.positions import checked_positions
from anodize.ir.scalar import Scalar, apply
from anodize.ir.values import Map, Update, Value
from anodize.lowering.attention import attend, repeat_heads
from anodize.lowering.indexing import embedding
from anodize.lowering.registry import Op, lowers
from anodize.lowering.tensors import Unsupported

CACHE_UPDATES = ("llama::update_cache", "llama::update_cache_with_indices")


def _checked_start(op: Op, start: Index, count: Index, slots: Index) -> Index:
    inside = ix.at_most(0, start) * ix.at_most(start, slots - count)
    message = op.place + " is out of range: {} positions from {} in a cache of {}"
    op.graph.require(inside, message, count, start, slots)
    return ix.clamp(start, 0, slots)


@lowers("llama::custom_sdpa")
def attention(
    op: Op,
    query: Value,
    key: Value,
    value: Value,
    start: Index,
    mask: Value | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
) -> Value:
    """Without a mask, the cache holds nothing past the last query."""
    _, queries, heads, _ = query.shape
    slots = key.shape[1]
    if mask is None:
        first = _checked_start(op, start, queries, slots)

        def is_visible(at: Indices) -> Scalar:
            last = first + (at[0] if is_causal else queries - 1)
            return apply("<=", sc.Position(at[1]), sc.Position(last))

        mask = Map((queries, slots), DType.boolean, is_visible)
    query, key, value = (views.transpose(x, 1, 2) for x in (query, key, value))
    result = attend(query, repeat_heads(key, heads), repeat_heads(value, heads), mask, scale)
    return views.transpose(result, 1, 2)


@lowers(
    torch.ops.higher_order.auto_functionalized,
    torch.ops.higher_order.auto_functionalized_v2,
)
def update_cache(
    op: Op,
    target: Any,
    *,
    value: Any = None,
    cache: Any = None,
    _all_bases: Any = None,
    start_pos: Index = 0,
    indices: Any = None,
) -> list[Value | None]:
    """Export wraps an operator that mutates, and returns the new cache after its own result."""
    name = target._schema.name
    if name not in CACHE_UPDATES:
        raise Unsupported(f"there is no lowering for {name}")
    if any(key.startswith("_cache_") and key != "_cache_base_index" for key in op.node.kwargs):
        raise Unsupported("it writes through a view")
    cache = cache or _all_bases[0]
    slots = cache.shape[1]
    if indices is None:
        first = _checked_start(op, start_pos, value.shape[1], slots)
        indices = Map(value.shape[:2], DType.int32, lambda at: sc.position(first + at[1]))
    slot = checked_positions(op.graph, indices, slots, f"an index of {name}")

    def write(at: Indices) -> tuple[Indices, Scalar]:
        return views.replaced(at, 1, slot(at[:2])), value.at(at)

    return [None, Update(cache, value.shape, write)]


def _quantized_embedding(
    bits: int,
    op: Op,
    codes: Value,
    scales: Value,
    zeros: Value | None,
    lowest: int,
    highest: int,
    tokens: Value,
) -> Value:
    """Narrow codes are stored less their minimum. Only at 4 bits is a byte's first code on top."""
    per_byte = 8 // bits
    shape = (codes.shape[0], codes.shape[1] * per_byte)
    group = shape[1] // ix.product(scales.shape[1:])

    def element(at: Indices) -> Scalar:
        row, column = at
        code = codes.at((row, column // per_byte))
        if bits < 8:
            field = 1 - column % 2 if bits == 4 else column % per_byte
            code = apply("&", apply(">>", code, sc.position(field * bits)), 2**bits - 1) + lowest
        place = (row, column // group)[: len(scales.shape)]
        real = sc.convert(code, DType.float32)
        return (real if zeros is None else real - zeros.at(place)) * scales.at(place)

    return embedding(op, Map(shape, op.dtype, element, keep=False), tokens)


for _name, _bits in {"byte": 8, "4bit": 4, "2bit": 2}.items():
    lowers(f"quantized_decomposed::embedding_{_name}")(partial(_quantized_embedding, _bits))
