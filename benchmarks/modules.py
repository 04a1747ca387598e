"""Cases that are just a module and its inputs."""

from torch import nn

from benchmarks.cases import ModuleCase
from benchmarks.noise import values

CASES: list[ModuleCase] = []

SMOKE_CASES = [
    ModuleCase("norm/layer/4x64", lambda: nn.LayerNorm(64).half(), lambda: [values(4, 64)]),
]
