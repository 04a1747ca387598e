import pytest
import torch

from anodize.kernels import devices


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def apple_tiles(request, monkeypatch):
    """Quick tests run the tiles that a Mac would. Whole models get this machine's, for speed."""
    if "llm" not in request.path.parts and not request.node.get_closest_marker("slow"):
        monkeypatch.setattr(devices, "NAMED_DEVICES", [])
