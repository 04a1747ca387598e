"""Spells attention out, so that a quantizer can reach its two products.

    scaled_dot_product_attention(q, k, v, mask, scale=s)
    softmax(q @ k.mT * s + mask) @ v

PyTorch's own decomposition scales q and k instead, which would quantize each of them twice.
"""

import math
from typing import Any

import torch
from torch.fx import GraphModule, Node

aten = torch.ops.aten


def split_attention(model: GraphModule, node: Node) -> None:
    """Leaves a call with dropout, or with dynamic heads, as it is."""
    call: Any = node.normalized_arguments(model, normalize_to_only_use_kwargs=True)
    given = call.kwargs
    query, key, value, mask = (given[name] for name in ("query", "key", "value", "attn_mask"))
    shape = (1, *query.meta["val"].shape)
    heads, size = shape[-3], shape[-1]
    if given["dropout_p"] or not (isinstance(heads, int) and isinstance(size, int)):
        return

    def add(operator: Any, *arguments: Any, **keywords: Any) -> Node:
        with node.graph.inserting_before(node):
            made = node.graph.call_function(operator, arguments, keywords)
        with node.meta["val"].fake_mode:
            traced = operator(*torch.fx.map_arg(arguments, lambda x: x.meta["val"]), **keywords)
        made.meta = node.meta | {"val": traced}
        made.meta.pop("tensor_meta", None)
        return made

    def repeated(x: Node) -> Node:
        group = heads // x.meta["val"].shape[-3]
        return x if group == 1 else add(aten.repeat_interleave.self_int, x, group, -3)

    if given["enable_gqa"]:
        key, value = repeated(key), repeated(value)
    scores = add(aten.matmul.default, query, add(aten.transpose.int, key, -2, -1))
    scale = size**-0.5 if given["scale"] is None else given["scale"]
    scores = add(aten.mul.Tensor, scores, scale)
    # Only a caller's mask can hide a whole row, for which attention gives zeros.
    softmax = aten.softmax.int if mask is None else aten._safe_softmax.default
    if given["is_causal"]:
        mask = add(aten.tril.default, add(aten.ones_like.default, scores, dtype=torch.bool))
    if mask is not None and mask.meta["val"].dtype is torch.bool:
        scores = add(aten.where.ScalarOther, mask, scores, -math.inf)
    elif mask is not None:
        scores = add(aten.add.Tensor, scores, mask)
    node.replace_all_uses_with(add(aten.matmul.default, add(softmax, scores, -1), value))
    node.graph.erase_node(node)
