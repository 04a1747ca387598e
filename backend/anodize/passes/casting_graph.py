"""A graph under construction, which keeps its nodes' traced values true as their types change."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import Graph, GraphModule, Node

from anodize.passes.autocast_policy import Call, float_type

aten = torch.ops.aten

_ORIGIN_KEYS = ("nn_module_stack", "stack_trace", "torch_fn", "source_fn_stack", "custom")


def type_of(node: Node) -> torch.dtype | None:
    """None unless the node gives floats."""
    return float_type(node.meta.get("val"))


def results_of(module: GraphModule) -> Any:
    return module.graph.output_node().args[0]


class CastingGraph:
    def __init__(self, mode: FakeTensorMode) -> None:
        self.graph = Graph()
        self.mode = mode
        self.origin: dict[str, Any] = {}  # the metadata of the node being rewritten
        self.peaks: dict[Node, float] = {}  # the largest constant that may show in each result
        self._casts: dict[tuple[Node, torch.dtype], Node] = {}

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Only types are wanted, so a size that depends on the data is of no interest."""
        with self.mode, torch.no_grad(), ExitStack() as stack:
            if self.mode.shape_env:
                stack.enter_context(self.mode.shape_env.ignore_fresh_unbacked_symbols())
            yield

    def add_input(self, placeholder: Node) -> Node:
        node = self.graph.node_copy(placeholder)
        node.name = placeholder.name  # a copy would rename `input`, which the signature names
        return node

    def add(self, target: Any, *arguments: Any, **keywords: Any) -> Node:
        """A call that the original graph does not have."""
        call = Call(target, arguments, keywords)
        node = self._append(call)
        node.meta = {key: self.origin[key] for key in _ORIGIN_KEYS if key in self.origin}
        with self.tracing():
            node.meta["val"] = call.evaluate()
        return node

    def repeat(self, call: Call, is_retyped: bool = True) -> Node:
        """The call that is being rewritten. Its result keeps its traced sizes."""
        node = self._append(call)
        node.meta = dict(self.origin)
        node.meta.pop("tensor_meta", None)
        if is_retyped and node.meta.get("val") is not None:
            with self.tracing():
                node.meta["val"] = _retyped(node.meta["val"], call.evaluate())
        return node

    def cast(self, node: Node, dtype: torch.dtype | None) -> Node:
        """Readers share a cast, so that they still have one operand in common."""
        if dtype is None or type_of(node) in (None, dtype):
            return node
        if (node, dtype) not in self._casts:
            result = self.add(aten._to_copy.default, self.saturated(node, dtype), dtype=dtype)
            self.peaks[result] = min(self.peaks.get(node, 0), torch.finfo(dtype).max)
            self._casts[node, dtype] = result
        return self._casts[node, dtype]

    def saturated(self, node: Node, dtype: torch.dtype | None) -> Node:
        """Keeps a constant such as fp32's `finfo.min` from becoming infinite in `dtype`."""
        if dtype is None or self.peaks.get(node, 0) <= (limit := torch.finfo(dtype).max):
            return node
        clamped = self.add(aten.clamp.default, node, -limit, limit)
        return self.add(aten.where.self, self.add(aten.isinf.default, node), node, clamped)

    def _append(self, call: Call) -> Node:
        if isinstance(call.target, torch._ops.OpOverload) and call.target._schema.is_mutable:
            self._casts.clear()
        return self.graph.call_function(call.target, tuple(call.arguments), dict(call.keywords))


def _retyped(traced: Any, new: Any) -> Any:
    if isinstance(traced, (tuple, list)):
        return tuple(map(_retyped, traced, new))
    return traced.to(new.dtype) if isinstance(traced, torch.Tensor) else traced
