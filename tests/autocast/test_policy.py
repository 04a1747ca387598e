"""The pass, the manual and the installed PyTorch agree on which operators autocast changes."""

import re
from pathlib import Path

import torch
from torch._library.utils import lookup_op
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves

from anodize.passes.autocast_policy import Call, Cast, Policy

HALF, FLOAT = torch.float16, torch.float32
PAGE = Path(__file__).parents[2] / "docs/autocast.md"
POLICY = Policy("mps", HALF)
# What an operator receives when it is given only float16, and when only float32.
RULES = {"Lower precision": (HALF, HALF), "fp32": (FLOAT, FLOAT), "Widest input": (HALF, FLOAT)}
NUMBERS = {"int": 0, "float": 0.0, "bool": False, "number": 1, "str": "", "List[int]": [1]}


def documented():
    rows = re.findall(rf"^\| ({'|'.join(RULES)}) \| (.*) \|$", PAGE.read_text(), re.MULTILINE)
    return {f"aten::{name}": rule for rule, names in rows for name in names.split(", ")}


def received(operator, dtype):
    """The rule is stopped before the operator runs, so the arguments need make no sense."""
    node = torch.fx.Graph().placeholder("x")
    samples = NUMBERS | {"Tensor": node, "List[Tensor]": [node], "List[Optional[Tensor]]": [None]}
    required = [p for p in operator._schema.arguments if not p.has_default_value()]
    with FakeTensorMode():
        node.meta["val"] = torch.empty(1, dtype=dtype)
        call = POLICY.redispatch(Call(operator, [samples.get(str(p.type)) for p in required], {}))
    assert call.target is operator
    (dtype,) = {leaf.dtype for leaf in tree_leaves(call[1:]) if isinstance(leaf, Cast)}
    return dtype


def test_the_operators_with_a_rule_are_the_dispatchers():
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("AutocastMPS")
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    ours = {name for name in names if POLICY.has_rule(lookup_op(name))}
    assert ours == {name for name in registered if name.startswith("aten::")} == set(documented())


def test_each_operator_gets_its_documented_rule():
    for name, rule in documented().items():
        assert tuple(received(lookup_op(name), x) for x in (HALF, FLOAT)) == RULES[rule], name
