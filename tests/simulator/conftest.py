import sys

import pytest

from tests.runtime.conftest import compiler_for_programs  # noqa: F401
from tests.simulator import metal

collect_ignore_glob = [] if sys.platform == "linux" else ["test_*.py"]


@pytest.fixture
def open_device(monkeypatch):
    """Opens a device with the given ANODIZE_SIMULATOR_* settings."""
    devices = []

    def open_with(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(f"ANODIZE_SIMULATOR_{name.upper()}", str(value))
        devices.append(metal.Device())
        return devices[-1]

    yield open_with
    for device in reversed(devices):
        device.close()


@pytest.fixture
def device(open_device):
    """The environment's executor, so that the same tests check an NVIDIA GPU where there is one."""
    return open_device(profile="default")


@pytest.fixture
def cpu(open_device):
    return open_device(executor="cpu", profile="default")
