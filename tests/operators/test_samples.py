"""Every ATen operator that has a lowering agrees with eager on PyTorch's samples of it."""

import dataclasses
import random

import pytest
import torch

from anodize.lowering.registry import LOWERINGS
from tests.operators.samples import OPINFOS, mismatches, samples_of

COUNTS = {torch.float32: 16, torch.float16: 6, torch.bfloat16: 1, torch.int64: 2}
COUNTS |= dict.fromkeys([torch.int32, torch.int8, torch.uint8, torch.bool], 1)

F = "nn.functional."

# The samples that reach a lowering, where they do not simply have its name.
REACHED_BY = {
    "_adaptive_avg_pool2d": [F + "adaptive_avg_pool1d", F + "adaptive_avg_pool2d"],
    "_adaptive_avg_pool3d": [F + "adaptive_avg_pool3d"],
    "_cdist_forward": ["cdist"],
    "_embedding_bag_forward_only": [F + "embedding_bag"],
    "_log_softmax": ["log_softmax"],
    "_native_batch_norm_legit": [F + "instance_norm"],
    "_native_batch_norm_legit_no_training": [F + "batch_norm"],
    "_pdist_forward": [F + "pdist"],
    "round": ["round", "round.decimals_3", "round.decimals_neg_3"],
    "_softmax": ["softmax"],
    "alias_copy": ["alias_copy"],
    "convolution": [f"{F}conv{kind}{rank}d" for kind in ("", "_transpose") for rank in "123"],
    "div": ["div.no_rounding_mode", "div.trunc_rounding", "div.floor_rounding"],
    "grid_sampler_2d": ["grid_sampler_2d"],
    "index": ["__getitem__"],
    "max": ["max.reduction_no_dim", "max.reduction_with_dim"],
    "min": ["min.reduction_no_dim", "min.reduction_with_dim"],
    "max_pool2d_with_indices": [F + "max_pool1d", F + "max_pool2d"],
    "max_pool3d_with_indices": [F + "max_pool3d"],
    "native_group_norm": [F + "group_norm"],
    "scatter_reduce": [f"scatter_reduce.{n}" for n in ("sum", "prod", "mean", "amax", "amin")],
    "select_copy": ["select"],
    "slice_copy": ["slice"],
    "upsample_bicubic2d": [F + "interpolate.bicubic"],
    "upsample_bilinear2d": [F + "interpolate.bilinear"],
    "upsample_linear1d": [F + "interpolate.linear"],
    "upsample_trilinear3d": [F + "interpolate.trilinear"],
    **{f"upsample_nearest{rank}d": [F + "interpolate.nearest"] for rank in "123"},
}

# Operators that have no samples of their own. test_values.py and tests/compiler reach them.
WITHOUT_SAMPLES = {
    *("_assert_scalar", "_assert_tensor_metadata", "_local_scalar_dense", "item", "sym_numel"),
    *("sym_constrain_range", "sym_constrain_range_for_size", "sym_size", "empty", "empty_strided"),
    *("_to_copy", "_unsafe_view", "copy", "detach_copy", "lift_fresh_copy", "native_dropout"),
    *("_embedding_bag", "clone", "__lshift__", "__rshift__", "_upsample_bicubic2d_aa"),
}

# Common operators that ExecuTorch decomposes into ours.
DECOMPOSED = [
    *("all", "baddbmm", "cross", "einsum", "eye", "index_add", "index_fill", "lerp"),
    *("linalg.vector_norm", "logaddexp", "logsumexp", "masked_fill", "nan_to_num", "roll", "rsub"),
    *("clone", "fill", "floor_divide"),
    *(
        "stack",
        "take_along_dim",
        "tril",
        "unbind",
        "argsort",
    ),
    *(F + name for name in ("glu", "hardsigmoid", "hardswish", "logsigmoid", "mish", "prelu")),
    *(F + name for name in ("softplus", "rms_norm", "normalize", "pixel_shuffle", "unfold")),
    *(F + name for name in ("pad.reflect", "pad.replicate", "pad.circular", "cross_entropy")),
]


def _has_elements(sample):
    return sample.input.numel() > 0


def _is_float(sample):
    return sample.input.is_floating_point()


def _uses_no_mask(sample):
    tensors = torch.utils._pytree.tree_leaves(sample.args[0])
    return not any(getattr(x, "dtype", type(x)) in (torch.bool, bool) for x in tensors)


# Leaves out the calls that are declined.
WANTED = {
    "__getitem__": _uses_no_mask,
    "index_put": _uses_no_mask,
    **{f"{F}max_pool{rank}d": lambda s: s.input.dtype != torch.int64 for rank in "123"},
    "median": _has_elements,
    "searchsorted": lambda s: s.kwargs.get("sorter") is None and torch.is_tensor(s.args[0]),
    "as_strided_copy": lambda s: not s.kwargs.get("storage_offset"),
    F + "batch_norm": lambda s: not s.kwargs.get("training") and _has_elements(s),
    F + "instance_norm": lambda s: s.kwargs.get("running_mean") is None,
    F + "embedding": lambda s: "max_norm" not in s.kwargs,
    F + "embedding_bag": lambda s: "max_norm" not in s.kwargs,
    F + "scaled_dot_product_attention": lambda s: not s.kwargs.get("dropout_p"),
    **{f"{F}interpolate.{mode}": _is_float for mode in ("bilinear", "bicubic")},
    "_upsample_bilinear2d_aa": _is_float,
}


def _operator(key):
    return key.removeprefix("aten::").split(".")[0]


def _cases():
    """Each OpInfo, and the operators whose lowerings it has to reach."""
    cases = {name: set() for name in DECOMPOSED}
    keys = (key for key in LOWERINGS if isinstance(key, str) and key.startswith("aten::"))
    for operator in sorted(set(map(_operator, keys)) - WITHOUT_SAMPLES):
        own = operator if operator in OPINFOS else F + operator
        for name in REACHED_BY.get(operator, [own]):
            cases.setdefault(name, set()).add(operator)
    return cases


CASES = _cases()


@pytest.fixture
def lowered(monkeypatch):
    """Collects the operators that are lowered."""
    seen = set()

    def watched(key, lowering):
        def function(*arguments, **keywords):
            seen.add(_operator(key))
            return lowering.function(*arguments, **keywords)

        return dataclasses.replace(lowering, function=function)

    for key in [key for key in LOWERINGS if isinstance(key, str)]:
        monkeypatch.setitem(LOWERINGS, key, watched(key, LOWERINGS[key]))
    return seen


def test_every_lowering_has_samples():
    assert set(CASES) <= set(OPINFOS)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(CASES))
def test_an_operator_on_its_samples(name, lowered):
    wrong = mismatches(samples_of(name, COUNTS, WANTED.get(name)))
    assert not wrong, "\n".join(wrong)
    assert CASES[name] <= lowered


@pytest.mark.parametrize("part", range(3))
def test_a_slice_of_the_samples(part):
    names = random.Random(0).sample(sorted(CASES), 45)[part::3]
    counts = {torch.float32: 1, torch.float16: 1}
    wrong = mismatches([s for n in names for s in samples_of(n, counts, WANTED.get(n))])
    assert not wrong, "\n".join(wrong)
