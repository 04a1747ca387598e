"""Runs a file in another process, since a process has one simulated device."""

import os
import re
import subprocess

from anodize import native


def run_under(profile, folder, *inputs, gpu=""):
    """Calls `forward` of the folder's model.pte. The outputs go to the folder `profile`."""
    settings = {"PROFILE": profile, "COUNTS": "on", "GPU_NAME": gpu}
    return subprocess.run(
        [native.RUNNER, "model.pte", "--outputs", profile, "--call", "forward", *inputs],
        env=os.environ | {f"ANODIZE_SIMULATOR_{name}": x for name, x in settings.items()},
        cwd=folder,
        capture_output=True,
        text=True,
        check=False,
    )


def counts(result):
    return {name: int(n) for name, n in re.findall(r"count of (\w+): (\d+)", result.stderr)}
