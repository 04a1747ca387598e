"""A case, taken through ExecuTorch's lowering up to the point where Anodize's compiler starts.

That is the slow part of an export, and no kernel affects it, so it is kept on disk.
"""

import hashlib
import logging
import pickle
import warnings
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from executorch.exir import schema, to_edge_transform_and_lower
from executorch.exir.backend.backend_details import PreprocessResult
from executorch.exir.serde import serialize
from torch import Tensor
from torch.export import ExportedProgram

import anodize
from benchmarks.cases import Case, Exported, ModuleCase
from benchmarks.noise import Window

# It warns of a symbol of its own making.
logging.getLogger("executorch.exir.serde.export_serialize").setLevel(logging.ERROR)


@dataclass
class Partition:
    program: ExportedProgram
    method: schema.ExecutionPlan  # ExecuTorch's part: one call of the delegate
    hollow: dict[str, Window]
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


def _lower(exported: Exported) -> bytes:
    partitions: list[ExportedProgram] = []

    def keep(programs: dict[str, list[ExportedProgram]], _: object) -> dict[str, list]:
        partitions.extend(programs["forward"])
        return {"forward": [PreprocessResult(b"\0") for _ in programs["forward"]]}

    partitioner = anodize.AnodizePartitioner(strict=True)
    with mock.patch.object(anodize.AnodizeBackend, "preprocess_multimethod", keep):
        edge = to_edge_transform_and_lower(exported.program, partitioner=[partitioner])
    [method] = edge.to_executorch().executorch_program.execution_plan
    [program] = partitions

    tensors = {**program.state_dict, **program.constants}
    weights = {name: tensor for name, tensor in tensors.items() if name not in exported.hollow}
    program.state_dict.clear()
    program.constants.clear()
    program.example_inputs = None
    artifact = serialize.serialize(program)
    return pickle.dumps((artifact, weights, method, exported.hollow, exported.answer))
