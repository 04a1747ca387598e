"""An app finds the installed libraries with CMake, and needs no flag or call to register them."""

import sys
from pathlib import Path

import executorch.runtime
import pytest

from anodize import native
from tests.runtime.commands import ROOT, run

TOOLS = Path(sys.executable).parent


@pytest.fixture(scope="module")
def apps(tmp_path_factory):
    build = tmp_path_factory.mktemp("app")
    prefixes = f"{native.DIRECTORY};{Path(executorch.runtime.__file__).parents[1]}"
    options = [f"-DCMAKE_PREFIX_PATH={prefixes}", f"-DCMAKE_MAKE_PROGRAM={TOOLS / 'ninja'}"]
    run(TOOLS / "cmake", "-S", ROOT / "tests/apple/app", "-B", build, "-G", "Ninja", *options)
    run(TOOLS / "cmake", "--build", build)
    return build


@pytest.mark.parametrize("kind", ["static", "shared"])
def test_linking_is_enough_to_register_the_backend_and_the_out_variants(apps, kind):
    assert run(apps / kind) == "1 1 1\n"


def test_the_archive_defines_only_its_entry_points():
    listing = run("nm", "--extern-only", "--defined-only", "-j", native.DIRECTORY / "libanodize.a")
    symbols = [line.lstrip("_") for line in listing.split() if not line.endswith(":")]
    assert "anodize_register" in symbols
    assert [symbol for symbol in symbols if not symbol.startswith("anodize_")] == []
