"""Gives one call the types that it has under eager autocast."""

import functools
import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node
from torch.utils._pytree import tree_map_only

from anodize.passes.autocast_policy import Call, Cast, Policy
from anodize.passes.casting_graph import CastingGraph, type_of
from anodize.passes.stored_tensors import StoredTensors

aten = torch.ops.aten

_ADD_TO_A_PRODUCT = (aten.addmm.default, aten.baddbmm.default, aten.addbmm.default)
_ELEMENT_TYPES = ("Tensor", "number", "float", "Optional[number]", "Optional[float]")


@dataclass
class CallRewriter:
    new: CastingGraph
    stored: StoredTensors
    narrows_tables: bool

    def rewrite(self, old: Node, operands: Mapping[Node, Node], policy: Policy | None) -> Node:
        """`operands` maps the nodes that `old` reads to their counterparts in the new graph."""
        self.new.origin = old.meta
        traced = Call(old.target, old.args, old.kwargs)
        call = traced.mapped(operands.__getitem__)
        is_retyped = any(type_of(before) is not type_of(now) for before, now in operands.items())
        if old.target is operator.getitem:
            return self.new.repeat(call)
        if policy and isinstance(old.target, OpOverload) and policy.has_rule(old.target):
            with self.new.tracing():
                return self._by_rule(policy.redispatch(call))
        if not _takes_any_float(old):
            restored = traced.mapped(lambda x: self.new.cast(operands[x], type_of(x)))
            return self.new.repeat(restored, is_retyped=False)
        if policy and self.narrows_tables and self._reads_table(call):
            table = self._narrowed(Cast(call.arguments[0], policy.dtype))
            rows = self.new.repeat(call._replace(arguments=(table, *call.arguments[1:])))
            return self.new.cast(rows, type_of(old))
        if old.target is aten.type_as.default and all(map(type_of, call.arguments)):
            return self.new.cast(call.arguments[0], type_of(call.arguments[1]))
        if call.target._schema.is_mutable:
            return self._in_place(call, is_retyped)
        return self._without_rule(call, is_retyped, policy)

    def _reads_table(self, call: Call) -> bool:
        """Eager leaves an embedding alone, but its table can be half of a model's weights."""
        return call.target is aten.embedding.default and self.stored.is_weight(call.arguments[0])

    def _by_rule(self, call: Call) -> Node:
        is_attention = call.target is aten.scaled_dot_product_attention.default
        mask = call.arguments[3] if is_attention and len(call.arguments) > 3 else None
        addend = call.arguments[0] if call.target in _ADD_TO_A_PRODUCT else None

        def operand(cast: Cast) -> Node:
            if cast is mask and type_of(cast.node) not in (None, cast.dtype):
                # Attention adds its mask in fp32, so the mask need not lose its range.
                return self.new.cast(cast.node, torch.float32)
            return self._narrowed(cast, may_be_mask=cast is addend)

        return self.new.repeat(Call(call.target, *tree_map_only(Cast, operand, call[1:])))

    def _narrowed(self, cast: Cast, may_be_mask: bool = False) -> Node:
        if cast.dtype is torch.float16 and type_of(cast.node) is not torch.float16:
            self.stored.check_fits_float16(cast.node, parameters_only=may_be_mask)
        return self.new.cast(cast.node, cast.dtype)

    def _without_rule(self, call: Call, is_retyped: bool, policy: Policy | None) -> Node:
        """The operator works in one type, and its result is cast to the type that eager gives."""
        peak = self._peak(call)
        working = result = None
        if _float_types(call) and not call.target.is_view:
            with self.new.tracing():
                is_open = policy and call.target._can_decompose()
                plain = call.result_type() if is_retyped or is_open else None
                result = (policy.result_type(call) if policy and is_open else None) or plain
            if plain and result is not plain:
                working = result
            elif is_retyped:
                working = _working_type(call, peak)
        elif policy and call.target.overloadpacket is aten.to and _float_types(call):
            with self.new.tracing():
                source = self.new.saturated(call.arguments[0], call.result_type())
            call = call._replace(arguments=(source, *call.arguments[1:]))
        call = call.mapped(lambda operand: self.new.cast(operand, working))
        node = self.new.repeat(call, is_retyped or working is not None)
        self.new.peaks[node] = peak if type_of(node) else 0
        is_single = isinstance(node.meta.get("val"), torch.Tensor)
        return self.new.cast(node, result) if working and is_single else node

    def _in_place(self, call: Call, is_retyped: bool) -> Node:
        """The destination keeps its type."""
        destination, peak = call.arguments[0], self._peak(call)
        dtype = type_of(destination)
        working = _working_type(call, peak) if dtype and is_retyped else dtype
        computes = torch.Tag.pointwise in call.target.tags or _largest_number(call) == peak > 0
        if working is not dtype and computes:
            wide = self.new.add(aten._to_copy.default, destination, dtype=working)
            call = call._replace(arguments=(wide, *call.arguments[1:]))
            result = self.new.repeat(call.mapped(lambda x: self.new.cast(x, working)))
            self.new.peaks[result] = peak
            return self.new.add(aten.copy_.default, destination, self.new.cast(result, dtype))
        if is_retyped:
            call = call.mapped(lambda operand: self.new.cast(operand, dtype))
        written = node = self.new.repeat(call, is_retyped)
        self.new.peaks[node] = peak
        while written is node or getattr(written.target, "is_view", False):
            written = written.all_input_nodes[0]
            self.new.peaks[written] = max(self.new.peaks.get(written, 0), peak)
        return node

    def _peak(self, call: Call) -> float:
        return max([_largest_number(call), *(self.new.peaks.get(x, 0) for x in call.nodes)])


def _takes_any_float(node: Node) -> bool:
    """Otherwise the operator gets the types that it was traced with."""
    target, result = node.target, node.meta.get("val")
    if not isinstance(target, OpOverload) or target.namespace != "aten":
        return False
    if target._schema.is_mutable:
        return isinstance(node.args[0], Node) and "out" not in node.kwargs
    is_complex = isinstance(result, torch.Tensor) and result.is_complex()
    return target is not aten.view.dtype and not is_complex


def _float_types(call: Call) -> set[torch.dtype]:
    return {dtype for node in call.nodes if (dtype := type_of(node))}


def _working_type(call: Call, peak: float) -> torch.dtype:
    """One that holds every operand, and every constant that may show in them."""
    widest = functools.reduce(torch.promote_types, _float_types(call))
    return widest if peak <= torch.finfo(widest).max else torch.promote_types(widest, torch.float32)


def _largest_number(call: Call) -> float:
    """Among the finite numbers that stand for elements, as opposed to sizes."""
    parameters = call.target._schema.arguments
    given: dict[str, Any] = dict(zip((p.name for p in parameters), call.arguments, strict=False))
    given |= call.keywords
    values = (given.get(p.name) for p in parameters if str(p.type) in _ELEMENT_TYPES)
    numbers = (abs(value) for value in values if isinstance(value, (int, float)))
    return max(filter(math.isfinite, numbers), default=0)
