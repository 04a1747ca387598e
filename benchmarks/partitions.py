"""A case, taken through ExecuTorch's lowering up to the point where Anodize's compiler starts.

That is the slow part of an export, and no kernel affects it, so it is kept on disk.
"""

import hashlib
import logging
import pickle
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import final

from executorch.exir import schema, to_edge_transform_and_lower
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.partitioner import DelegationSpec, PartitionResult
from executorch.exir.lowered_backend_module import get_lowered_backend_modules
from executorch.exir.serde import serialize
from torch import Tensor
from torch.export import ExportedProgram

import anodize
import anodize.ops.sample  # a kept partition names its operators, which must then be known
from anodize.native import BACKEND_ID
from anodize.tasks.job import UNVERIFIED
from benchmarks.cases import Case, Exported, ModuleCase
from benchmarks.noise import Stretch

# It warns of a symbol of its own making.
logging.getLogger("executorch.exir.serde.export_serialize").setLevel(logging.ERROR)


@dataclass
class Partition:
    program: ExportedProgram
    method: schema.ExecutionPlan  # ExecuTorch's part: one call of the delegate
    hollow: dict[str, Stretch]
    answer: Tensor | None


def partition_of(case: Case, folder: Path) -> Partition:
    identity = case.name if isinstance(case, ModuleCase) else repr(case)
    path = folder / f"{case.name.replace('/', '_')}_{_digest(identity)}.pickle"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".part").write_bytes(_lower(case.export()))
        path.with_suffix(".part").replace(path)
    artifact, weights, method, hollow, answer = pickle.loads(path.read_bytes())
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        program = serialize.deserialize(artifact)
    program.state_dict.update(weights | {name: w.hollow() for name, w in hollow.items()})
    for value in method.values:
        # A constant that nothing reads stays outside the delegate. Its data is not kept.
        if isinstance(value.val, schema.Tensor) and value.val.data_buffer_idx:
            value.val = schema.Null()
    return Partition(program, method, hollow, answer)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


@final
class UncompiledBackend(BackendDetails):
    @classmethod
    def copy_exported_program_for_preprocess(
        cls, program: ExportedProgram, _: list
    ) -> ExportedProgram:
        return program

    @staticmethod
    def preprocess(program: ExportedProgram, _: list) -> PreprocessResult:
        return PreprocessResult(b"\0")


class _Partitioner(anodize.AnodizePartitioner):
    def partition(self, exported_program: ExportedProgram) -> PartitionResult:
        result = super().partition(exported_program)
        spec = DelegationSpec(UncompiledBackend.__name__, [])
        return replace(result, partition_tags=dict.fromkeys(result.partition_tags, spec))


def _lower(exported: Exported) -> bytes:
    edge = to_edge_transform_and_lower(
        exported.program, partitioner=[_Partitioner(strict=True)], compile_config=UNVERIFIED
    )
    [lowered] = get_lowered_backend_modules(edge.exported_program().graph_module)
    program = lowered.original_module
    [method] = edge.to_executorch().executorch_program.execution_plan
    method.delegates[0].id = BACKEND_ID

    tensors = {**program.state_dict, **program.constants}
    weights = {name: tensor for name, tensor in tensors.items() if name not in exported.hollow}
    program.state_dict.clear()
    program.constants.clear()
    program.example_inputs = None
    artifact = serialize.serialize(program)
    return pickle.dumps((artifact, weights, method, exported.hollow, exported.answer))
