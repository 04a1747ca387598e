"""The real values of a program's parameters, buffers and constants, and their ranges."""

from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Node, map_arg

_FLOAT16_LIMIT = torch.finfo(torch.float16).max


class StoredTensors:
    """Placeholders are known by name, so this also serves a copy of the program's graph."""

    def __init__(self, program: ExportedProgram) -> None:
        specs = program.graph_signature.input_specs
        self._specs = {spec.arg.name: spec for spec in specs if spec.target is not None}
        self._tensors = {**program.state_dict, **program.constants}
        self._sources: dict[Node, frozenset[str] | None] = {}

    def is_weight(self, node: Node) -> bool:
        """Whether the node is a float parameter."""
        spec = self._specs.get(node.name) if node.op == "placeholder" else None
        return bool(spec and spec.kind is InputKind.PARAMETER) and _is_float(self._value(node))

    def constant_peak(self, node: Node) -> float:
        """The largest finite magnitude in a buffer or a constant, such as a stored mask."""
        is_constant = node.name in self._specs and not self.is_weight(node)
        return _peak(self._value(node)) if is_constant else 0

    def check_fits_float16(self, node: Node, parameters_only: bool) -> None:
        """Refuses a tensor that is made of stored ones alone, and is too large."""
        specs = [self._specs[name] for name in sorted(self._sources_of(node) or ())]
        if parameters_only:
            specs = [spec for spec in specs if spec.kind is InputKind.PARAMETER]
        if not specs:
            return
        with unset_fake_temporarily(), torch.no_grad():
            peak = _peak(self._value(node))
        if peak > _FLOAT16_LIMIT:
            names = ", ".join(str(spec.target) for spec in specs)
            raise ValueError(
                f"the weight {names} reaches {peak:g}, which overflows float16 (at most "
                f"{_FLOAT16_LIMIT:g}): use bf16 autocast (torch.bfloat16) instead"
            )

    def _sources_of(self, node: Node) -> frozenset[str] | None:
        """The stored tensors that the node is computed from, or None if it needs a call's input."""
        if node not in self._sources:
            # In the graph's order, since recursion would be as deep as the model.
            for earlier in node.graph.nodes:
                if earlier not in self._sources:
                    self._sources[earlier] = self._combined_sources(earlier)
        return self._sources[node]

    def _combined_sources(self, node: Node) -> frozenset[str] | None:
        if node.op != "call_function":
            return frozenset([node.name]) if node.name in self._specs else None
        if not isinstance(node.target, torch._ops.OpOverload) or node.is_impure():
            return None
        parts = [self._sources[operand] for operand in node.all_input_nodes]
        return None if None in parts else frozenset().union(*filter(None, parts))

    def _value(self, node: Node) -> Any:
        if node.op == "placeholder":
            return self._tensors[str(self._specs[node.name].target)]
        arguments, keywords = map_arg((node.args, node.kwargs), self._value)
        return node.target(*arguments, **keywords)  # type: ignore[operator]


def _is_float(value: Any) -> bool:
    """A quantized tensor is a subclass that only claims a float type."""
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_floating_point()


def _peak(value: Any) -> float:
    if not _is_float(value) or value.numel() == 0:
        return 0
    return float(value.detach().abs().nan_to_num_(0, 0).max())
