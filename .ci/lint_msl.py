"""Runs the simulator's MSL lint on each file of metal/, with the files that it includes.

The simulator lints generated kernels, and so the templates' bodies, whenever it compiles one.
"""

import os
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

from anodize import native
from anodize.kernels.launch import library

# The lint is a program of its own, which cannot tell what environment this Python is in.
os.environ["ANODIZE_SIMULATOR_ZIG"] = str(files("ziglang") / "zig")
failures = []
for path in sorted(Path("metal").glob("*.metal")):
    source = "".join(library(path.name))
    lint = [native.DIRECTORY / "anodize_msl_lint", "-"]
    if subprocess.run(lint, input=source, text=True, check=False).returncode:
        failures.append(str(path))
if failures:
    sys.exit(f"The MSL lint refuses {', '.join(failures)}")
