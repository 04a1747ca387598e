"""Makes the casts of autocast explicit.

Export traces CPU tensors, which `torch.autocast("mps")` leaves alone, but it keeps the region:

    y = wrap_with_autocast("mps", float16, lambda x, w: softmax(linear(x, w)), x, w)

becomes

    y = softmax(linear(x.half(), w.half()).float())
"""

import copy
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import GraphModule, Node, map_arg

from anodize.passes.autocast_calls import CallRewriter
from anodize.passes.autocast_policy import Policy
from anodize.passes.casting_graph import CastingGraph, results_of, type_of
from anodize.passes.stored_tensors import StoredTensors

_REGION = torch.ops.higher_order.wrap_with_autocast
_GRAD_MODE = torch.ops.higher_order.wrap_with_set_grad_enabled
_TYPE_ASSERTION = torch.ops.aten._assert_tensor_metadata.default
_DEFAULT_TYPES = {"cpu": torch.bfloat16, "mps": torch.float16}


def has_regions(program: ExportedProgram) -> bool:
    graphs = (m.graph for m in program.graph_module.modules() if isinstance(m, GraphModule))
    return any(graph.find_nodes(op="call_function", target=_REGION) for graph in graphs)


def apply_autocast(program: ExportedProgram, dtype: torch.dtype | None) -> ExportedProgram:
    """A new program. With `dtype`, all of it is a region, and its outputs keep their types."""
    traced = [node.meta.get("val") for node in program.graph.nodes]
    mode = detect_fake_mode(traced) or FakeTensorMode()
    is_whole = dtype is not None
    scope = _Scope(_DEFAULT_TYPES, {}).entering("mps", dtype, is_whole)
    signature = copy.deepcopy(program.graph_signature)
    outputs = signature.output_specs
    kept = [is_whole or output.kind is not OutputKind.USER_OUTPUT for output in outputs]
    calls = CallRewriter(CastingGraph(mode), StoredTensors(program), narrows_tables=is_whole)
    module = _Inliner(calls).rewrite(program.graph_module, scope, kept)
    for output, result in zip(outputs, results_of(module), strict=True):
        if isinstance(result, Node):
            output.arg = replace(output.arg, name=result.name)
    return program._update(module, signature)


@dataclass(frozen=True)
class _Scope:
    """PyTorch's autocast state, by device type."""

    types: Mapping[str, torch.dtype]
    enabled: Mapping[str, bool]

    def entering(self, device: str, dtype: torch.dtype | None, enabled: bool) -> "_Scope":
        if device not in _DEFAULT_TYPES:
            return self
        # A model that turns autocast off for `x.device.type` is traced as doing so for the CPU.
        devices = [device] if enabled else [device, "mps"]
        types = {**self.types, device: dtype or self.types[device]}
        return _Scope(types, {**self.enabled, **dict.fromkeys(devices, enabled)})

    @property
    def policy(self) -> Policy | None:
        devices = [device for device in _DEFAULT_TYPES if self.enabled.get(device)]
        return Policy(devices[0], self.types[devices[0]]) if devices else None


class _Inliner:
    """Copies a graph call by call, with its regions flattened."""

    def __init__(self, calls: CallRewriter) -> None:
        self.calls = calls
        self.new = calls.new
        self.bodies: dict[str, GraphModule] = {}

    def rewrite(self, module: GraphModule, scope: _Scope, kept: Sequence[bool]) -> GraphModule:
        """`kept` tells which outputs must keep their traced types."""
        inputs = [self.new.add_input(node) for node in module.graph.find_nodes(op="placeholder")]
        self.new.peaks |= {node: self.calls.stored.constant_peak(node) for node in inputs}
        triples = zip(self._inline(module, inputs, scope), results_of(module), kept, strict=True)
        results = [
            self.new.cast(result, type_of(old)) if keeps and isinstance(old, Node) else result
            for result, old, keeps in triples
        ]
        self.new.graph.output(tuple(results)).meta = dict(module.graph.output_node().meta)
        rewritten = GraphModule(self.bodies, self.new.graph)
        rewritten.meta = dict(module.meta)
        return rewritten

    def _inline(self, module: GraphModule, inputs: Sequence[Any], scope: _Scope) -> Any:
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function" and node.target is not _TYPE_ASSERTION:
                values[node] = self._call(node, values, scope)
        return map_arg(results_of(module), values.__getitem__)

    def _call(self, node: Node, values: Mapping[Node, Any], scope: _Scope) -> Any:
        arguments: Any = map_arg(node.args, values.__getitem__)
        if node.target is _REGION:
            return self._inline(arguments[4], arguments[5:], scope.entering(*arguments[:3]))
        if node.target is _GRAD_MODE:
            return self._inline(arguments[1], arguments[2:], scope)
        if node.target is operator.getitem and not isinstance(arguments[0], Node):
            return arguments[0][arguments[1]]
        operands = {
            old: self._body(values[old], scope) if old.op == "get_attr" else values[old]
            for old in node.all_input_nodes
        }
        return self.calls.rewrite(node, operands, scope.policy)

    def _body(self, body: GraphModule, scope: _Scope) -> Node:
        """Of a `cond` or a loop, whose results keep their types."""
        calls = replace(self.calls, new=CastingGraph(self.new.mode))
        name = f"body_{len(self.bodies)}"
        kept = [True] * len(results_of(body))
        self.bodies[name] = _Inliner(calls).rewrite(body, scope, kept)
        return self.new.graph.get_attr(name)
