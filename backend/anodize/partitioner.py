"""Chooses the nodes that the delegate takes, by asking the lowering."""

import logging
import operator
from collections import Counter

import torch
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from executorch.exir.backend.utils import tag_constant_data, tag_mutated_buffer
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

from anodize.lowering.program import refusals
from anodize.lowering.registry import LOWERINGS, module_of
from anodize.native import BACKEND_ID
from anodize.passes.autocast import apply_autocast, has_regions

logger = logging.getLogger("anodize")


class AnodizePartitioner(Partitioner):
    """Delegates every operator that Anodize can run on Metal, and reports the others.

    With `strict`, an operator that has to stay outside is an error. `autocast` is `torch.float16`
    or `torch.bfloat16`, and runs the whole model as `torch.autocast("mps")` would.
    """

    def __init__(self, strict: bool = False, autocast: torch.dtype | None = None) -> None:
        super().__init__()
        if autocast not in (None, torch.float16, torch.bfloat16):
            raise ValueError(f"autocast must be torch.float16 or torch.bfloat16, not {autocast!r}")
        self.strict = strict
        self.autocast = autocast
        self._has_transformed = False

    def transform_for_pre_decomposition(self, exported_program: ExportedProgram) -> ExportedProgram:
        self._has_transformed = True
        if self.autocast is None and not has_regions(exported_program):
            return exported_program
        return apply_autocast(exported_program, self.autocast)

    def ops_to_not_decompose(self, ep: ExportedProgram) -> tuple[list[torch._ops.OpOverload], None]:
        """An operator stays whole if every call of it can be lowered.

        Deciding call by call would cost ExecuTorch another trace of the whole program.
        """
        refused = refusals(ep, only_whole=True)
        candidates = _whole_operators()
        if refused or _has_foreign_values(ep):
            present = {node.target for node in ep.graph.nodes} - {node.target for node in refused}
            candidates = [candidate for candidate in candidates if candidate in present]
        return candidates, None

    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        if self.autocast and not self._has_transformed:
            raise ValueError("autocast needs to_edge_transform_and_lower: to_backend is too late")
        refused = refusals(exported_program)
        if refused:
            self._report(refused)
        tags = {}
        for number, nodes in enumerate(_partitions(exported_program, refused)):
            tag = f"anodize_{number}"
            tags[tag] = DelegationSpec(BACKEND_ID, [])
            for node in nodes:
                node.meta["delegation_tag"] = tag
        tag_constant_data(exported_program)
        _tag_states(exported_program)
        return PartitionResult(exported_program, tags)

    def _report(self, refused: dict[Node, str]) -> None:
        causes = Counter(
            (getattr(node.target, "__name__", str(node.target)), module_of(node), reason)
            for node, reason in refused.items()
            if node.target is not operator.getitem
        )
        lines = [
            f"  {name} in {module or 'the top module'}{f' (x{count})' * (count > 1)}: {reason}"
            for (name, module, reason), count in causes.items()
        ]
        report = "\n".join(["These operators stay outside the Anodize delegate:", *lines])
        if self.strict:
            raise ValueError(report)
        logger.warning(report)


def _whole_operators() -> list[torch._ops.OpOverload]:
    overloads = []
    for name, lowering in LOWERINGS.items():
        if lowering.whole:
            namespace, packet, *overload = name.replace("::", ".").split(".")
            found = getattr(getattr(torch.ops, namespace), packet, None)
            overloads += [getattr(found, *(overload or ["default"]))] if found else []
    return overloads


def _has_foreign_values(program: ExportedProgram) -> bool:
    """Whether decomposing other operators might bring out a call that would be refused."""
    traced = (node.meta.get("val") for node in program.graph.nodes)
    tensors = (value for value in traced if isinstance(value, torch.Tensor))
    is_unbounded = any(not bounds.upper.is_Integer for bounds in program.range_constraints.values())
    has_branches = any(node.op == "get_attr" for node in program.graph.nodes)
    is_wide = any(t.dtype is torch.float64 or t.is_complex() for t in tensors)
    return is_unbounded or has_branches or is_wide


def _partitions(program: ExportedProgram, refused: dict[Node, str]) -> list[list[Node]]:
    calls = [node for node in program.graph.nodes if node.op == "call_function"]
    if not refused:
        return [calls] if calls else []
    taken = set(calls) - refused.keys()
    support = create_op_support(lambda _, node: node in taken)
    finder = CapabilityBasedPartitioner(
        program.graph_module, support, allows_single_node_partition=True
    )
    groups = [list(partition.nodes) for partition in finder.propose_partitions()]
    return [nodes for nodes in groups if any(map(_makes_tensor, nodes))]


def _makes_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _tag_states(program: ExportedProgram) -> None:
    """Gives a mutable buffer to the partition that writes it, if no other needs it."""
    signature = program.graph_signature
    nodes = {node.name: node for node in program.graph.nodes}
    writers = {buffer: nodes[name] for name, buffer in signature.buffers_to_mutate.items()}
    states = {nodes[n]: writers[b] for n, b in signature.inputs_to_buffers.items() if b in writers}
    for state, writer in states.items():
        if not state.users and "delegation_tag" in writer.meta:
            state.meta["delegation_tag"] = writer.meta["delegation_tag"]
    tag_mutated_buffer(program)
    for state in states:
        # ExecuTorch would otherwise drop the first value of a buffer that it keeps for itself.
        state.meta["et_init_buffer"] = "delegation_tag" not in state.meta
