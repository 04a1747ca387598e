"""Runs the simulator's MSL lint on each file of metal/, with the files that it includes.

The simulator lints generated kernels, and so the templates' bodies, whenever it compiles one.
"""

import subprocess
import sys
from pathlib import Path

from anodize import native
from anodize.kernels.launch import library

failures = []
for path in sorted(Path("metal").glob("*.metal")):
    source = "".join(library(path.name))
    lint = [native.DIRECTORY / "anodize_msl_lint", "-"]
    if subprocess.run(lint, input=source, text=True, check=False).returncode:
        failures.append(str(path))
if failures:
    sys.exit(f"The MSL lint refuses {', '.join(failures)}")
