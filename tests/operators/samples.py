"""Runs PyTorch's own samples of operators (OpInfos) through the delegate, many to an export."""

import random
from dataclasses import dataclass

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from tests.support import UNVERIFIED, export, lower

OPINFOS = {info.full_name: info for info in op_db}

# Relative and absolute, for each element.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}

# Which of several equal elements these point to is not defined, and narrow types have many.
AMBIGUOUS = {"topk", "sort", "kthvalue", "median"}


@dataclass
class Sample:
    name: str
    dtype: torch.dtype
    leaves: list
    structure: object

    @property
    def tensors(self):
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    def __call__(self, tensors):
        """Takes as many from the iterator as it has tensors of its own."""
        leaves = [next(tensors) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        arguments, keywords = tree_unflatten(leaves, self.structure)
        results = tree_leaves(OPINFOS[self.name].op(*arguments, **keywords))
        return results[:1] if self.name in AMBIGUOUS and self.dtype != torch.float32 else results

    def __str__(self):
        leaves = [list(x.shape) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        return f"{self.name} {self.dtype} {tree_unflatten(leaves, self.structure)}"


def samples_of(name, counts, is_wanted=None):
    """A seeded choice of at most `counts[dtype]` of each type."""
    info, chosen = OPINFOS[name], []
    for dtype, count in counts.items():
        if dtype not in info.supported_dtypes("cpu"):
            continue
        found = list(info.sample_inputs("cpu", dtype))
        random.Random(f"{name} {dtype}").shuffle(found)
        wanted = (_sample(name, dtype, s) for s in found if not is_wanted or is_wanted(s))
        chosen += [s for s, _ in zip(filter(_has_our_types, wanted), range(count), strict=False)]
    return chosen


def _sample(name, dtype, sample):
    leaves, structure = tree_flatten(((sample.input, *sample.args), sample.kwargs))
    plain = [_dense(x) if isinstance(x, torch.Tensor) else x for x in leaves]
    return Sample(name, dtype, plain, structure)


def _dense(tensor):
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _has_our_types(sample):
    tensors = [*sample.tensors, *sample(map(_dense, sample.tensors))]
    is_complex = any(isinstance(leaf, complex) for leaf in sample.leaves)
    return not is_complex and not any(x.dtype == torch.float64 or x.is_complex() for x in tensors)


def mismatches(samples):
    """What the delegate gets wrong, compared with eager in float64."""

    def run_all(_, *tensors):
        remaining = iter(tensors)
        return [result for sample in samples for result in sample(remaining)]

    inputs = [torch.zeros(1), *(tensor for sample in samples for tensor in sample.tensors)]
    outputs = iter(tree_leaves(lower(export(run_all, *inputs), config=UNVERIFIED)(*inputs)))
    wrong = []
    for sample in samples:
        wide = (x.double() if x.is_floating_point() else x for x in map(_dense, sample.tensors))
        for eager, exact in zip(sample(map(_dense, sample.tensors)), sample(wide), strict=True):
            tolerance = max(TOLERANCE.get(x.dtype, 0) for x in [eager, *sample.tensors])
            tolerance *= eager.is_floating_point()
            scale = max([1, *exact.double().nan_to_num(0, 0, 0).abs().flatten().tolist()]) ** 0.5
            try:
                torch.testing.assert_close(
                    next(outputs),
                    exact.to(eager.dtype),
                    rtol=tolerance,
                    atol=tolerance * min(scale, 30),
                    equal_nan=True,
                )
            except AssertionError as error:
                wrong.append(f"{sample}: {' '.join(str(error).split())}")
    return wrong
