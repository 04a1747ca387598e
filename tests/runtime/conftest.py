import sys
from pathlib import Path

import pytest


@pytest.fixture
def compiler_for_programs(monkeypatch):
    """Shows the simulator's compiler to C++ programs, which cannot ask Python where it is."""
    if sys.platform == "linux":
        import ziglang

        monkeypatch.setenv("ANODIZE_SIMULATOR_ZIG", str(Path(ziglang.__path__[0], "zig")))
