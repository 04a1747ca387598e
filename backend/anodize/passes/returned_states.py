"""Lets the delegate own a buffer whose new value is also returned, by returning a copy.

    return state.add_(x)    ->    return state.add_(x).clone()

ExecuTorch would otherwise keep the buffer, and copy it in and out of the delegate on each call.
"""

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind, TensorArgument
from torch.multiprocessing.reductions import StorageWeakRef


def copy_returned_states(program: ExportedProgram) -> ExportedProgram:
    if not _returned_states(program):
        return program
    program = program.run_decompositions({})  # a functional copy, which names what it mutates
    graph, signature = program.graph, program.graph_signature
    output = graph.output_node()
    results = list(output.args[0])
    for number in _returned_states(program):
        state = results[number]
        with graph.inserting_before(output):
            results[number] = graph.call_function(torch.ops.aten.clone.default, (state,))
        results[number].meta = state.meta | {"val": state.meta["val"].clone()}
        signature.output_specs[number].arg = TensorArgument(results[number].name)
    output.args = (tuple(results),)
    program.graph_module.recompile()
    return program


def _returned_states(program: ExportedProgram) -> list[int]:
    """The numbers of the user's outputs that share a buffer's memory."""
    signature = program.graph_signature
    nodes = {node.name: node for node in program.graph.nodes}
    states = {
        _memory(nodes[n]) for n in (*signature.inputs_to_buffers, *signature.buffers_to_mutate)
    }
    return [
        number
        for number, spec in enumerate(signature.output_specs)
        if spec.kind is OutputKind.USER_OUTPUT
        and isinstance(spec.arg, TensorArgument)
        and _memory(nodes[spec.arg.name]) in states
    ]


def _memory(node: torch.fx.Node) -> StorageWeakRef:
    return StorageWeakRef(node.meta["val"].untyped_storage())
