"""ExecuTorch's lowering, without the work that a wholly delegated model has no use for.

Each pass over a graph of dynamic sizes takes about a third of a second for each layer.
"""

import copy
from collections.abc import Callable, Mapping

from executorch.exir import (
    EdgeCompileConfig,
    EdgeProgramManager,
    to_edge,
    to_edge_transform_and_lower,
)
from executorch.exir.lowered_backend_module import LoweredBackendModule
from torch import Tensor
from torch.export import ExportedProgram

from anodize.errors import InputError
from anodize.fx import short_name
from anodize.lowering.registry import lowering_for
from anodize.partitioner import AnodizePartitioner, NotDelegatedError
from anodize.partitions import find_partitions


def lower(
    programs: Mapping[str, ExportedProgram], partitioner: AnodizePartitioner
) -> EdgeProgramManager:
    """As `to_edge_transform_and_lower`, which serves a model that is not wholly delegated."""
    try:
        return _lower_whole(programs, partitioner)
    except NotDelegatedError:
        # ExecuTorch refuses an operator outside its core set even if the delegate would take it.
        nodes = (node for program in programs.values() for node in program.graph.nodes)
        ours = {node.target for node in nodes if lowering_for(node.target)}
        config = EdgeCompileConfig(_core_aten_ops_exception_list=list(ours))
        return to_edge_transform_and_lower(
            dict(programs), partitioner=[partitioner], compile_config=config
        )


def _lower_whole(
    programs: Mapping[str, ExportedProgram], partitioner: AnodizePartitioner
) -> EdgeProgramManager:
    """One decomposition in place of three, and no check of the types of ExecuTorch's kernels."""
    strict = copy.copy(partitioner)
    strict.strict = True
    prepared = {name: strict.transform_for_pre_decomposition(p) for name, p in programs.items()}
    whole = set.intersection(*(set(strict.ops_to_not_decompose(p)[0]) for p in prepared.values()))
    config = EdgeCompileConfig(_check_ir_validity=False, preserve_ops=list(whole))
    return to_edge(prepared, compile_config=config).to_backend(strict)


def check_is_whole(program: ExportedProgram, partitioner: AnodizePartitioner) -> None:
    """Raises if an operator would stay outside the delegate. It generates no kernel."""
    prepared = partitioner.transform_for_pre_decomposition(program)
    whole, _ = partitioner.ops_to_not_decompose(prepared)
    config = EdgeCompileConfig(_check_ir_validity=False, preserve_ops=whole)
    _, refused = find_partitions(to_edge(prepared, compile_config=config).exported_program())
    for node, reason in refused.items():
        raise InputError(f"the delegate cannot run its {short_name(node.target)}: {reason}")


def declare_outputs(delegate: LoweredBackendModule, outputs: Callable[..., list[Tensor]]) -> None:
    """`to_executorch` would run the delegate's whole graph for each method, only for its shapes."""
    vars(delegate.original_module)["module"] = lambda: outputs
