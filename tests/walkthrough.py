"""Fills in the listings of docs/walkthrough.md from the compiler: `python -m tests.walkthrough`."""

import re
import textwrap
from pathlib import Path

import torch
from executorch.exir.lowered_backend_module import get_lowered_backend_modules

from anodize import fx
from anodize.explain import expression_values
from anodize.kernels.devices import APPLE
from anodize.payload import schema
from anodize.preprocess import lower_methods
from anodize.pte import read_method
from anodize.schedule.steps import schedule
from anodize.tools.explain import ir_text, source_text

PAGE = Path(__file__).parents[1] / "docs" / "walkthrough.md"
REGIONS = {number: name.lower() for name, number in vars(schema.Region).items()}


def current_page():
    page, names = PAGE.read_text(), {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    (delegate,) = get_lowered_backend_modules(names["edge"].exported_program().graph_module)
    data = names["program"].buffer
    listings = {
        "graph": _graph(delegate.original_module),
        "ir": ir_text(data, "forward"),
        "steps": _steps(delegate.original_module),
        "source": _methods(source_text(data, "forward", "1", 1, 0), "row_scale", "store"),
        "payload": _dispatches(read_method(data, "forward").partitions[0]),
    }
    marked = re.compile(r"(<!-- (\w+) -->\n```\w*\n).*?```", re.DOTALL)
    return marked.sub(lambda match: f"{match[1]}{listings[match[2]]}\n```", page)


def _graph(partition):
    def name(argument):
        if not isinstance(argument, torch.fx.Node):
            return str(argument)
        return re.sub("^(aten|torchao|p)_|parametrizations_", "", argument.name)

    calls = (node for node in partition.graph.nodes if node.op == "call_function")
    return "\n".join(
        f"{name(node)} = {fx.short_name(node.target)}({', '.join(map(name, node.args))})"
        for node in calls
    )


def _steps(partition):
    (graph,) = lower_methods({"forward": [partition]})["forward"]
    steps = schedule(graph, APPLE).steps
    return "\n".join(
        f"step {number}: {', '.join(value.origin.operator for value in step.values)}"
        + "".join(f"; the prologue of step {steps.index(host)}" for host in step.hosts)
        for number, step in enumerate(steps)
    )


def _methods(source, *names):
    operands = source[source.index("struct Operands") :]
    found = (re.search(rf"  INLINE \w+ {name}\(.*?\n  }}", operands, re.DOTALL) for name in names)
    template = re.search(r"typedef .*", operands)[0]
    return "\n\n".join([*(textwrap.dedent(match[0]) for match in found), template])


def _dispatches(program):
    calls = {rows: expression_values(program, rows) for rows in range(1, 129)}
    lines = []
    for number, dispatch in enumerate(program.dispatches):
        rows = [rows for rows, numbers in calls.items() if numbers[dispatch.guard]]
        label = program.texts[dispatch.label].decode()
        bindings = ", ".join(REGIONS[binding.region] for binding in dispatch.bindings)
        lines += [f"{number}: {label}", f"   rows {rows[0]} to {rows[-1]}; binds {bindings}"]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(current_page())
