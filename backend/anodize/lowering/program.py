"""Lowers a whole exported program, for real or as a dry run that finds what must stay outside."""

import operator
from collections.abc import Set
from typing import Any

import torch
from executorch.exir.tensor import dim_order_from_stride
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from anodize.ir import index as ix
from anodize.ir import views
from anodize.ir.affine import Chosen
from anodize.ir.graph import Argument, Graph
from anodize.ir.positions import INT64_LIMIT
from anodize.ir.values import Buffer, Constant, Origin, Region, Source, Value, made_by
from anodize.lowering.registry import Op, lowering_for, module_of, schema_of, short_name
from anodize.lowering.sizes import Sizes
from anodize.lowering.tensors import Unsupported, constant, dtype_of, tensor_of

SMALL_CONSTANT_BYTES = 64 << 10  # folding may make a constant grow up to this size


def lower(program: ExportedProgram, states: Set[str]) -> Graph:
    """`states` names the buffers that any method of the program mutates."""
    lowerer = _Lowerer(program)
    specs = dict(zip(_placeholders(program), program.graph_signature.input_specs, strict=True))
    for node, spec in specs.items():
        if spec.kind is InputKind.USER_INPUT:
            lowerer.values[node] = lowerer.add_input(node.name, node.meta["val"])
        else:
            lowerer.values[node] = _owned(program, node, spec, states)
    for node in program.graph.nodes:
        if node.op == "call_function":
            lowerer.values[node] = lowerer.folded(node) or lowerer.call(node)

    owners = {spec.target: lowerer.values[node] for node, spec in specs.items()}
    results = program.graph.output_node().args[0]
    for node, output in zip(results, program.graph_signature.output_specs, strict=True):
        if output.kind is OutputKind.BUFFER_MUTATION:
            state = owners[output.target]
            lowerer.graph.updates[state] = views.cast(lowerer.values[node], state.dtype)
        else:
            lowerer.add_output(node)
    return lowerer.graph


def refusals(program: ExportedProgram, only_whole: bool = False) -> dict[Node, str]:
    """The nodes that cannot be lowered, each with the reason.

    The result of such a node is treated as an input, which it will be. With `only_whole`, so is
    the result of every operator that decomposition may still change.
    """
    lowerer = _Lowerer(program)
    reasons: dict[Node, str] = {}
    specs = dict(zip(_placeholders(program), program.graph_signature.input_specs, strict=True))
    for node in program.graph.nodes:
        lowering = lowering_for(node.target) if node.op == "call_function" else None
        if node.op == "call_function" and (not only_whole or (lowering and lowering.whole)):
            try:
                if node.target is operator.getitem and node.args[0] in reasons:
                    raise Unsupported("")
                lowerer.values[node] = lowerer.call(node)
                continue
            except Unsupported as refusal:
                reasons[node] = str(refusal)
        is_owned = node in specs and specs[node].kind is not InputKind.USER_INPUT
        lowerer.values[node] = lowerer.stand_in(node, is_owned)
    return reasons


def _placeholders(program: ExportedProgram) -> list[Node]:
    return [node for node in program.graph.nodes if node.op == "placeholder"]


def _narrowed(tensor: torch.Tensor) -> torch.dtype:
    """Constants such as scales may be float64, though what is computed from them is not."""
    return torch.float32 if tensor.dtype is torch.float64 else tensor.dtype


def _owned(program: ExportedProgram, node: Node, spec: InputSpec, states: Set[str]) -> Source:
    assert spec.target is not None
    holder = program.state_dict if spec.target in program.state_dict else program.constants
    tensor = holder[spec.target]
    file = node.meta.get("custom", {}).get("delegate_constant_tag")
    value = constant(tensor.to(_narrowed(tensor)), file)
    if spec.kind is not InputKind.BUFFER or spec.target not in states:
        return value
    is_zero = not value.data.reshape(-1).view("uint8").any()
    first = None if is_zero else value.data
    return Source(value.shape, Buffer(Region.State, value.dtype, value.count, spec.target, first))


class _Lowerer:
    def __init__(self, program: ExportedProgram) -> None:
        self.graph = Graph()
        self.sizes = Sizes(self.graph, program.range_constraints)
        self.values: dict[Node, Any] = {}

    def add_input(self, name: str, traced: Any, has_layout: bool = True) -> Any:
        number = len(self.graph.inputs)
        if isinstance(traced, torch.Tensor):
            for axis, size in enumerate(traced.shape):
                actual = ix.from_atom(ix.Fact("InputSize", number, axis, 0, INT64_LIMIT))
                self.sizes.bind(size, actual, f"dimension {axis} of {name}")
            order = dim_order_from_stride(traced.stride()) if has_layout else range(traced.dim())
            shape = self.sizes.shape(traced)
            buffer = Buffer(Region.Input, dtype_of(traced.dtype), ix.product(shape), number)
            stored = Source([shape[axis] for axis in order], buffer)
            self.graph.inputs.append(Argument(name, stored, tuple(order)))
            return views.permute(stored, [order.index(axis) for axis in range(len(order))])
        if not isinstance(traced, (int, torch.SymInt, torch.SymBool)):
            raise Unsupported(f"an operand is a {type(traced).__name__}")
        is_boolean = isinstance(traced, (bool, torch.SymBool))
        bounds = (0, 1) if is_boolean else (-INT64_LIMIT, INT64_LIMIT)
        actual = ix.from_atom(ix.Fact("InputInteger", number, 0, *bounds))
        self.graph.inputs.append(Argument(name, actual, is_boolean=is_boolean))
        if isinstance(traced, torch.SymBool):
            return actual
        self.sizes.bind(traced, actual, name)
        expected = self.sizes.index(traced)
        self.graph.require(ix.equal(actual, expected), name + " is {}, not {}", actual, expected)
        return expected

    def add_output(self, node: Node) -> None:
        result, traced = self.values[node], node.meta["val"]
        if isinstance(result, Value):
            order = tuple(dim_order_from_stride(traced.stride()))
            output = Argument(node.name, views.permute(result, order), order)
        else:
            output = Argument(
                node.name, result, is_boolean=isinstance(traced, (bool, torch.SymBool))
            )
        self.graph.outputs.append(output)

    def stand_in(self, node: Node, is_owned: bool) -> Any:
        """Something of the node's type, or the reason why its users cannot be lowered either."""
        traced = node.meta.get("val")
        try:
            if is_owned and isinstance(traced, torch.Tensor):
                buffer = Buffer(Region.Weight, dtype_of(_narrowed(traced)), traced.numel())
                return Source(traced.shape, buffer)
            return self.add_input(node.name, traced, has_layout=False)
        except Unsupported as refusal:
            return refusal

    def call(self, node: Node) -> Any:
        lowering = lowering_for(node.target)
        if lowering is None:
            raise Unsupported("there is no lowering for this operator")
        arguments, keywords = self._arguments(node)
        for leaf in tree_leaves((arguments, keywords)):
            if isinstance(leaf, Unsupported):
                raise Unsupported(str(leaf))
        op = Op(node, self.graph, self.sizes)
        origin = Origin(short_name(node.target), module_of(node), node.meta.get("debug_handle"))
        with made_by(origin):
            wanted = {name: keywords[name] for name in lowering.keywords & keywords.keys()}
            result = lowering.function(op, *arguments, **wanted)
        if isinstance(result, tuple) and None in result:
            if any(result[user.args[1]] is None and user.users for user in node.users):
                raise Unsupported("only its first result is computed")
            pairs = zip(result, op.shapes, op.dtypes, strict=True)
            result = [part or views.filled(shape, dtype, 0) for part, shape, dtype in pairs]
        self._compare(result, node.meta.get("val"), op.place)
        return result

    def folded(self, node: Node) -> Constant | None:
        """The result of a call on constants, unless that would take more room than they do."""
        lowering = lowering_for(node.target)
        operands = [self.values[operand] for operand in node.all_input_nodes]
        traced = node.meta.get("val")
        if not (lowering and lowering.folds and operands and isinstance(traced, torch.Tensor)):
            return None
        if schema_of(node.target) is None or not all(isinstance(x, Constant) for x in operands):
            return None
        room = max(sum(operand.data.nbytes for operand in operands), SMALL_CONSTANT_BYTES)
        if traced.numel() * traced.element_size() > room:
            return None
        arguments, keywords = torch.fx.map_arg(
            (node.args, node.kwargs), lambda operand: tensor_of(self.values[operand])
        )
        result = node.target(*arguments, **keywords).to(traced.dtype)  # type: ignore[operator]
        return constant(result, max((x.buffer.file for x in operands), key=bool))

    def _arguments(self, node: Node) -> tuple[list[Any], dict[str, Any]]:
        """In the schema's order, with defaults filled in."""
        arguments: list[Any] = list(torch.fx.map_arg(node.args, self.values.__getitem__))
        keywords: dict[str, Any] = dict(torch.fx.map_arg(node.kwargs, self.values.__getitem__))
        schema = schema_of(node.target)
        for parameter in schema.arguments[len(arguments) :] if schema else []:
            given = keywords.pop(parameter.name, parameter.default_value)
            if parameter.kwarg_only:
                keywords[parameter.name] = given
            else:
                arguments.append(given)
        return arguments, keywords

    def _compare(self, result: Any, traced: Any, place: str) -> None:
        """Holds a lowering to the traced types, and learns any size that the node introduces."""
        if isinstance(traced, (tuple, list)):
            for part, traced_part in zip(result, traced, strict=True):
                self._compare(part, traced_part, place)
        elif isinstance(traced, torch.SymInt):
            self.sizes.bind(traced, result, f"the result of {place}")
        elif isinstance(traced, torch.Tensor) and isinstance(result, Value):
            for traced_size, size in zip(traced.shape, result.shape, strict=True):
                self.sizes.bind(traced_size, size, f"a size of the result of {place}")
            dtype = _narrowed(traced) if isinstance(result, Chosen) else traced.dtype
            expected = (dtype_of(dtype), self.sizes.shape(traced))
            assert (result.dtype, result.shape) == expected, f"{place}: {result.shape} {expected}"
