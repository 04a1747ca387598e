"""One file runs on a phone, a base M chip and a Max, each with the tiles of its own row."""

import sys

import pytest
import torch
from torch.export import Dim

from tests.apple import variants
from tests.apple.runner import run_under
from tests.compiler.weights import random_linear
from tests.runtime.conftest import compiler_for_programs  # noqa: F401
from tests.support import assert_matches, delegate, in_float64

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="needs the simulator"),
    pytest.mark.usefixtures("compiler_for_programs"),
]

DEPTH, COLUMNS = 288, 446
ROWS = (1, 3, 13, 130)  # one for each kernel


@pytest.fixture(scope="module")
def layer(tmp_path_factory):
    torch.manual_seed(0)
    model = random_linear(DEPTH, COLUMNS, dtype=torch.half, bias=True)
    x, folder = torch.randn(ROWS[-1], DEPTH).half(), tmp_path_factory.mktemp("model")
    loaded = delegate(model, x, dynamic=[{0: Dim("rows", min=1, max=ROWS[-1])}])
    (folder / "model.pte").write_bytes(loaded.data)
    for rows in ROWS:
        x[:rows].numpy().tofile(folder / f"x{rows}")
    return folder, in_float64(model, x)


@pytest.mark.parametrize(
    ("gpu", "tile"),
    [("Apple A17 Pro GPU", (64, 64)), ("Apple M1", (32, 64)), ("Apple M4 Max", (32, 32))],
)
def test_each_row_gives_right_answers_under_shader_validation(layer, gpu, tile):
    folder, expected = layer
    kernels = variants.kernels((folder / "model.pte").read_bytes(), gpu)
    (tiled,) = (kernel.tile for kernel in kernels if kernel.entry == "anodize_matmul")
    assert (tiled["ROWS"], tiled["COLUMNS"]) == tile

    calls = " --call forward ".join(f"x{rows}:{rows}x{DEPTH}" for rows in ROWS)
    result = run_under("shader-validation", folder, *calls.split(), gpu=gpu)
    assert result.returncode == 0, result.stderr
    assert gpu in result.stderr
    for number, rows in enumerate(ROWS):
        data = bytearray((folder / "shader-validation" / f"{number}_0.bin").read_bytes())
        assert_matches(torch.frombuffer(data, dtype=torch.half).view(rows, -1), expected[:rows])
