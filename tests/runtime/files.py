"""Wraps hand-written programs in a .pte, in ExecuTorch's own schema, with no export."""

import math

import torch
from executorch.exir import schema as et
from executorch.exir._serialize._named_data_store import NamedDataStore
from executorch.exir._serialize._program import PTEFile, serialize_pte_binary
from executorch.exir._serialize.data_serializer import DataPayload
from executorch.exir.tensor import get_scalar_type
from executorch.extension.flat_tensor.serialize.serialize import FlatTensorSerializer
from executorch.runtime import Runtime

from anodize import native
from anodize.payload.schema import Kind, Operation
from tests.runtime.programs import PAGE, Draft


def _integer_reader():
    draft = Draft()
    draft.vector_input("boxed", 1, torch.int64)
    draft.integer_output(draft.apply(Operation.InputElement, 0, draft.constant(0)))
    return draft


class _Method:
    """Partitions in a row: the outputs of each are the inputs of the next."""

    def __init__(self, name, drafts, payloads):
        self.values, self.delegates, self.instructions = [], [], []
        self.payloads = payloads
        self.planned_bytes = 0
        inputs, current = [], []
        for argument in drafts[0].program.inputs:
            if argument.kind == Kind.Tensor:
                inputs += self._add_values(drafts[0], [argument])
                current.append(inputs[-1])
            else:
                # ExecuTorch fixes a method's integer inputs, so each comes out of a tensor.
                reader = _integer_reader()
                inputs += self._add_values(reader, reader.program.inputs)
                current += self._add_call(reader, inputs[-1:])
        for draft in drafts:
            current = self._add_call(draft, current)
        self.plan = et.ExecutionPlan(
            name=name,
            container_meta_type=et.ContainerMetadata("", ""),
            values=self.values,
            inputs=inputs,
            outputs=current,
            chains=[et.Chain(inputs, current, self.instructions, None)],
            operators=[],
            delegates=self.delegates,
            non_const_buffer_sizes=[0, self.planned_bytes + 16],
        )

    def _add_call(self, draft, inputs):
        outputs = self._add_values(draft, draft.program.outputs)
        call = et.DelegateCall(len(self.delegates), inputs + outputs)
        self.instructions.append(et.Instruction(call))
        reference = et.BackendDelegateDataReference(et.DataLocation.INLINE, len(self.payloads))
        self.delegates.append(et.BackendDelegate(native.BACKEND_ID, reference, []))
        self.payloads.append(et.BackendDelegateInlineData(draft.payload()))
        return outputs

    def _add_values(self, draft, arguments):
        start = len(self.values)
        for argument in arguments:
            # A test may tell ExecuTorch something other than what it tells the delegate.
            argument = draft.disguises.get(argument.name, argument)
            if argument.kind == Kind.Tensor:
                value = self._tensor(argument, draft.largest_sizes[argument.name])
            else:
                value = et.Int(0) if argument.kind == Kind.Integer else et.Bool(False)
            self.values.append(et.EValue(value))
        return list(range(start, len(self.values)))

    def _tensor(self, argument, sizes):
        dtype = et.ScalarType(argument.dtype)
        allocation = et.AllocationDetails(1, self.planned_bytes, 0)
        self.planned_bytes += -(-math.prod(sizes) * get_scalar_type(dtype).itemsize // 16) * 16
        dynamism = et.TensorShapeDynamism.DYNAMIC_BOUND
        return et.Tensor(dtype, 0, sizes, argument.dimOrder, False, 0, 0, allocation, dynamism)


def serialize(methods, external=False, marker=True):
    """The bytes of a .pte, and of its .ptd if `external`. A method is a draft or a list of them."""
    payloads, plans = [], []
    store = NamedDataStore()
    if marker:
        store.add_named_data("anodize", b"\0")
    for name, drafts in methods.items():
        drafts = drafts if isinstance(drafts, list) else [drafts]
        plans.append(_Method(name, drafts, payloads).plan)
        for draft in drafts:
            for key, data in draft.named_data.items():
                store.add_named_data(key, data, PAGE, "weights" if external else None)
    program = et.Program(0, plans, [], payloads, [], et.SubsegmentOffsets(0, [0]))
    named = store.get_named_data_store_output()
    file = PTEFile(program, named_data=named if named.pte_data else None)
    program.constant_buffer = [et.Buffer(b"")]
    pte = bytes(serialize_pte_binary(file, extract_delegate_segments=True))
    if not external:
        return pte
    ptd = FlatTensorSerializer().serialize(
        DataPayload(named.buffers, named.external_data["weights"])
    )
    return pte, bytes(ptd)


def load(source, data_path=None, enable_etdump=False, **options):
    """A fresh load of a draft, a dict of methods, or a .pte's bytes or path."""
    native.load()
    if hasattr(source, "payload"):
        source = {"forward": source}
    if isinstance(source, dict):
        source = serialize(source)
    return Runtime.get().load_program(
        source,
        data_path=data_path,
        enable_etdump=enable_etdump,
        backend_options={native.BACKEND_ID: options} if options else None,
    )


def call(program, *inputs, method="forward"):
    """The method's outputs, with tensors as lists. Raises DelegateError if the delegate fails."""
    inputs = [torch.tensor([item]) if isinstance(item, int) else item for item in inputs]
    with native.explained():
        outputs = program.load_method(method).execute(inputs)
    return [output.tolist() if hasattr(output, "tolist") else output for output in outputs]


def load_error(source, **options):
    """Why the delegate refuses to load `forward`, or None if it does not."""
    try:
        with native.explained():
            load(source, **options).load_method("forward")
    except native.DelegateError as error:
        return str(error)
    return None
