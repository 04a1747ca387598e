"""A pytest plugin that points ExecuTorch's own backend suite at Anodize: `make operator-suite`.

The suite passes a case that was not delegated, and allows errors of 0.1. Here the tolerance is
1e-3, and the run fails unless enough cases were taken whole: one delegate call and nothing else.
"""

import operator
import random
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
from executorch.backends.test.harness import Tester
from executorch.backends.test.harness.stages import StageType, ToEdgeTransformAndLower
from executorch.backends.test.suite import flow
from executorch.exir.delegate import executorch_call_delegate

import anodize

TOLERANCE = 1e-3
MIN_WHOLE_SHARE = 410 / 425

_wholes = []  # of the graphs of the running case
_tally = Counter()


class StrictTester(Tester):
    def __init__(self, module, inputs):
        lowering = partial(ToEdgeTransformAndLower, anodize.AnodizePartitioner)
        stages = Tester.default_stage_classes() | {StageType.TO_EDGE_TRANSFORM_AND_LOWER: lowering}
        super().__init__(module, inputs, stages)

    def to_edge_transform_and_lower(self, *arguments, **keywords):
        super().to_edge_transform_and_lower(*arguments, **keywords)
        nodes = self.get_artifact().exported_program().graph.nodes
        calls = [node.target for node in nodes if node.op == "call_function"]
        _wholes.append(
            [c for c in calls if c is not operator.getitem] == [executorch_call_delegate]
        )
        return self

    def run_method_and_compare_outputs(self, **keywords):
        limits = {"atol": TOLERANCE, "rtol": TOLERANCE}
        return super().run_method_and_compare_outputs(**keywords | limits)


def pytest_load_initial_conftests(args):
    flow.all_flows = lambda: {"anodize": flow.TestFlow("anodize", "anodize", StrictTester)}
    args.append(str(Path(flow.__file__).with_name("operators")))


def pytest_configure(config):
    for marker in ("timeout", "flow_anodize", "backend_anodize"):
        config.addinivalue_line("markers", f"{marker}: set by ExecuTorch's suite")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    _wholes.clear()
    random.seed(0)  # the suite draws its seeds from it
    result = yield
    item.user_properties.append(("whole", bool(_wholes) and all(_wholes)))
    return result


def pytest_runtest_logreport(report):
    if report.when == "call" and report.passed:
        _tally["whole" if dict(report.user_properties)["whole"] else report.nodeid] += 1


def pytest_sessionfinish(session):
    if _tally["whole"] < MIN_WHOLE_SHARE * _tally.total():
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter):
    for name in _tally.keys() - {"whole"}:
        terminalreporter.line(f"not whole: {name}")
    terminalreporter.line(f"{_tally['whole']} of {_tally.total()} passing cases were taken whole")
