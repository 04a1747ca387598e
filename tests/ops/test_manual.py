import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["torch-ops.md", "autocast.md"])
def test_a_pages_examples_run_in_order(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    names = {}
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, names)
    assert "executorch_call_delegate" in str(names["edge"].exported_program().graph)
