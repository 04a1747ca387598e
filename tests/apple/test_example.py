import runpy

import torch

from tests.runtime.commands import ROOT
from tests.support import Loaded


def test_the_swift_example_gets_a_model_that_gives_what_it_expects(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples/swift_app/export.py"))
    result = Loaded((tmp_path / "model.pte").read_bytes())(torch.tensor([[1.0, 2, 3, 4]]))
    assert f"{result[0].tolist()}" in (ROOT / "examples/swift_app/Sources/main.swift").read_text()
