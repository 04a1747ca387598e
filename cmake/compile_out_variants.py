"""Usage: compile_out_variants.py SCHEMA.py OUTPUT.inc

Runs the compiler from the checkout, where there may be no torch and no built runtime yet.
"""

import importlib
import importlib.util
import sys
from pathlib import Path

schema_path, output_path = map(Path, sys.argv[1:])
package_path = Path(__file__).parents[1] / "backend/anodize/__init__.py"

# A wheel is built without torch, so a checkout's build must not come to rely on it.
sys.modules["torch"] = None

# The package is given a place without being run, since its `__init__` needs both.
package = importlib.util.spec_from_file_location("anodize", package_path)
sys.modules[package.name] = importlib.util.module_from_spec(package)
schema = importlib.util.spec_from_file_location("anodize.payload.schema", schema_path)
sys.modules[schema.name] = importlib.util.module_from_spec(schema)
schema.loader.exec_module(sys.modules[schema.name])

lines = importlib.import_module("anodize.ops.out_variants").source_lines()
output_path.write_text("\n".join(lines) + "\n")
