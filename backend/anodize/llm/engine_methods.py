"""The methods and constants that the generation engine reads. docs/engine.md describes them.

The model is traced and compiled once, as `step(tokens, position, rows)`. `forward` calls the same
delegate with `rows` fixed at one, so it adds neither a payload nor time to an export. A model that
takes images has `marks` too, which `forward` fixes at those of a text.
"""

import copy
from collections.abc import Mapping
from math import prod
from typing import Any

import torch
from executorch.exir import EdgeProgramManager
from executorch.exir.delegate import executorch_call_delegate
from executorch.exir.lowered_backend_module import get_lowered_backend_modules
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind, InputSpec
from torch.fx import GraphModule
from torch.utils._pytree import tree_map_only, tree_structure

from anodize.errors import InputError
from anodize.llm.decoder import Decoder
from anodize.llm.lowering import declare_outputs, lower
from anodize.llm.sampler import export_sampler
from anodize.llm.states import Rollback
from anodize.partitioner import AnodizePartitioner
from anodize.payload import container, schema

_MAX_ROWS = 8  # of logits from one pass: a token, and a draft of seven


def max_rows(decoder: Decoder) -> int:
    """A trace needs two rows and more tokens than that, to tell one size from the other."""
    return min(_MAX_ROWS, decoder.chunk) if decoder.chunk > 2 else 1


def lower_methods(
    decoder: Decoder,
    traced: ExportedProgram,
    partitioner: AnodizePartitioner,
    constants: Mapping[str, Any],
    others: Mapping[str, ExportedProgram] | None = None,
) -> EdgeProgramManager:
    """`traced` is `decoder.export(max_rows(decoder))`. `others` may share its buffers."""
    others = others or {}
    edge = lower({"forward": traced, **others}, partitioner)
    step = edge.exported_program()
    if outside := step.graph_signature.buffers_to_mutate:
        raise InputError(
            f"{min(outside.values())} has to stay outside the delegate, where conversations "
            "would share it"
        )
    methods = {name: edge.exported_program(name) for name in ("forward", *others)}
    if max_rows(decoder) > 1:
        methods["forward"] = _with_one_row(step)
        if _can_run_ahead(step):
            _declare_logits(step, decoder.vocabulary)
            sampler = export_sampler(decoder.vocabulary, max_rows(decoder))
            lowered = lower({"forward": sampler}, partitioner)
            methods |= {"step": step, "sample": lowered.exported_program()}
    return EdgeProgramManager(methods, {**constants, **_states(decoder)}, edge.compile_config)


def _states(decoder: Decoder) -> dict[str, Any]:
    context = decoder.plan.context
    rollback = decoder.rollback or Rollback(context, context)
    lines = [
        f"\n{buffer.name} {prod(buffer.tensor.shape[:axis])} {buffer.tensor.shape[axis]}"
        for buffer in decoder.saved_buffers()
        if (axis := buffer.position_axis) is not None
    ]
    table = bytearray("".join([*lines, "\n"]).encode())
    return {
        "get_rollback": [rollback.positions, rollback.capacity],
        "get_state_layouts": torch.frombuffer(table, dtype=torch.uint8),
    }


def _can_run_ahead(step: ExportedProgram) -> bool:
    """Whether the method is one delegate call, which the host can plan without the tokens."""
    calls = [node for node in step.graph.nodes if node.op == "call_function"]
    if len(calls) != 2 or calls[0].target is not executorch_call_delegate:
        return False
    (module,) = get_lowered_backend_modules(step.graph_module)
    tokens = [node.name for node in calls[0].args[1:]].index("tokens")
    return not any(
        (expression.operation, expression.a) == (schema.Operation.InputElement, tokens)
        for expression in container.decode(module.processed_bytes).expressions
    )


def _declare_logits(step: ExportedProgram, vocabulary: int) -> None:
    (call,) = step.graph.find_nodes(op="call_function", target=executorch_call_delegate)
    place = [node.name for node in call.args[1:]].index("rows")

    def logits(*inputs: torch.Tensor) -> list[torch.Tensor]:
        return [inputs[place].new_empty(inputs[place].shape[0], vocabulary, dtype=torch.float32)]

    declare_outputs(get_lowered_backend_modules(step.graph_module)[0], logits)


def _with_one_row(step: ExportedProgram) -> ExportedProgram:
    """The lowered method, with one row of zeros in place of each input after the position."""
    graph = copy.deepcopy(step.graph)
    placeholders = graph.find_nodes(op="placeholder")
    kept = len(placeholders) - len(step.graph_signature.user_inputs[2:])
    zeros, counts = {}, set()
    for node in placeholders[kept:]:
        placeholders[0].prepend(node)
        count, *others = node.meta["val"].shape
        counts.add(count.node.expr)
        zeros[node.name] = torch.zeros(1, *others, dtype=node.meta["val"].dtype)

    def narrowed(example: torch.Tensor) -> torch.Tensor:
        is_count = [isinstance(n, torch.SymInt) and n.node.expr in counts for n in example.shape]
        shape = [1 if fixed else n for n, fixed in zip(example.shape, is_count, strict=True)]
        return example.new_empty(shape) if any(is_count) else example

    for node in graph.nodes:
        if "val" in node.meta:
            node.meta["val"] = tree_map_only(torch.Tensor, narrowed, node.meta["val"])
            node.meta.pop("spec", None)

    specs = step.graph_signature.input_specs
    fixed = [InputSpec(InputKind.CONSTANT_TENSOR, x.arg, target=x.arg.name) for x in specs[kept:]]
    (entry, *inner) = copy.deepcopy(step.module_call_graph)
    entry.signature.in_spec = tree_structure(((0, 0), {}))
    entry.signature.forward_arg_names = step.graph_signature.user_inputs[:2]
    module = GraphModule(step.graph_module, graph)
    module.meta.update(step.graph_module.meta)
    return ExportedProgram(
        root=module,
        graph=graph,
        graph_signature=ExportGraphSignature(
            copy.deepcopy(fixed + specs[:kept]), copy.deepcopy(step.graph_signature.output_specs)
        ),
        state_dict=step.state_dict,
        range_constraints=step.range_constraints,
        module_call_graph=[entry, *inner],
        constants={**step.constants, **zeros},
        verifiers=step.verifiers,
    )
