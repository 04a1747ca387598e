"""Divides a program into the groups of nodes that become delegate calls."""

import torch
from executorch.exir.graph_module import get_control_flow_submodules
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

from anodize.lowering.program import refusals


def find_partitions(
    program: ExportedProgram, module: GraphModule | None = None
) -> tuple[list[list[Node]], dict[Node, str]]:
    """The partitions, and why each other node stays outside. Branches and loops have their own."""
    module = module or program.graph_module
    calls = [node for node in module.graph.nodes if node.op == "call_function"]
    refused = found = refusals(program, calls)
    partitions = [calls] if calls else []
    # A partition sees only its own inputs, which may tell less about the sizes than the program's.
    while found:
        partitions = _grouped(module, [node for node in calls if node not in refused])
        found = {
            node: why for nodes in partitions for node, why in refusals(program, nodes).items()
        }
        refused = refused | found
    for _, body, _ in get_control_flow_submodules(module):
        inner_partitions, inner_refused = find_partitions(program, body)
        partitions += inner_partitions
        refused |= inner_refused
    return partitions, refused


def _grouped(module: GraphModule, taken: list[Node]) -> list[list[Node]]:
    order = {node: number for number, node in enumerate(taken)}
    support = create_op_support(lambda _, node: node in order)
    finder = CapabilityBasedPartitioner(module, support, allows_single_node_partition=True)
    groups = [sorted(group.nodes, key=order.__getitem__) for group in finder.propose_partitions()]
    return [nodes for nodes in groups if any(map(_makes_tensor, nodes))]


def _makes_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)
