"""What eager autocast does with a call, found by asking the installed PyTorch.

The call is made on fake tensors of the device, so there is no list of operators to keep in step.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch.fx import Node, map_arg
from torch.types import py_sym_types
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

_CASTS = (torch.ops.aten.to.dtype, torch.ops.aten._to_copy.default)


@dataclass(frozen=True)
class Cast:
    """A graph's tensor, as an operator is to receive it."""

    node: Node
    dtype: torch.dtype


class Call(NamedTuple):
    """A call on the nodes of a graph. Whatever evaluates one needs their fake mode entered."""

    target: Any
    arguments: Any
    keywords: Any

    @property
    def nodes(self) -> list[Node]:
        found: list[Node] = []
        self.mapped(found.append)
        return found

    def mapped(self, function: Callable[[Node], Any]) -> "Call":
        return Call(self.target, *map_arg((self.arguments, self.keywords), function))

    def evaluate(self, stand_in: Callable[[Node], Any] = lambda node: node.meta["val"]) -> Any:
        _, arguments, keywords = self.mapped(stand_in)
        return self.target(*arguments, **keywords)

    def result_type(self, device: str = "cpu") -> torch.dtype | None:
        """None also if the operator refuses these types, or cannot be traced for the device."""
        try:
            return float_type(self.evaluate(lambda node: _on_device(node, device)))
        except (RuntimeError, AssertionError):
            return None


@dataclass(frozen=True)
class Policy:
    """`torch.autocast(device, dtype)`."""

    device: str
    dtype: torch.dtype

    def has_rule(self, operator: OpOverload) -> bool:
        name, key = operator.name(), f"Autocast{self.device.upper()}"
        is_dispatched = torch._C._dispatch_has_kernel(name)
        return is_dispatched and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)

    def redispatch(self, call: Call) -> Call:
        """The call that the operator's rule makes, with a `Cast` in place of each tensor."""
        spy = _Spy()
        # In inference mode a composite operator reaches the spy whole.
        with torch.inference_mode(), self._entered():
            stand_ins = {x: spy.follow(_on_device(x, self.device), x) for x in call.nodes}
            try:
                with spy:
                    call.evaluate(stand_ins.__getitem__)
            except _Redispatched as redispatched:
                return Call(*redispatched.args)
        raise AssertionError(f"the autocast rule of {call.target} calls no operator")

    def result_type(self, call: Call) -> torch.dtype | None:
        """For an operator with no rule of its own, which may be made of others that have one."""
        with self._entered():
            return call.result_type(self.device)

    def _entered(self) -> torch.autocast:
        return torch.autocast(self.device, self.dtype, cache_enabled=False)


def _on_device(node: Node, device: str) -> Any:
    traced = node.meta["val"]
    if not isinstance(traced, torch.Tensor):
        return traced
    return torch.empty(traced.shape, dtype=traced.dtype, device=device)


def float_type(traced: Any) -> torch.dtype | None:
    """Of a floating-point tensor, or of the first among several results."""
    tensors = (leaf for leaf in tree_leaves(traced) if isinstance(leaf, torch.Tensor))
    return next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), None)


class _Redispatched(Exception):  # noqa: N818
    """Carries the call, which must not run: some operators cannot be traced without the device."""


class _Spy(TorchDispatchMode):
    """Follows tensors through casts, up to the first other operator."""

    def __init__(self) -> None:
        super().__init__()
        self._nodes: dict[object, Node] = {}

    def follow(self, traced: Any, node: Node) -> Any:
        self._nodes[_identity(traced)] = node
        return traced

    def __torch_dispatch__(
        self, operator: OpOverload, types: Any, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if operator.namespace == "prim":
            return operator(*arguments, **keywords)
        if operator in _CASTS:
            return self.follow(operator(*arguments, **keywords), self._nodes[arguments[0]])
        raise _Redispatched(operator, *tree_map(self._in_graph, (arguments, keywords)))

    def _in_graph(self, traced: Any) -> Any:
        if isinstance(traced, torch.Tensor):
            return Cast(self._nodes[traced], traced.dtype)
        return self._nodes[_identity(traced)] if isinstance(traced, py_sym_types) else traced


def _identity(traced: Any) -> object:
    return traced.node.expr if isinstance(traced, py_sym_types) else traced
