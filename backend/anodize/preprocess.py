"""Compiles partitions into payloads and weights."""

import logging
from typing import final

from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.compile_spec_schema import CompileSpec
from torch.export import ExportedProgram

from anodize.ir.graph import Graph
from anodize.ir.values import Buffer
from anodize.kernels.plan import Plan, plan_together
from anodize.kernels.target import PORTABLE, Target
from anodize.layers import folded
from anodize.lowering.program import lower
from anodize.passes.fold_scale import FoldScalePass
from anodize.passes.narrow_states import narrow_states
from anodize.payload import container
from anodize.payload.builder import build_program, constant_buffers, sparse_buffers
from anodize.payload.weights import PAGE, Blob, pack_weights
from anodize.sharing import name_states

TARGET_SPEC = "target"
OVERFLOW_SPEC = "check_overflow"

logger = logging.getLogger("anodize")


@final
class AnodizeBackend(BackendDetails):
    @classmethod
    def copy_exported_program_for_preprocess(
        cls, edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> ExportedProgram:
        """Nothing here changes the program, so its weights need no copy."""
        return edge_program

    @staticmethod
    def preprocess(
        edge_program: ExportedProgram, compile_specs: list[CompileSpec]
    ) -> PreprocessResult:
        return AnodizeBackend.preprocess_multimethod({"": [edge_program]}, {"": [compile_specs]})[
            ""
        ][0]

    @classmethod
    def preprocess_multimethod(
        cls,
        edge_programs: dict[str, list[ExportedProgram]],
        compile_specs: dict[str, list[list[CompileSpec]]],
    ) -> dict[str, list[PreprocessResult]]:
        """All methods at once: they share weights, and one may read what another writes."""
        graphs = lower_methods(edge_programs)
        for method in graphs:
            for graph, specs in zip(graphs[method], compile_specs[method], strict=True):
                graph.checks_overflow = any(spec.key == OVERFLOW_SPEC for spec in specs)
        targets = {method: map(_target, compile_specs[method]) for method in graphs}
        pairs = [pair for m in graphs for pair in zip(graphs[m], targets[m], strict=False)]
        planned = iter(plan_together(pairs))
        plans = {method: [next(planned) for _ in graphs[method]] for method in graphs}
        _warn_of_slow_paths([p for method in plans for p in plans[method]])
        places = pack_weights(
            {method: [b for p in plans[method] for b in constant_buffers(p)] for method in plans},
            {b for method in plans for p in plans[method] for b in sparse_buffers(p)},
        )
        return {method: [_result(p, places) for p in plans[method]] for method in plans}


def lower_methods(edge_programs: dict[str, list[ExportedProgram]]) -> dict[str, list[Graph]]:
    states = name_states(edge_programs)
    graphs: dict[str, list[Graph]] = {}
    for method, programs in narrow_states(edge_programs, states).items():
        fold = FoldScalePass(states[method].keys())
        graphs[method] = [lower(fold(p).exported_program, states[method]) for p in programs]
    return graphs


def _warn_of_slow_paths(plans: list[Plan]) -> None:
    slow = dict.fromkeys(str(path) for p in plans if p.schedule for path in p.schedule.slow)
    if slow:
        logger.warning("\n  ".join(["Anodize takes these slow paths:", *folded(slow)]))


def _target(specs: list[CompileSpec]) -> Target:
    return next((Target.decode(s.value) for s in specs if s.key == TARGET_SPEC), PORTABLE)


def _result(compiled: Plan, places: dict[Buffer, tuple[Blob, int]]) -> PreprocessResult:
    program = build_program(compiled, places)
    store = NamedDataStore()
    for blob in dict.fromkeys(places[buffer][0] for buffer in constant_buffers(compiled)):
        store.add_named_data(blob.key, blob.data, PAGE, blob.file)
    if program.states:
        # The runtime tells one loaded program from another by the .pte's own named data.
        store.add_named_data("anodize", b"\0")
    return PreprocessResult(
        processed_bytes=container.compress(container.encode(program)),
        debug_handle_map={i: tuple(d.debugHandles) for i, d in enumerate(program.dispatches)},
        data_store_output=store.get_named_data_store_output(),
    )
