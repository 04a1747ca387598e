"""The ways to run the operators. Each takes a list of cases and returns their results."""

import torch
from executorch.exir import to_edge

from tests.ops.cases import linear
from tests.support import Function, Loaded, export, lower

MPS_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.MPS)
HAS_MPS = torch.backends.mps.is_available()


def on_mps(operator, *arguments, **keywords):
    """With no such device, the MPS kernel gets CPU tensors, and its shaders go to the simulator."""
    if not HAS_MPS:
        return operator.redispatch(MPS_KEY, *arguments, **keywords)
    moved = torch.utils._pytree.tree_map_only(torch.Tensor, to_mps, (arguments, keywords))
    return operator(*moved[0], **moved[1]).cpu()


def to_mps(tensor):
    """Keeps the strides and the offset."""
    storage = tensor.new_empty(0).set_(tensor.untyped_storage())
    return storage.to("mps").as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def without_delegate(program):
    return Loaded(to_edge(program).to_executorch().buffer)


def _together(cases):
    def model(*tensors):
        return tuple(case.call(*tensors[4 * i : 4 * i + 4]) for i, case in enumerate(cases))

    return model, [tensor for case in cases for tensor in case.tensors]


def eager(cases):
    return [case.call(*case.tensors) for case in cases]


def mps(cases):
    return [on_mps(linear(case.bits).default, *case.arguments) for case in cases]


def compiled(cases):
    torch.compiler.reset()
    model, inputs = _together(cases)
    if HAS_MPS:
        return [y.cpu() for y in torch.compile(model, fullgraph=True)(*map(to_mps, inputs))]
    return torch.compile(model, fullgraph=True, backend="aot_eager")(*inputs)


def out_variant(cases):
    model, inputs = _together(cases)
    loaded = without_delegate(export(model, *inputs))
    assert loaded.explain().partitions == 0
    return loaded(*inputs)


def delegated_inputs(cases):
    model, inputs = _together(cases)
    return lower(export(model, *inputs))(*inputs)


def delegated_constants(cases):
    def model(*inputs, **weights):
        stored = ([weights[f"{name}{i}"] for name in "bsz"] for i in range(len(cases)))
        return tuple(case.call(a, *w) for case, a, w in zip(cases, inputs, stored, strict=True))

    weights = {f"{n}{i}": getattr(case, n) for i, case in enumerate(cases) for n in "bsz"}
    inputs = [case.a for case in cases]
    return lower(export(Function(model, **weights), *inputs))(*inputs)
